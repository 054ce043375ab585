#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/model.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using ::testing::Each;
using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Must;

class Recorder : public Tap {
 public:
  void Record(absl::string_view key, const View& value) override {
    keys.emplace_back(key);
    if (const auto found = fills.find(keys.back()); found != fills.end()) {
      std::fill(value.begin(), value.end(), found->second);
    }
    seen[keys.back()].assign(value.begin(), value.end());
  }

  // What to overwrite, by key.
  std::map<std::string, float> fills;
  std::vector<std::string> keys;
  std::map<std::string, std::vector<float>> seen;
};

// Every op, with fan-out, a shared layer, a tied weight, a frozen layer and a dead end.
Model EveryOp() {
  const QuantizerPtr moving = Must(MakeQuantizer({"paddle.moving_average_abs_max"}));
  const std::map<Role, QuantizerPtr> both = {{Role::kInput, moving}, {Role::kWeight, moving}};
  const ops::Conv2d conv = {.out_channels = 2, .kernel = {3, 3}, .padding = {1, 1}};
  return {.inputs = {{"input", {kBatch, 2, 4, 4}}, {"target", {kBatch}}},
          .layers = {{"conv", conv, {"input"}, both},
                     {"norm", ops::BatchNorm{}, {"conv"}},
                     {"relu", ops::Relu{}, {"norm"}},
                     {"again", conv, {"relu"}, both, "conv"},
                     {.name = "frozen",
                      .op = ops::BatchNorm{},
                      .inputs = {"again"},
                      .mode = Mode::kEval,
                      .trainable = false},
                     {"add", ops::Add{}, {"frozen", "relu"}},
                     {"dead", ops::Linear{3}, {"add"}},
                     {"max", ops::MaxPool2d{{2, 2}}, {"add"}},
                     {"fused", conv, {"max"}, both},
                     {.name = "fused_norm",
                      .op = ops::BatchNorm{},
                      .inputs = {"fused"},
                      .hooks = {{When::kPost, "watch", Must(MakeHook("watch"))}},
                      .fusion = Fusion::kJoined},
                     {"up", ops::ConvTranspose2d{2, {2, 2}}, {"fused_norm"}},
                     {"avg", ops::AvgPool2d{{2, 2}, {1, 1}}, {"up"}},
                     {"global", ops::GlobalAvgPool{}, {"avg"}},
                     {"sigmoid", ops::Sigmoid{}, {"global"}},
                     {"gate", ops::Multiply{}, {"avg", "sigmoid"}},
                     {"swap", ops::Transpose{{0, 1, 3, 2}}, {"gate"}},
                     {"product", ops::MatMul{}, {"gate", "swap"}},
                     {"flat", ops::Flatten{}, {"product"}},
                     {"table", ops::Embedding{3, 8}, {"target"}},
                     {"position", ops::Parameter{{8}}, {}},
                     {"placed", ops::Add{}, {"table", "position"}},
                     {"leaky", ops::LeakyRelu{}, {"flat"}},
                     {"joined", ops::Concat{}, {"leaky", "placed"}},
                     {"mix", ops::Linear{8}, {"joined"}},
                     {"layer_norm", ops::LayerNorm{}, {"mix"}},
                     {"gelu", ops::Gelu{}, {"layer_norm"}},
                     {"clip", ops::Clip{-1, 1}, {"gelu"}},
                     {"swish", ops::HardSwish{}, {"clip"}},
                     {"tanh", ops::Tanh{}, {"swish"}},
                     {"drop", ops::Dropout{0.1}, {"tanh"}},
                     {"same", ops::Identity{}, {"drop"}},
                     {"rows", ops::Reshape{{0, -1}}, {"same"}},
                     {.name = "head", .op = ops::Linear{3}, .inputs = {"rows"}, .tied_to = "table"},
                     {"entropy", ops::CrossEntropy{}, {"head", "target"}},
                     {"softmax", ops::Softmax{}, {"mix"}},
                     {"error", ops::MeanSquaredError{}, {"softmax", "placed"}},
                     {"small", ops::Scale{0.1}, {"error"}},
                     {"loss", ops::Add{}, {"entropy", "small"}}},
          .output = "head",
          .loss = "loss"};
}

Step StepOf(int64_t step, Mode mode = Mode::kTrain, int64_t batch = 4) {
  Tensor input({batch, 2, 4, 4});
  Tensor target({batch});
  const RandomStream stream(0, "input");
  for (int64_t i = 0; i < input.size(); ++i) input[i] = stream.Normal(i);
  for (int64_t i = 0; i < batch; ++i) target[i] = static_cast<float>(i % 3);
  return {{step, mode, 1}, {{"data/input", input}, {"data/target", target}}};
}

bool Same(const TensorMap& a, const TensorMap& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) {
    return x.first == y.first && Identical(x.second.view(), y.second.view());
  });
}

class EagerEngineTest : public ::testing::Test {
 protected:
  std::unique_ptr<Engine> Make() const { return Must(eager::MakeEngine(graph_, 1, nullptr)); }

  // The first step's tensors, with some overwritten.
  auto Seen(std::map<std::string, float> fills = {}) const {
    Recorder recorder;
    recorder.fills = std::move(fills);
    Must(Make()->RunStep(StepOf(0), &recorder));
    return recorder.seen;
  }

  Graph graph_ = Must(BuildGraph(EveryOp(), Adam{.learning_rate = 0.01}));
};

TEST_F(EagerEngineTest, TheModelHasEveryOp) {
  std::vector<std::string> types;
  for (const Node& node : graph_.nodes) types.emplace_back(OpType(node.op));
  EXPECT_THAT(types, ::testing::IsSupersetOf(OpTypes()));
}

TEST_F(EagerEngineTest, TapsTheOutlineInOrder) {
  const auto engine = Make();
  EXPECT_TRUE(Same(engine->ExportState(), InitialState(graph_, 1)));
  for (const Mode mode : {Mode::kTrain, Mode::kEval}) {
    Recorder recorder;
    Must(engine->RunStep(StepOf(0, mode), &recorder));
    std::vector<std::string> keys;
    for (const Entry& entry : Outline(graph_, mode)) keys.push_back(entry.key);
    EXPECT_EQ(recorder.keys, keys);
  }
}

TEST_F(EagerEngineTest, LearnsAtAnyBatchSizeAndAReadingTapChangesNothing) {
  const auto tapped = Make();
  const auto alone = Make();
  std::vector<float> losses;
  for (int step = 0; step < 40; ++step) {
    Recorder recorder;
    Must(tapped->RunStep(StepOf(step, Mode::kTrain, 3 + step % 2), &recorder));
    Must(alone->RunStep(StepOf(step, Mode::kTrain, 3 + step % 2), nullptr));
    losses.push_back(recorder.seen.at("loss/output")[0]);
  }
  EXPECT_LT(losses.back(), losses.front() / 2);
  EXPECT_TRUE(Same(tapped->ExportState(), alone->ExportState()));
}

TEST_F(EagerEngineTest, EvalStepsMoveNothing) {
  const auto engine = Make();
  Must(engine->RunStep(StepOf(0, Mode::kEval, 1), nullptr));
  TensorMap expected = InitialState(graph_, 1);
  // A hook runs, and so counts its calls, in every mode.
  for (const Node& node : graph_.nodes) {
    if (std::holds_alternative<ops::Hook>(node.op)) ++expected.at(node.buffers.at(0))[0];
  }
  EXPECT_TRUE(Same(engine->ExportState(), expected));
}

TEST_F(EagerEngineTest, APinnedLayerKeepsItsMode) {
  const auto seen = Seen();
  EXPECT_THAT(seen.at("frozen/running_mean"), Each(0));
  EXPECT_THAT(seen.at("norm/running_mean"), Each(::testing::Ne(0)));
}

TEST_F(EagerEngineTest, ClosuresReadTheTappedOutput) {
  const std::map<std::string, float> flat_at = {
      {"relu", 0}, {"clip", 1}, {"sigmoid", 1}, {"tanh", -1}, {"softmax", 0}};
  for (const auto& [layer, output] : flat_at) {
    EXPECT_THAT(Seen().at(layer + "/input.grad"), ::testing::Not(Each(0))) << layer;
    EXPECT_THAT(Seen({{layer + "/output", output}}).at(layer + "/input.grad"), Each(0)) << layer;
  }
  EXPECT_THAT(Seen({{"leaky/output", -1}, {"joined/input.grad", 1}}).at("leaky/input.grad"),
              Each(0.01F));
}

TEST_F(EagerEngineTest, ATapChangesNoOtherTensor) {
  const auto clean = Seen();
  EXPECT_EQ(Seen({{"add/input.grad", 9}}).at("add/input2.grad"), clean.at("add/input2.grad"));
  EXPECT_EQ(Seen({{"position/output", 9}, {"position/weight.grad", 0}}).at("position/weight"),
            Seen({{"position/weight.grad", 0}}).at("position/weight"));
}

TEST_F(EagerEngineTest, GoesOnFromTappedBuffersSumsAndSlots) {
  const auto clean = Seen();
  EXPECT_NE(Seen({{"conv.input_quant/scale", 9}}).at("conv.input_quant/output"),
            clean.at("conv.input_quant/output"));
  EXPECT_NE(Seen({{"frozen/running_var", 9}}).at("frozen/output"), clean.at("frozen/output"));
  const Tensor start = InitialState(graph_, 1).at("conv/weight");
  for (const char* key : {"conv/weight.grad", "conv/weight.exp_avg"}) {
    EXPECT_EQ(Seen({{key, 0}}).at("conv/weight"), std::vector<float>(start.begin(), start.end()));
  }
}

TEST_F(EagerEngineTest, ImportedStateResumesTraining) {
  const auto first = Make();
  const auto second = Make();
  Must(first->RunStep(StepOf(0), nullptr));
  Must(second->ImportState(first->ExportState()));
  EXPECT_THAT(ErrorOf(second->ImportState({{"conv/bias", Tensor({2})}, {"conv/wieght", {}}})),
              HasSubstr("did you mean \"conv/weight\"?"));
  EXPECT_THAT(ErrorOf(second->ImportState({{"conv/bias", Tensor({3})}})),
              HasSubstr("it must be [2]"));
  Must(first->RunStep(StepOf(1), nullptr));
  Must(second->RunStep(StepOf(1), nullptr));
  EXPECT_TRUE(Same(first->ExportState(), second->ExportState()));
}

TEST_F(EagerEngineTest, ABadBatchIsNamedAndChangesNothing) {
  const auto engine = Make();
  const auto error_with = [&](const char* key, const Tensor& value) {
    Step step = StepOf(0);
    step.batch[key] = value;
    return ErrorOf(engine->RunStep(step, nullptr));
  };
  EXPECT_THAT(ErrorOf(engine->RunStep({}, nullptr)), HasSubstr("the batch has no data/input"));
  EXPECT_THAT(error_with("data/input", Tensor({4, 2})), HasSubstr("takes [-1, 2, 4, 4]"));
  EXPECT_THAT(error_with("data/input", Tensor({0, 2, 4, 4})), HasSubstr("one element or more"));
  EXPECT_THAT(error_with("data/target", Tensor({5})), HasSubstr("is [5]; the model takes [4]"));
  for (const float id : {3.0F, -1.0F, 0.5F, NAN}) {
    EXPECT_THAT(error_with("data/target", Tensor({4}, {0, id, 0, 0})),
                HasSubstr("layer table: the id at [1]"));
  }
  EXPECT_TRUE(Same(engine->ExportState(), InitialState(graph_, 1)));
}

TEST_F(EagerEngineTest, ALabelMustBeAClass) {
  graph_ = Must(BuildGraph({.inputs = {{"scores", {kBatch, 3}}, {"target", {kBatch}}},
                            .layers = {{"loss", ops::CrossEntropy{}, {"scores", "target"}}},
                            .output = "loss",
                            .loss = "loss"}));
  Step step = {{}, {{"data/scores", Tensor({1, 3})}, {"data/target", Tensor({1}, 2.0F)}}};
  Must(Make()->RunStep(step, nullptr));
  step.batch["data/target"][0] = 3;
  EXPECT_THAT(ErrorOf(Make()->RunStep(step, nullptr)), HasSubstr("the label at [0] is 3"));
}

TEST_F(EagerEngineTest, AModelWithoutALossOnlyEvaluates) {
  graph_.loss.clear();
  Must(Make()->RunStep(StepOf(0, Mode::kEval), nullptr));
  EXPECT_THAT(ErrorOf(Make()->RunStep(StepOf(0), nullptr)), HasSubstr("has no loss"));
}

TEST_F(EagerEngineTest, RefusesABrokenGraph) {
  graph_.nodes.erase(graph_.nodes.begin());
  EXPECT_THAT(ErrorOf(eager::MakeEngine(graph_, 1, nullptr)), HasSubstr("nothing gives"));
}

}  // namespace
}  // namespace qparity
