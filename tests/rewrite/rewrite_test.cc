#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <iterator>
#include <sstream>

#include "compare/judge/pair/engine_pair.h"
#include "engine/model/graph_json.h"
#include "qparity/compare.h"
#include "qparity/core.h"
#include "qparity/gtest.h"
#include "qparity/rewrite.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using ::testing::ElementsAre;
using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Must;
using Names = std::vector<std::string>;

Both<Side> Sides() { return MakeSides({Recipe{.compiled = false}, Recipe{.compiled = true}}); }
EngineFactory Eager() { return Sides()[kFollower].make; }

Step StepAt(int64_t step, Mode mode = Mode::kEval) {
  Tensor input({4, 2, 6, 6});
  const RandomStream stream(0, "input", step);
  for (int64_t i = 0; i < input.size(); ++i) input[i] = stream.Normal(i);
  return {{step, mode, 1}, {{"data/input", input}, {"data/target", Tensor({4}, {0, 1, 2, 1})}}};
}

Steps EvalSteps() {
  return {2, [](int64_t step) { return StepAt(step); }};
}
Steps TrainSteps() {
  return {2, [](int64_t step) { return StepAt(step, Mode::kTrain); }};
}
CalibrationData Batches() {
  return {2, [](int64_t index) { return StepAt(index).batch; }};
}

Model Trained(const Model& model) {
  const auto engine = Must(Eager()(Must(BuildGraph(model, Sgd{0.05})), 1));
  for (int64_t step = 0; step < 5; ++step)
    Must(engine->RunStep(StepAt(step, Mode::kTrain), nullptr));
  return Must(WithState(model, engine->ExportState()));
}

// It has each of the four patterns.
Model FloatModel() {
  const ops::Conv2d conv{.out_channels = 3, .kernel = {3, 3}, .padding = {1, 1}};
  return Trained({.inputs = {{"input", {kBatch, 2, 6, 6}}, {"target", {kBatch}}},
                  .layers = {{"conv1", conv, {"input"}},
                             {"bn1", ops::BatchNorm{.eps = 1e-3, .momentum = 0.3}, {"conv1"}},
                             {"relu1", ops::Relu{}, {"bn1"}},
                             {"conv2",
                              ops::Conv2d{.out_channels = 2, .kernel = {2, 2}, .bias = false},
                              {"relu1"}},
                             {"bn2", ops::BatchNorm{}, {"conv2"}},
                             {"conv3", conv, {"bn2"}},
                             {"relu3", ops::Relu{}, {"conv3"}},
                             {"flat", ops::Flatten{}, {"relu3"}},
                             {"fc1", ops::Linear{8}, {"flat"}},
                             {"relu4", ops::Relu{}, {"fc1"}},
                             {"fc2", ops::Linear{3}, {"relu4"}},
                             {"loss", ops::CrossEntropy{}, {"fc2", "target"}}},
                  .output = "fc2",
                  .loss = "loss"});
}

Model Fused(const Model& model, FuseFor purpose = FuseFor::kTraining) {
  return Must(Fuse(model, purpose)).model;
}

QuantizationPlan Plan(const char* activations = "paddle.moving_average_abs_max",
                      const char* weights = "paddle.abs_max") {
  const QuantizerPtr moving = Must(MakeQuantizer({activations}));
  return {{{{},
            {{Role::kInput, moving},
             {Role::kWeight, Must(MakeQuantizer({weights}))},
             {Role::kOutput, moving}}}}};
}

Model Prepared(const Model& model, const QuantizationPlan& plan = Plan()) {
  return Must(PrepareForQat(model, plan)).model;
}

Verdict Meaning(const Model& before, const Model& after, const Steps& steps = EvalSteps()) {
  return Must(CompareRewrite(Must(BuildGraph(before)), Must(BuildGraph(after)), Eager(), steps));
}

StepRecord RunOnce(const Model& model, int side = kFollower) {
  return Must(RecordStep(*Must(Sides()[side].make(Must(BuildGraph(model)), 1)), StepAt(0)));
}

Layer& LayerNamed(Model& model, const std::string& name) {
  return *std::find_if(model.layers.begin(), model.layers.end(),
                       [&](const Layer& layer) { return layer.name == name; });
}

HookPtr Watch() { return Must(MakeHook("watch")); }

struct Rewrite {
  std::string name;
  std::function<Model(const Model&)> apply;
};
void PrintTo(const Rewrite& rewrite, std::ostream* out) { *out << rewrite.name; }

Model Calibrated(const Model& model, Calibration method = Calibration::kMinMax) {
  return Must(QuantizeStatically(Fused(model), {}, method, Eager(), Batches())).model;
}

std::vector<Rewrite> Rewrites() {
  return {
      {"none", [](const Model& m) { return m; }},
      {"fuse_for_training", [](const Model& m) { return Fused(m); }},
      {"fuse_for_inference", [](const Model& m) { return Fused(m, FuseFor::kInference); }},
      {"prepare", [](const Model& m) { return Prepared(Fused(m)); }},
      {"convert", [](const Model& m) { return Must(Convert(Trained(Prepared(Fused(m))))).model; }},
      {"static", [](const Model& m) { return Must(Convert(Calibrated(m))).model; }},
      {"dynamic",
       [](const Model& m) { return Must(Convert(Must(QuantizeDynamically(m)).model)).model; }},
  };
}

class HookRules : public ::testing::TestWithParam<Rewrite> {
 protected:
  HookRules() : model_(FloatModel()) {
    const HookPtr note =
        ObservingHook([this](const HookCall& call) { ran_.emplace_back(call.name); });
    const HookPtr negate = ReplacingHook(
        [this](const HookCall& call, const View& y) {
          ran_.emplace_back(call.name);
          std::transform(call.x.begin(), call.x.end(), y.data, std::negate());
        },
        [](const HookCall& /*call*/, const ConstView& dy, const View& dx) {
          std::transform(dy.begin(), dy.end(), dx.data, std::negate());
        });
    Must(AddHook(model_, "conv1", {When::kPre, "z", negate}));
    Must(AddHook(model_, "conv1", {When::kPre, "a", note}));
    Must(AddHook(model_, "relu1", {When::kPost, "a", note}));
    handle_ = Must(AddHook(model_, "bn2", {When::kPost, "a", negate}));
    Must(AddHook(model_, "fc2", {When::kPre, "a", note}));
    Must(AddHook(model_, "fc2", {When::kPost, "a", negate}));
    model_ = GetParam().apply(model_);
    ran_.clear();
  }

  Model model_;
  HookHandle handle_;
  Names ran_;
};

TEST_P(HookRules, EachRunsOnceAndInOrderOnEachEngine) {
  for (const Side& side : Sides()) {
    for (const Mode mode : {Mode::kTrain, Mode::kEval}) {
      Must(Must(side.make(Must(BuildGraph(model_)), 1))->RunStep(StepAt(0, mode), nullptr));
      EXPECT_THAT(std::exchange(ran_, {}), ElementsAre("conv1.pre.z", "conv1.pre.a", "relu1.post.a",
                                                       "bn2.post.a", "fc2.pre.a", "fc2.post.a"));
    }
  }
}

TEST_P(HookRules, LaterOpsGoOnFromWhatAHookGives) {
  const Graph graph = Must(BuildGraph(model_));
  EXPECT_EQ(graph.output, "fc2.post.a/output");
  const bool quantized = graph.FindNode("fc2.output_quant") != nullptr;
  for (const int side : {kFollower, kLeader}) {
    const StepRecord record = RunOnce(model_, side);
    EXPECT_EQ((*record.Find("conv1.pre.a/output"))[5], -(*record.Find("data/input"))[5]);
    EXPECT_EQ((*record.Find(graph.output))[1],
              -(*record.Find(quantized ? "fc2.output_quant/output" : "fc2/output"))[1]);
  }
  EXPECT_THAT(Compare(graph, Sides(), TrainSteps(), {.probes = false}), Agrees());
}

TEST_P(HookRules, AHandleStillRemovesItsHookAndNoOther) {
  Must(RemoveHook(model_, handle_));
  RunOnce(model_);
  EXPECT_THAT(ran_,
              ElementsAre("conv1.pre.z", "conv1.pre.a", "relu1.post.a", "fc2.pre.a", "fc2.post.a"));
  EXPECT_THAT(ErrorOf(RemoveHook(model_, handle_)), HasSubstr("no hook bn2.post.a"));
}

INSTANTIATE_TEST_SUITE_P(Rewrites, HookRules, ::testing::ValuesIn(Rewrites()),
                         ::testing::PrintToStringParamName());

TEST(Hooks, RunInADeadLayerAndInEachCallOfASharedOne) {
  Model model = FloatModel();
  model.layers.push_back({"dead", ops::Linear{3}, {"fc2"}});
  model.layers.push_back(
      {.name = "again", .op = ops::Linear{3}, .inputs = {"fc2"}, .shares = "dead"});
  int calls = 0;
  Must(AddHook(model, "dead",
               {When::kPost, "count", ObservingHook([&](const HookCall&) { ++calls; })}));
  EXPECT_EQ((*RunOnce(model, kLeader).Find("dead.post.count/calls@after"))[0], 2);
  EXPECT_EQ(calls, 2);
  EXPECT_THAT(ErrorOf(AddHook(model, "again", {When::kPre, "x", Watch()})),
              HasSubstr("hooks of dead"));
}

TEST(Hooks, ALostDoubledOrMovedOneIsAFinding) {
  Model model = FloatModel();
  Must(AddHook(model, "relu4", {When::kPost, "w", Watch()}));
  const auto changed = [&](const std::function<void(Graph&, Node&)>& change) {
    Recipe faulty{.compiled = true};
    faulty.rewrite = [&](Graph& graph) { change(graph, *graph.FindNode("relu4.post.w")); };
    return Compare(Must(BuildGraph(model)), MakeSides({Recipe{}, faulty}), EvalSteps());
  };
  EXPECT_THAT(changed([](Graph& /*graph*/, Node& hook) {
                hook.op = ops::Identity{};
                hook.buffers.clear();
              }),
              DivergesAt(0, "relu4.post.w"));
  EXPECT_THAT(changed([](Graph& graph, Node& hook) {
                Node again = hook;
                again.name = "again";
                graph.nodes.push_back(again);
              }),
              DivergesAt(0, "relu4.post.w"));
  EXPECT_THAT(changed([](Graph& /*graph*/, Node& hook) { hook.inputs = {"fc1/output"}; }),
              DivergesAt(0, "relu4.post.w"));
}

TEST(Hooks, ADumpHoldsACustomOnesPlaceButNoEngineRunsThat) {
  Model model = FloatModel();
  const auto zero = [](const HookCall&, const View& y) { std::fill(y.begin(), y.end(), 0.0F); };
  Must(AddHook(model, "fc1", {When::kPre, "zero", ReplacingHook(zero, StraightThrough)}));
  const Graph graph = Must(GraphFromJson(GraphToJson(Must(BuildGraph(model)))));
  for (const Side& side : Sides()) {
    const auto engine = side.make(graph, 1);
    EXPECT_THAT(ErrorOf(engine.ok() ? (*engine)->RunStep(StepAt(0), nullptr) : engine.status()),
                HasSubstr("fc1.pre.zero: this hook replaces its value"));
  }
}

TEST(Hooks, ABadOneIsRefusedAndChangesNothing) {
  Model model = Fused(FloatModel());
  Must(AddHook(model, "fc2", {When::kPre, "w", Watch()}));
  EXPECT_THAT(ErrorOf(AddHook(model, "fc2", {When::kPre, "w", Watch()})), HasSubstr("is taken"));
  EXPECT_THAT(ErrorOf(AddHook(model, "fc2", {When::kPre, "v", Watch(), 1})), HasSubstr("1 input"));
  EXPECT_THAT(ErrorOf(AddHook(model, "fc22", {When::kPre, "v", Watch()})), HasSubstr("\"fc2\"?"));
  EXPECT_THAT(ErrorOf(AddHook(model, "conv1", {When::kPost, "w", Watch()})),
              HasSubstr("fused with conv1"));
  EXPECT_TRUE(BuildGraph(model).ok());
}

TEST(Fusion, FindsEachPatternAndKeepsAttributesAndParameterPaths) {
  const Model model = FloatModel();
  const FusedModel fused = Must(Fuse(model, FuseFor::kTraining));
  EXPECT_EQ(
      FusionsText(fused.decisions),
      "conv1 + bn1 + relu1: fused\nconv2 + bn2: fused\nconv3 + relu3: fused\nfc1 + relu4: fused\n");
  const Graph graph = Must(BuildGraph(Prepared(fused.model)));
  EXPECT_EQ(OpSettings(graph.FindNode("bn1")->op), (Settings{{"eps", 1e-3}, {"momentum", 0.3}}));
  EXPECT_EQ(std::get<ops::FoldNorm>(graph.FindNode("conv1.fold")->op).eps, 1e-3);
  for (const auto& [key, value] : model.weights) {
    EXPECT_TRUE(Identical(Must(KnownValue(graph, key)).view(), value.view())) << key;
  }
  EXPECT_EQ(graph.FindNode("conv1.output_quant"), nullptr);
  EXPECT_NE(graph.FindNode("relu1.output_quant"), nullptr);
}

TEST(Fusion, DeclinesAndSaysWhy) {
  Model model = FloatModel();
  Must(AddHook(model, "conv1", {When::kPost, "w", Watch()}));
  Must(AddHook(model, "relu4", {When::kPre, "w", Watch()}));
  model.layers.push_back({"spy", ops::Tanh{}, {"conv2"}});
  model.layers.push_back(
      {.name = "again", .op = LayerNamed(model, "conv3").op, .inputs = {"bn2"}, .shares = "conv3"});
  const FusedModel fused = Must(Fuse(model, FuseFor::kInference));
  EXPECT_EQ(FusionsText(fused.decisions),
            "conv1 + bn1: not fused, as the hook conv1.post.w sits between them\n"
            "conv2 + bn2: not fused, as spy also reads conv2\n"
            "conv3 + relu3: not fused, as conv3 is called more than once\n"
            "fc1 + relu4: not fused, as the hook relu4.pre.w sits between them\n");
  for (const Layer& layer : fused.model.layers) EXPECT_EQ(layer.fusion, Fusion::kNone);
}

TEST(Fusion, KeepsTheMeaningAndTheCheckOfThatCanFail) {
  Model model = FloatModel();
  Must(AddHook(model, "relu1", {When::kPost, "w", Watch()}));
  Model folded = Fused(model, FuseFor::kInference);
  EXPECT_EQ(Must(BuildGraph(folded)).FindNode("bn1"), nullptr);
  EXPECT_THAT(Meaning(model, folded), Agrees());

  Model reset = model;
  std::get<ops::BatchNorm>(LayerNamed(reset, "bn1").op).eps = 1e-5;
  EXPECT_THAT(Meaning(model, Fused(reset, FuseFor::kInference)), DivergesAt(0, "bn1"));
  LayerNamed(reset, "bn1").op = ops::BatchNorm{.eps = 1e-3};
  EXPECT_THAT(Meaning(model, Fused(reset), TrainSteps()), DivergesAt(0, "bn1"));
  Must(RemoveHook(folded, {"relu1", When::kPost, "w"}));
  EXPECT_THAT(Meaning(model, folded), DivergesAt(0, "relu1.post.w"));

  model.weights.clear();
  EXPECT_THAT(ErrorOf(Fuse(model, FuseFor::kInference)), HasSubstr("no value for conv1/weight"));
}

TEST(Exclusion, OfALayerInsideAFusedNodeLeavesTheNodeInFloat) {
  for (const FuseFor purpose : {FuseFor::kTraining, FuseFor::kInference}) {
    for (const LayerFilter& exclude :
         {LayerFilter{.layers = {"bn1"}}, LayerFilter{.layers = {"relu1"}},
          LayerFilter{.layers = {"conv1"}}, LayerFilter{.ops = {"batch_norm"}}}) {
      QuantizationPlan plan = Plan();
      plan.exclude = exclude;
      const PreparedModel prepared = Must(PrepareForQat(Fused(FloatModel(), purpose), plan));
      for (const int member : {0, 1, 2}) {
        EXPECT_TRUE(prepared.model.layers[member].quantizers.empty());
        EXPECT_THAT(prepared.decisions[member].reason, HasSubstr("excluded by"));
      }
      EXPECT_EQ(prepared.decisions[5].quantizers.size(), 2);
    }
  }
}

TEST(Prepare, GivesNniItsWeightForm) {
  Model model = Prepared(FloatModel(), Plan("nni.qat", "nni.qat"));
  std::map<Role, QuantizerPtr>& quantizers = model.layers[0].quantizers;
  EXPECT_EQ(SettingText(quantizers[Role::kWeight]->spec().settings["form"]), "\"weight\"");
  EXPECT_EQ(SettingText(quantizers[Role::kInput]->spec().settings["form"]), "\"output\"");
  quantizers[Role::kWeight] = quantizers[Role::kInput];
  EXPECT_THAT(ErrorOf(BuildGraph(model)), HasSubstr("set up for another role"));
}

TEST(Convert, KeepsTheMeaningOfEachFamily) {
  for (const QuantizationPlan& plan :
       {Plan(), Plan("paddle.range_abs_max", "paddle.channel_wise_abs_max"), Plan("paddle.abs_max"),
        Plan("torch.fused", "torch.fused"), Plan("torch.fake_quantize", "torch.learnable"),
        Plan("nni.qat", "nni.qat"), Plan("mxnet.int8", "mxnet.int8"),
        Plan("paddle.output_scale", "nni.dorefa")}) {
    const Model trained = Trained(Prepared(Fused(FloatModel()), plan));
    const PreparedModel converted = Must(Convert(trained));
    EXPECT_THAT(Meaning(trained, converted.model), Agrees()) << DecisionsText(converted.decisions);
  }
}

TEST(Convert, FreezesScalesDropsObserversAndPutsWeightsOnTheirLevels) {
  QuantizationPlan plan = Plan("torch.fake_quantize");
  plan.rules[0].quantizers[Role::kOutput] = Must(MakeQuantizer({"paddle.output_scale"}));
  const Model trained = Trained(Prepared(Fused(FloatModel()), plan));
  Model converted = Must(Convert(trained)).model;
  EXPECT_EQ(Must(BuildGraph(converted)).FindNode("fc2.output_quant"), nullptr);
  EXPECT_EQ(Trained(converted).weights.at("fc1.input_quant/scale")[0],
            trained.weights.at("fc1.input_quant/scale")[0]);
  const float scale = converted.weights.at("conv1.weight_quant/scale")[0];
  for (const float weight : converted.weights.at("conv1/weight")) {
    EXPECT_EQ(weight, std::rint(weight / scale) * scale);
  }
  converted.weights.at("fc1.input_quant/scale")[0] *= 127.0F / 127.5F;
  EXPECT_THAT(Meaning(trained, converted), DivergesAt(0, "fc1.input_quant"));
}

TEST(Calibration, MinMaxTakesTheRangeOfEveryBatch) {
  float reach = 0;
  for (const int64_t index : {0, 1}) {
    const Step step = StepAt(index);
    for (const float x : step.batch.at("data/input")) reach = std::max(reach, std::abs(x));
  }
  const TensorMap weights = Calibrated(FloatModel()).weights;
  EXPECT_EQ(weights.at("conv1.input_quant/scale")[0], reach / 127);
  EXPECT_EQ(weights.at("conv1.input_quant/zero_point")[0], 128);
  EXPECT_EQ(weights.at("conv2.input_quant/zero_point")[0], 0);
}

TEST(Calibration, EntropyClipsAnOutlier) {
  const Model model{.inputs = {{"input", {kBatch, 100}}},
                    .layers = {{"fc", ops::Linear{1, false}, {"input"}}},
                    .output = "fc",
                    .weights = {{"fc/weight", Tensor({1, 100}, 1.0F)}}};
  Tensor input({500, 100});
  for (int64_t i = 0; i < input.size(); ++i) input[i] = RandomStream(0, "x").Normal(i);
  const auto calibrate = [&](float outlier) {
    input[0] = outlier;
    return QuantizeStatically(model, {}, Calibration::kEntropy, Eager(),
                              {1, [&](int64_t) {
                                 return TensorMap{{"data/input", input}};
                               }});
  };
  const float reach = 127 * Must(calibrate(40)).model.weights.at("fc.input_quant/scale")[0];
  EXPECT_GT(reach, 2);
  EXPECT_LT(reach, 10);
  EXPECT_THAT(ErrorOf(calibrate(NAN)), HasSubstr("not finite"));
}

TEST(Calibration, EntropyThresholdsAreMxnets) {
  std::ifstream file("fixtures/golden/mxnet_entropy.txt");
  int cases = 0;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("#")) continue;
    std::istringstream words(line);
    std::string name;
    int64_t levels = 0;
    Histogram histogram;
    EntropyChoice wanted;
    words >> name >> levels >> histogram.reach >> wanted.threshold >> wanted.divergence;
    histogram.counts.assign(std::istream_iterator<int64_t>(words), {});
    const EntropyChoice found = ChooseByEntropy(histogram, levels);
    EXPECT_EQ(found.threshold, wanted.threshold) << name;
    // Another machine's logarithm may round the other way.
    EXPECT_NEAR(found.divergence, wanted.divergence, 1e-6) << name;
    ++cases;
  }
  EXPECT_EQ(cases, 12);
}

TEST(Dynamic, QuantizesLinearLayersWithEachBatchsOwnRange) {
  const Model model = Must(Convert(Must(QuantizeDynamically(FloatModel())).model)).model;
  const Graph graph = Must(BuildGraph(model));
  EXPECT_EQ(graph.FindNode("conv1.input_quant"), nullptr);
  const auto engine = Must(Eager()(graph, 1));
  for (const int64_t step : {0, 1}) {
    const StepRecord record = Must(RecordStep(*engine, StepAt(step)));
    const Tensor& x = *record.Find("flat/output");
    EXPECT_FLOAT_EQ((*record.Find("fc1.input_quant/scale"))[0],
                    *std::max_element(x.begin(), x.end()) / 255);
  }
}

}  // namespace
}  // namespace qparity
