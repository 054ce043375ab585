#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <new>
#include <utility>

#include "gmock/gmock.h"
#include "qparity/model.h"
#include "tests/static/models.h"

namespace {
int64_t allocations = 0;

void* Counted(void* memory) {
  if (memory == nullptr) throw std::bad_alloc();
  ++allocations;
  return memory;
}
}  // namespace

void* operator new(size_t size) { return Counted(std::malloc(std::max<size_t>(size, 1))); }
// ASan brings a form of its own, whose memory the deletes below could not free.
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return operator new(size);
}
void* operator new(size_t size, std::align_val_t alignment) {
  const auto unit = static_cast<size_t>(alignment);
  return Counted(std::aligned_alloc(unit, (size / unit + 1) * unit));
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }

namespace qparity::compiled {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::vector<float> Values(const Tensor& tensor) { return {tensor.begin(), tensor.end()}; }

TEST(StaticEngine, TestModelsUseEveryOp) {
  std::vector<bool> used(Op::kTypeCount);
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    for (const Node& node : graph.nodes) used[node.op.index()] = true;
  }
  EXPECT_EQ(std::count(used.begin(), used.end(), false), 0);
}

TEST(StaticEngine, OneStepWorkedByHand) {
  const Graph graph = SmallGraph({kBatch, 2}, {kBatch, 1}, {{"fc", ops::Linear{1}, {"input"}}},
                                 Sgd{.learning_rate = 0.25});
  const auto engine = Make(graph);
  Must(
      engine->ImportState({{"fc/weight", Tensor({1, 2}, {1, 2})}, {"fc/bias", Tensor({1}, 1.0F)}}));
  Recorder tap;
  const TensorMap batch = {{"data/input", Tensor({2, 2}, {1, 0, 2, 1})},
                           {"data/target", Tensor({2, 1}, {1, 2})}};
  Must(engine->RunStep({{}, batch}, &tap));
  EXPECT_THAT(Values(tap.tensors.at("fc/output")), ElementsAre(2, 5));
  EXPECT_THAT(Values(tap.tensors.at("loss/output")), ElementsAre(5));
  EXPECT_THAT(Values(tap.tensors.at("fc/weight.grad")), ElementsAre(7, 3));
  EXPECT_THAT(Values(engine->ExportState().at("fc/weight")), ElementsAre(-0.75, 1.25));
  EXPECT_THAT(Values(engine->ExportState().at("fc/bias")), ElementsAre(0));
}

TEST(StaticEngine, LossFalls) {
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    const auto engine = Must(MakeEngine(graph, 7));
    std::vector<float> losses;
    for (int i = 0; i < 100; ++i) {
      Recorder tap;
      Must(engine->RunStep(MakeStep(graph, 0, Mode::kTrain), &tap));
      losses.push_back(tap.tensors.at(graph.loss)[0]);
    }
    EXPECT_LT(losses.back(), losses.front() * 0.7);
  }
}

TEST(StaticEngine, TapsWhatIsNotElidedOnceAndAsListed) {
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    for (const Mode mode : {Mode::kTrain, Mode::kEval}) {
      const Elisions elided = Make(graph)->Elided(mode);
      std::vector<std::string> due;
      for (const Entry& entry : Outline(graph, mode)) {
        if (!elided.contains(entry.key)) due.push_back(entry.key);
      }
      for (const int64_t batch_size : {1, 6}) {
        Recorder tap;
        Must(Make(graph)->RunStep(MakeStep(graph, 0, mode, batch_size), &tap));
        EXPECT_THAT(tap.order, ::testing::UnorderedElementsAreArray(due));
        std::vector<std::string> listed;
        for (const Listing::Line& line : Must(ListOps(graph, mode, batch_size)).lines) {
          EXPECT_NE(line.layer, "");
          listed.insert(listed.end(), line.keys.begin(), line.keys.end());
        }
        EXPECT_EQ(tap.order, listed);
      }
    }
  }
}

TEST(StaticEngine, ATapChangesNeitherPlanNorBits) {
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    std::vector<std::vector<int64_t>> plans;
    const Options options{.planner = [&](const Program& program) {
      Plan plan = PlanWithReuse(program);
      plans.push_back(plan.offsets);
      return plan;
    }};
    const TensorMap untapped = Train(graph, options);
    const auto untapped_plans = std::exchange(plans, {});
    Recorder tap;
    EXPECT_THAT(Differing(untapped, Train(graph, options, &tap)), IsEmpty());
    EXPECT_EQ(plans, untapped_plans);
    EXPECT_EQ(plans.size(), 6) << "one program for each mode and batch size";
  }
}

// Without passes each key has memory of its own, so that side shows what an overwrite must do.
TEST(StaticEngine, GoesOnFromWhatTheTapLeavesAndHarmsNothingElse) {
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    const auto run = [&](const std::string& target, std::vector<std::string> disabled) {
      Recorder tap;
      tap.edit = [&](absl::string_view key, const View& value) {
        if (key != target) return;
        for (float& x : value) x = x * 0.5F + 0.25F;
      };
      const auto engine = Make(graph, {.disabled_passes = std::move(disabled)});
      Must(engine->RunStep(MakeStep(graph, 0, Mode::kTrain, 2), &tap));
      for (auto& [key, value] : engine->ExportState()) tap.tensors[key + "@after"] = value;
      return tap;
    };
    const Recorder untouched = run("", {});
    for (const std::string& key : untouched.order) {
      if (key == graph.loss) continue;
      const Recorder edited = run(key, {});
      EXPECT_THAT(Differing(edited.tensors, untouched.tensors), ::testing::Not(IsEmpty())) << key;
      EXPECT_THAT(Differing(edited.tensors, run(key, {"all"}).tensors), IsEmpty()) << key;
    }
  }
}

TEST(StaticEngine, AWarmStepAllocatesNothing) {
  struct Idle : Tap {
    void Record(absl::string_view /*key*/, const View& /*value*/) override {}
  } tap;
  for (const Graph& graph : {ImageGraph(), SequenceGraph()}) {
    const auto engine = Make(graph);
    const std::vector<Step> steps = {MakeStep(graph, 0, Mode::kTrain),
                                     MakeStep(graph, 1, Mode::kEval),
                                     MakeStep(graph, 2, Mode::kTrain, 3)};
    const auto count = [&] {
      const int64_t before = allocations;
      for (const Step& step : steps) Must(engine->RunStep(step, &tap));
      return allocations - before;
    };
    EXPECT_GT(count(), 0);
    EXPECT_EQ(count(), 0);
  }
}

TEST(StaticEngine, EvalStepsAndFrozenLayersLeaveStateAlone) {
  const Graph graph = ImageGraph();
  const auto engine = Make(graph);
  const TensorMap start = engine->ExportState();
  EXPECT_THAT(Differing(InitialState(graph, 7), start), IsEmpty());
  Must(engine->RunStep(MakeStep(graph, 0, Mode::kEval), nullptr));
  // A hook runs, and so counts its calls, in every mode.
  EXPECT_THAT(Differing(start, engine->ExportState()),
              ::testing::ElementsAre("mix.pre.half/calls"));
  Must(engine->RunStep(MakeStep(graph, 1, Mode::kTrain), nullptr));
  const std::vector<std::string> moved = Differing(start, engine->ExportState());
  EXPECT_THAT(moved, ::testing::IsSupersetOf({"norm/running_mean", "frozen/weight"}));
  EXPECT_THAT(moved, ::testing::Not(::testing::Contains("frozen/running_mean")));
}

// Runs a step that must fail and leave the state as it was, and gives the error.
std::string Refusal(const Graph& graph, const Step& step) {
  const auto engine = Make(graph);
  std::string error = ErrorOf(engine->RunStep(step, nullptr));
  EXPECT_THAT(Differing(InitialState(graph, 7), engine->ExportState()), IsEmpty());
  return error;
}

TEST(StaticEngine, RefusesABadBatch) {
  const Graph graph = ImageGraph();
  Step step = MakeStep(graph, 0, Mode::kTrain);
  for (const float label : {3.0F, -1.0F, 0.5F, NAN}) {
    step.batch.at("data/labels")[2] = label;
    EXPECT_THAT(Refusal(graph, step), HasSubstr("layer loss: the label at [2] is "));
  }
  step.batch.at("data/labels") = Tensor({3});
  EXPECT_EQ(Refusal(graph, step), "data/labels is [3]; it must be [batch], in a batch of 4");
  step.batch.erase("data/labels");
  EXPECT_THAT(Refusal(graph, step), HasSubstr("the batch has no data/labels"));
  step.batch.at("data/input") = Tensor({4, 2, 8});
  EXPECT_EQ(Refusal(graph, step), "data/input is [4, 2, 8]; it must be [batch, 2, 8, 8]");
  EXPECT_THAT(Refusal(graph, MakeStep(graph, 0, Mode::kEval, 0)), HasSubstr("is empty"));

  step = MakeStep(SequenceGraph(), 0, Mode::kEval);
  step.batch.at("data/ids")[6] = 9;
  EXPECT_EQ(Refusal(SequenceGraph(), step),
            "layer embed: the id at [1, 1] is 9; each id must be a whole number from 0 to 2");
}

TEST(StaticEngine, BatchNormCannotTrainOnOneValue) {
  const Graph graph = SmallGraph({kBatch, 2}, {kBatch, 2}, {{"bn", ops::BatchNorm{}, {"input"}}});
  EXPECT_THAT(Refusal(graph, MakeStep(graph, 0, Mode::kTrain, 1)),
              HasSubstr("layer bn: batch norm cannot train on [1, 2]"));
  EXPECT_EQ(Refusal(graph, MakeStep(graph, 0, Mode::kEval, 1)), "");
}

TEST(StaticEngine, AModelWithoutALossOnlyEvaluates) {
  const Graph graph =
      Must(BuildGraph({{{"input", {kBatch, 2}}}, {{"fc", ops::Linear{3}, {"input"}}}, "fc"}));
  EXPECT_THAT(Refusal(graph, MakeStep(graph, 0, Mode::kTrain)), HasSubstr("has no loss"));
  Recorder tap;
  Must(Make(graph)->RunStep(MakeStep(graph, 0, Mode::kEval), &tap));
  EXPECT_THAT(tap.order, ElementsAre("fc/output"));
}

TEST(StaticEngine, ImportIsAllOrNothingAndReachesWarmPrograms) {
  const Graph graph = ImageGraph();
  const auto engine = Make(graph);
  const TensorMap start = engine->ExportState();
  EXPECT_THAT(ErrorOf(engine->ImportState({{"fc/bias", Tensor({3})}, {"fc/wieght", Tensor({3})}})),
              HasSubstr("did you mean \"fc/weight\""));
  EXPECT_THAT(ErrorOf(engine->ImportState({{"fc/bias", Tensor({4})}})), HasSubstr("must be [3]"));
  EXPECT_THAT(Differing(start, engine->ExportState()), IsEmpty());

  const Step step = MakeStep(graph, 0, Mode::kTrain);
  Must(engine->RunStep(step, nullptr));
  const TensorMap first = engine->ExportState();
  Must(engine->ImportState(start));
  Must(engine->RunStep(step, nullptr));
  EXPECT_THAT(Differing(first, engine->ExportState()), IsEmpty());
}

}  // namespace
}  // namespace qparity::compiled
