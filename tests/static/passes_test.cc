#include "qparity/static.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "gmock/gmock.h"
#include "static/compiler.h"
#include "static/ir/verify.h"
#include "tests/static/models.h"

namespace qparity::compiled {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

Compiled CompileTraining(const Graph& graph, std::vector<std::string> disabled = {}) {
  return Must(Compile(graph, Mode::kTrain, 4, {.disabled_passes = std::move(disabled)}));
}

TEST(Passes, NoCombinationChangesABitEvenInAPoisonedArena) {
  const std::vector<std::string> names = PassNames();
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    Recorder plain;
    const TensorMap expected = Train(graph, {.disabled_passes = {"all"}}, &plain);
    for (const auto& [key, tensor] : expected) {
      for (const float value : tensor) ASSERT_TRUE(std::isfinite(value)) << key;
    }
    for (unsigned mask = 0; mask < 1U << names.size(); ++mask) {
      Options options{.poison_arena = true};
      for (size_t i = 0; i < names.size(); ++i) {
        if ((mask >> i & 1) != 0) options.disabled_passes.push_back(names[i]);
      }
      Recorder tap;
      EXPECT_THAT(Differing(expected, Train(graph, options, &tap)), IsEmpty()) << mask;
      EXPECT_THAT(Differing(tap.tensors, plain.tensors), IsEmpty()) << mask;
    }
  }
}

TEST(Passes, ElideOnlyDeadLayersAndInputsOfFusedActivations) {
  const Elisions expected = {{"dead/output", kDeadOpRemoval}, {"conv/output", kFusion},
                             {"depthwise/output", kFusion},   {"norm/output", kFusion},
                             {"skip/output", kFusion},        {"up/output", kFusion}};
  for (const Mode mode : {Mode::kTrain, Mode::kEval}) {
    for (const int64_t batch_size : {1, 2, 9}) {
      EXPECT_EQ(Must(ListOps(ImageGraph(), mode, batch_size)).elided, expected);
    }
    EXPECT_EQ(Make(SequenceGraph())->Elided(mode), (Elisions{{"hidden/output", kFusion}}));
    EXPECT_THAT(Make(ImageGraph(), {.disabled_passes = {"all"}})->Elided(mode), IsEmpty());
  }
}

TEST(Passes, KeepAnActivationsInputThatIsAlsoTheModelsOutput) {
  Graph graph = SmallGraph({kBatch, 2}, {kBatch, 2},
                           {{"fc", ops::Linear{2}, {"input"}}, {"relu", ops::Relu{}, {"fc"}}});
  EXPECT_TRUE(Make(graph)->Elided(Mode::kEval).contains("fc/output"));
  graph.output = "fc/output";
  EXPECT_THAT(Make(graph)->Elided(Mode::kEval), IsEmpty());
}

TEST(Passes, EachOneDoesSomething) {
  const Graph graph = ImageGraph();
  const Compiled full = CompileTraining(graph);
  for (const char* pass : {kDeadOpRemoval, kCommonSubexpressions, kFusion}) {
    const auto length = [&](const std::vector<std::string>& disabled) {
      return CompileTraining(graph, disabled).program.instructions.size();
    };
    std::vector<std::string> others = PassNames();
    std::erase(others, pass);
    EXPECT_LT(length(others), length({"all"})) << pass;
  }
  EXPECT_LT(Lifetimes(full.program).size(),
            Lifetimes(CompileTraining(graph, {kReshapeAliasing}).program).size());
  EXPECT_LT(full.plan.size, CompileTraining(graph, {kBufferReuse}).plan.size / 2);
}

TEST(Passes, ConvolutionBiasAndActivationAreOneLine) {
  const Listing listing = Must(ListOps(ImageGraph(), Mode::kEval, 4));
  const auto line = std::find_if(listing.lines.begin(), listing.lines.end(),
                                 [](const Listing::Line& each) { return each.layer == "relu"; });
  ASSERT_NE(line, listing.lines.end());
  EXPECT_THAT(line->text, ContainsRegex(R"(\[4, 4, 8, 8\] = relu\(conv\(.*\) \+ %[0-9]+\))"));
  EXPECT_THAT(line->fused_layers, ::testing::ElementsAre("conv"));
  EXPECT_THAT(listing.Text(), HasSubstr(line->text + "  -> relu/output\n"));
  EXPECT_THAT(listing.Text(), HasSubstr("fused away by fusion: conv/output\n"));
}

TEST(Passes, TwoDropoutsOfOneTensorStayTwo) {
  const Graph graph = SmallGraph({kBatch, 64}, {kBatch, 64},
                                 {{"a", ops::Dropout{}, {"input"}},
                                  {"b", ops::Dropout{}, {"input"}},
                                  {"sum", ops::Add{}, {"a", "b"}}});
  Recorder tap;
  Must(Make(graph)->RunStep(MakeStep(graph, 0, Mode::kTrain), &tap));
  EXPECT_FALSE(Identical(tap.tensors.at("a/output").view(), tap.tensors.at("b/output").view()));
}

TEST(Passes, UnknownNamesAreRefused) {
  EXPECT_EQ(ErrorOf(MakeEngine(ImageGraph(), 0, {.disabled_passes = {"fuson"}})),
            "unknown pass \"fuson\"; did you mean \"fusion\"?");
  EXPECT_THAT(ErrorOf(MakeEngine(ImageGraph(), 0, {.replaced_passes = {{"fuson", Fuse}}})),
              HasSubstr("unknown pass"));
}

TEST(Tiles, BroadcastsAreRightAcrossTileEdges) {
  const Shape whole = {3, 7, 5, 11};
  for (const Shape& part : std::vector<Shape>{{1}, {11}, {7, 1, 1}, {3, 1, 5, 1}, {7, 1, 11}}) {
    const Graph graph =
        Must(BuildGraph({{{"a", whole}, {"b", part}}, {{"sum", ops::Add{}, {"a", "b"}}}, "sum"}));
    const Step step = MakeStep(graph, 0, Mode::kEval);
    Recorder tap;
    Must(Make(graph)->RunStep(step, &tap));
    for (int64_t i = 0; i < ElementCount(whole); ++i) {
      const Shape at = Coordinates(whole, i);
      int64_t source = 0;
      for (size_t axis = 0; axis < part.size(); ++axis) {
        source = source * part[axis] + at[whole.size() - part.size() + axis] % part[axis];
      }
      ASSERT_EQ(tap.tensors.at("sum/output")[i],
                step.batch.at("data/a")[i] + step.batch.at("data/b")[source]);
    }
  }
}

// Plays the program on an arena whose cells hold the id of their last writer. It shares no
// notion of lifetime with the planner.
int CountClobberedReads(const Program& program, const Plan& plan) {
  std::vector<ValueId> arena(plan.size, kNoValue);
  std::map<ValueId, ValueId> homes;
  int clobbered = 0;
  const auto size = [&](ValueId value) { return ElementCount(program.values[value].shape); };
  const auto read = [&](ValueId value) {
    const ValueId home = homes.at(value);
    if (home == kNoValue) return;
    const auto start = arena.begin() + plan.offsets[home];
    clobbered += std::count(start, start + size(home), home) == size(home) ? 0 : 1;
  };
  for (const Instruction& instruction : program.instructions) {
    for (const ValueId output : instruction.outputs) {
      homes[output] = instruction.Is<prim::ReadState>() ? kNoValue : output;
      if (instruction.IsAlias()) homes[output] = homes.at(instruction.inputs[0]);
      if (homes[output] != output) continue;
      std::fill_n(arena.begin() + plan.offsets[output], size(output), output);
    }
    for (const ValueId input : instruction.inputs) read(input);
    for (const ValueId output : instruction.outputs) read(output);
  }
  for (const Instruction& instruction : program.instructions) {
    if (instruction.Is<prim::WriteState>()) read(instruction.inputs[0]);
  }
  return clobbered;
}

TEST(Planner, NoTwoLiveValuesOverlap) {
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    for (const char* disabled : {kFusion, kReshapeAliasing, kDeadOpRemoval}) {
      const Compiled compiled = CompileTraining(graph, {disabled});
      EXPECT_EQ(CountClobberedReads(compiled.program, compiled.plan), 0);
    }
    Compiled compiled = CompileTraining(graph);
    EXPECT_EQ(CountClobberedReads(compiled.program, compiled.plan), 0);
    std::fill(compiled.plan.offsets.begin(), compiled.plan.offsets.end(), 0);
    EXPECT_GT(CountClobberedReads(compiled.program, compiled.plan), 0);
    EXPECT_THAT(ErrorOf(VerifyDisjoint(compiled.program, compiled.plan)), HasSubstr("overlaps"));
  }
}

TEST(Verifier, FindsLostKeysAndLostUpdates) {
  const Graph graph = ImageGraph();
  const Program sound = CompileTraining(graph).program;
  const auto complaint = [&](const Pass& damage) {
    Program program = sound;
    damage(program);
    const absl::Status form = VerifyForm(program);
    return ErrorOf(form.ok() ? VerifyKeys(program, graph, Outline(graph, Mode::kTrain)) : form);
  };
  EXPECT_EQ(complaint([](Program&) {}), "");
  EXPECT_THAT(complaint([](Program& p) { p.elided.clear(); }), HasSubstr("neither made nor"));
  EXPECT_THAT(complaint([](Program& p) { p.elided["fc/output"] = kFusion; }), HasSubstr("both"));
  EXPECT_THAT(complaint([](Program& p) { p.instructions.pop_back(); }), HasSubstr("never written"));
  EXPECT_THAT(complaint([](Program& p) { p.instructions.erase(p.instructions.begin()); }),
              HasSubstr("before it is made"));
  EXPECT_THAT(complaint([](Program& p) { p.instructions.resize(p.instructions.size() - 2); }),
              HasSubstr("neither made nor"));
}

}  // namespace
}  // namespace qparity::compiled
