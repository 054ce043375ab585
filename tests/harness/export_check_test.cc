#include "harness/export_check.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/onnx.h"
#include "qparity/rewrite.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

absl::StatusOr<std::unique_ptr<Engine>> Eager(const Graph& graph, uint64_t seed) {
  return eager::MakeEngine(graph, seed, nullptr);
}

Step StepAt(int64_t index, Mode mode) {
  const RandomStream stream(index, "input");
  Tensor input({4, 2, 3, 3});
  for (int64_t i = 0; i < input.size(); ++i) input[i] = stream.Normal(i);
  return {{index, mode}, {{"data/input", input}, {"data/target", Tensor({4}, {0, 1, 2, 0})}}};
}

const Steps kSteps = {2, [](int64_t index) {
                        Step step = StepAt(index, Mode::kEval);
                        step.context.step = 3;
                        return step;
                      }};

// After three steps, with these quantizers on a convolution and on a linear layer.
Graph Trained(const QuantizerSpec& input, const QuantizerSpec& weight, bool fused = false) {
  std::map<Role, QuantizerPtr> both;
  for (const auto& [role, spec] :
       {std::pair(Role::kInput, input), std::pair(Role::kWeight, weight)}) {
    if (!spec.kind.empty()) both[role] = Must(FitToRole(Must(MakeQuantizer(spec)), role));
  }
  Model model = {.inputs = {{"input", {kBatch, 2, 3, 3}}, {"target", {kBatch}}},
                 .layers = {{"conv", ops::Conv2d{2, {2, 2}}, {"input"}, both},
                            {"bn", ops::BatchNorm{}, {"conv"}},
                            {"act", ops::LeakyRelu{0.1}, {"bn"}},
                            {"table", ops::Parameter{{2, 2, 2}}, {}, {}},
                            {"sum", ops::Add{}, {"act", "table"}},
                            {"flat", ops::Flatten{}, {"sum"}},
                            {"fc", ops::Linear{3}, {"flat"}, both},
                            {"loss", ops::CrossEntropy{}, {"fc", "target"}}},
                 .output = "fc",
                 .loss = "loss"};
  if (fused) model.layers[1].fusion = Fusion::kJoined;
  const auto engine = Must(Eager(Must(BuildGraph(model)), 0));
  for (int64_t step = 0; step < 3; ++step)
    Must(engine->RunStep(StepAt(step, Mode::kTrain), nullptr));
  return Must(BuildGraph(Must(WithState(model, engine->ExportState()))));
}

onnx::File Exported(const Graph& graph) {
  return Must(onnx::Export(graph, InitialState(graph, 0), 3));
}

onnx::Node& NodeNamed(onnx::File& file, const std::string& name) {
  return *std::find_if(file.nodes.begin(), file.nodes.end(),
                       [&](const onnx::Node& node) { return node.name == name; });
}

// Its range is far wider than the data's.
const QuantizerSpec kWide = {
    "onnx.qdq", {{"scale", 0.25}, {"quant_max", int64_t{200}}, {"zero_point", int64_t{100}}}};
const QuantizerSpec kPerChannel = {"paddle.channel_wise_abs_max"};

TEST(ExportCheck, AgreesWithEveryKindOfQuantizerThatCanBeExported) {
  const std::vector<std::pair<QuantizerSpec, QuantizerSpec>> cases = {
      {{}, {}},
      {kWide, kPerChannel},
      {{"onnx.qdq", {{"scale", 0.01}, {"zero_point", int64_t{-10}}}}, {"paddle.abs_max"}},
      {{"paddle.moving_average_abs_max"}, {"paddle.abs_max", {{"bits", int64_t{4}}}}},
      {{"paddle.abs_max"}, {"torchao.per_group", {{"group_size", int64_t{2}}}}},
      {{"torch.fused"}, {"torch.fused", {{"per_channel", true}}}},
      {{"torch.fake_quantize", {{"bits", int64_t{12}}}},
       {"torch.fake_quantize", {{"per_channel", true}, {"scheme", std::string("float_qparams")}}}},
      {{"torch.learnable"}, {"torch.learnable"}},
      {{"nni.qat"}, {"nni.qat"}},
      {{"mxnet.int8"}, {"mxnet.int8"}},
      {{"mxnet.uint8"}, {"nni.dorefa", {{"bits", int64_t{8}}}}},
      {{"paddle.output_scale"}, {"nni.dorefa", {{"bits", int64_t{3}}}}},
      {{}, {"nni.bnn"}},
      {{}, {"paddle.output_scale"}}};
  for (const auto& [input, weight] : cases) {
    for (const bool fused : {false, true}) {
      SCOPED_TRACE(absl::StrCat(input.kind, " and ", weight.kind, fused ? ", fused" : ""));
      const Graph graph = Trained(input, weight, fused);
      const Verdict verdict = Must(CheckExport(graph, Exported(graph), Eager, kSteps));
      EXPECT_EQ(verdict.outcome, Outcome::kAgree)
          << verdict.reason << verdict.first.value_or(Finding{}).tensor;
      EXPECT_EQ(verdict.steps, 2);
      EXPECT_EQ(ErrorOf(onnx::Import(Exported(graph))), "");
    }
  }
}

TEST(ExportCheck, FindsEachDamageInItsLayer) {
  struct Damage {
    std::string tensor;
    std::function<void(onnx::File&)> apply;
  };
  const auto changed = [](const char* name, double factor, double step) {
    return [=](onnx::File& file) {
      double& value = file.initializers.at(name).values.back();
      value = value * factor + step;
    };
  };
  const std::vector<Damage> damages = {
      {"fc.input_quant/output", changed("fc.input_quant.scale", 1.0001, 0)},
      {"fc.input_quant/output", changed("fc.input_quant.zero_point", 1, 1)},
      {"fc.input_quant/output", changed("fc.input_quant.max", 1, -1)},
      {"conv.input_quant/output", changed("conv.input_quant.min", 1, 1)},
      {"conv.weight_quant/output", changed("conv.weight_quant.scale", 1.0001, 0)},
      {"conv.weight_quant/output", changed("conv.weight_quant.zero_point", 1, 1)},
      {"fc.weight_quant/output", changed("fc.weight", -1, 0)},
      {"fc/bias", changed("fc.bias", 1.000001, 0)},
      {"bn/running_var", changed("bn.running_var", 1.000001, 0)},
      {"table/weight", changed("table.weight", 1.000001, 0)},
      {"bn/output", [](onnx::File& file) { NodeNamed(file, "bn").attributes["epsilon"] = 1e-3; }},
      {"act/output", [](onnx::File& file) { NodeNamed(file, "act").attributes.clear(); }},
      {"fc/output", [](onnx::File& file) { NodeNamed(file, "fc").inputs[0] = "flat/output"; }},
      {"fc/output", [](onnx::File& file) { NodeNamed(file, "fc").inputs.pop_back(); }},
      {"act/output", [](onnx::File& file) { NodeNamed(file, "act").outputs[0] = "other"; }},
      // A quarter of a level on top rounds some values the wrong way.
      {"conv.input_quant/output", [](onnx::File& file) {
         file.initializers["nudge"] = {onnx::Type::kFloat, {}, {0.0625}};
         NodeNamed(file, "conv.input_quant/QuantizeLinear").inputs[0] = "nudged";
         file.nodes.insert(file.nodes.begin(), {"Add", "nudge", {"input", "nudge"}, {"nudged"}});
       }}};
  const Graph graph = Trained(kWide, kPerChannel);
  for (const Damage& damage : damages) {
    SCOPED_TRACE(&damage - damages.data());
    onnx::File file = Exported(graph);
    damage.apply(file);
    const Verdict verdict = Must(CheckExport(graph, file, Eager, kSteps));
    EXPECT_EQ(verdict.outcome, Outcome::kDiverge) << verdict.reason;
    EXPECT_EQ(verdict.first.value_or(Finding{}).tensor, damage.tensor);
    EXPECT_EQ(verdict.first.value_or(Finding{}).layer, LayerOf(damage.tensor));
  }
}

TEST(ExportCheck, ATieThatRoundsTheOtherWayIsNoFinding) {
  // Paddle rounds 0.5 and 2.5 away from zero, and ONNX to even. Both take 1.5 to 2.
  const QuantizerPtr paddle = Must(MakeQuantizer({"paddle.moving_average_abs_max"}));
  const Graph graph =
      Must(BuildGraph({.inputs = {{"input", {kBatch, 3}}},
                       .layers = {{"fc", ops::Linear{2}, {"input"}, {{Role::kInput, paddle}}}},
                       .output = "fc",
                       .weights = {{"fc.input_quant/scale", Tensor(Shape{}, 127)}}}));
  const Steps ties = {
      1, [](int64_t /*index*/) {
        return Step{{3, Mode::kEval}, {{"data/input", Tensor({1, 3}, {0.5, 1.5, 2.5})}}};
      }};
  const Verdict verdict = Must(CheckExport(graph, Exported(graph), Eager, ties));
  EXPECT_EQ(verdict.outcome, Outcome::kAgree);
  EXPECT_EQ(verdict.near_ties, 2);
}

TEST(ExportCheck, ALayerThatIsCalledTwiceHasOneWeight) {
  // Each look moves this observer's range a little towards the weight's.
  const std::map<Role, QuantizerPtr> moving = {
      {Role::kWeight, Must(MakeQuantizer({"torch.fused"}))}};
  const Graph graph =
      Must(BuildGraph({.inputs = {{"input", {kBatch, 2, 3, 3}}, {"target", {kBatch}}},
                       .layers = {{"fc", ops::Linear{3}, {"input"}, moving},
                                  {"again", ops::Linear{3}, {"fc"}, moving, "fc"}},
                       .output = "again",
                       .weights = {{"fc.weight_quant/min_val", Tensor(Shape{}, -4)},
                                   {"fc.weight_quant/max_val", Tensor(Shape{}, 4)}}}));
  EXPECT_EQ(Must(CheckExport(graph, Exported(graph), Eager, kSteps)).outcome, Outcome::kAgree);
  const Model again = Must(onnx::Import(Exported(graph)));
  EXPECT_EQ(again.layers.at(1).shares, again.layers[0].name);
}

TEST(ExportCheck, SaysThatAMovingScaleWasFrozen) {
  const Graph moving = Trained({"torch.fused"}, {});
  EXPECT_THAT(Must(CheckExport(moving, Exported(moving), Eager, kSteps)).notes,
              Contains(HasSubstr("frozen")));
  const Graph still = Trained(kWide, {});
  EXPECT_THAT(Must(CheckExport(still, Exported(still), Eager, kSteps)).notes, ::testing::IsEmpty());
}

TEST(ExportCheck, IsInconclusiveWhereNothingWasTested) {
  Graph graph = Trained({}, {});
  const auto reason = [&](const onnx::File& file, const Steps& steps) {
    const Verdict verdict = Must(CheckExport(graph, file, Eager, steps));
    EXPECT_EQ(verdict.outcome, Outcome::kInconclusive);
    return verdict.reason;
  };
  onnx::File unknown = Exported(graph);
  NodeNamed(unknown, "act").type = "Elu";
  EXPECT_THAT(reason(unknown, kSteps), HasSubstr("Elu: unsupported op"));
  EXPECT_THAT(reason(Exported(graph), {}), HasSubstr("nothing was compared"));
  graph.variables[0].initializer = {.given = Tensor(Shape{}, NAN)};
  EXPECT_THAT(reason(Exported(graph), kSteps), HasSubstr("not finite"));
}

}  // namespace
}  // namespace qparity::testing
