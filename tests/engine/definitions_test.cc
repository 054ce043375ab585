#include <gmock/gmock.h>

#include "engine/core/text.h"
#include "engine/model/gradient_keys.h"
#include "qparity/model.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using ::testing::ElementsAre;
using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Must;

TEST(Text, SuggestsACloseNameOrListsAll) {
  EXPECT_EQ(Suggestion("Strid", {"kernel", "stride"}), "did you mean \"stride\"?");
  EXPECT_EQ(Suggestion("colour", {"kernel", "stride"}), "choose from kernel, stride");
}

TEST(Text, MatchesWholeNames) {
  EXPECT_TRUE(MatchesPattern("block*.conv?", "block1.a.conv2"));
  EXPECT_TRUE(MatchesPattern("**", ""));
  EXPECT_FALSE(MatchesPattern("conv?", "conv12"));
}

TEST(Settings, EveryOpSurvivesBeingWrittenAndRead) {
  for (const std::string& type : OpTypes()) {
    const Settings given =
        type == "quantize" ? Settings{{"kind", std::string("paddle.abs_max")}} : Settings{};
    const Settings written = OpSettings(Must(MakeOp(type, given)));
    EXPECT_EQ(OpSettings(Must(MakeOp(type, written))), written) << type;
  }
  EXPECT_EQ(std::get<ops::MaxPool2d>(Must(MakeOp("MaxPool2d", {{"kernel", 3.0}}))).kernel,
            (Pair{3, 3}));
}

TEST(Settings, ErrorsNameTheSettingAndTheMend) {
  const absl::Status typo = MakeOp("conv2d", {{"strde", 2.0}}).status();
  EXPECT_EQ(SettingAtFault(typo), "strde");
  EXPECT_THAT(ErrorOf(typo), HasSubstr("did you mean \"stride\"?"));
  EXPECT_THAT(ErrorOf(MakeOp("linear", {{"out_features", 2.5}})), HasSubstr("a whole number"));
  EXPECT_THAT(ErrorOf(MakeOp("conv3d", {})), HasSubstr("did you mean \"conv2d\"?"));
  EXPECT_THAT(ErrorOf(MakeOptimizer("sgd", {{"momentum", 1.0}})), HasSubstr("below 1"));
}

TEST(Signature, GivesShapes) {
  const auto output = [](const Op& op, const std::vector<Shape>& inputs) {
    return ShapeText(Must(SignatureOf(op, inputs)).output);
  };
  EXPECT_EQ(output(ops::Conv2d{4, {3, 3}, {2, 1}, {1, 0}, {1, 2}}, {{1, 2, 8, 8}}), "[1, 4, 4, 4]");
  EXPECT_EQ(output(ops::ConvTranspose2d{4, {3, 3}, {2, 2}, {1, 1}, {1, 0}}, {{1, 2, 4, 4}}),
            "[1, 4, 8, 7]");
  EXPECT_EQ(output(ops::Add{}, {{2, 1, 3}, {4, 1}}), "[2, 4, 3]");
  EXPECT_EQ(output(ops::Concat{-1}, {{2, 3}, {2, 4}, {2, 1}}), "[2, 8]");
  EXPECT_EQ(output(ops::Reshape{{0, -1, 2}}, {{5, 3, 4}}), "[5, 6, 2]");
  EXPECT_EQ(output(ops::Flatten{-1}, {{5, 3, 4}}), "[15, 4]");
}

TEST(Signature, RefusesWhatDoesNotFit) {
  const auto error = [](const Op& op, const std::vector<Shape>& inputs) {
    return ErrorOf(SignatureOf(op, inputs));
  };
  EXPECT_THAT(error(ops::Conv2d{4, {5, 5}}, {{1, 2, 4, 4}}), HasSubstr("kernel does not fit"));
  EXPECT_THAT(error(ops::MatMul{}, {{2, 3}, {4, 2}}), HasSubstr("cannot take [2, 3] and [4, 2]"));
  EXPECT_THAT(error(ops::Concat{}, {{2, 3}, {3, 3}}), HasSubstr("differ along `axis` alone"));
  EXPECT_THAT(error(ops::Concat{}, {}), HasSubstr("it takes 1 input, not 0"));
  EXPECT_THAT(error(ops::Reshape{{-1, 5}}, {{2, 3}}), HasSubstr("does not fit"));
  EXPECT_THAT(error(ops::Transpose{{0, 0}}, {{2, 3}}), HasSubstr("each axis"));
  EXPECT_THAT(error(ops::Linear{1 << 24}, {{1 << 24, 1}}), HasSubstr("over the limit"));
}

Model TwoCalls() {
  return {.inputs = {{"x", {kBatch, 3}}},
          .layers = {{"a", ops::Linear{3, false}, {"x"}},
                     {.name = "b", .op = ops::Linear{3, false}, .inputs = {"a"}, .shares = "a"},
                     {"loss", ops::MeanSquaredError{}, {"b", "x"}}},
          .output = "b",
          .loss = "loss"};
}

TEST(BuildGraph, ASharedLayerHasOneSetOfVariables) {
  Model model = TwoCalls();
  model.layers[0].quantizers = model.layers[1].quantizers = {
      {Role::kWeight, Must(MakeQuantizer({"paddle.moving_average_abs_max"}))}};
  const Graph graph = Must(BuildGraph(model));
  const Node& again = *graph.FindNode("b.weight_quant");
  EXPECT_THAT(again.inputs, ElementsAre("a/weight"));
  EXPECT_EQ(again.buffers, graph.FindNode("a.weight_quant")->buffers);
  EXPECT_EQ(LayerOf(again.BufferRecord(0)), "b.weight_quant");
  EXPECT_THAT(graph.FindNode("b")->inputs, ElementsAre("a/output", "b.weight_quant/output"));
}

TEST(BuildGraph, TyingSharesTheWeightAlone) {
  Model model = TwoCalls();
  model.layers[1] = {.name = "b", .op = ops::Linear{3}, .inputs = {"a"}, .tied_to = "a"};
  const Graph graph = Must(BuildGraph(model));
  EXPECT_THAT(graph.FindNode("b")->inputs, ElementsAre("a/output", "a/weight", "b/bias"));
  model.layers[1].op = ops::Linear{4};
  EXPECT_THAT(ErrorOf(BuildGraph(model)), HasSubstr("but a/weight is [3, 3]"));
  EXPECT_EQ(LayerAtFault(BuildGraph(model).status()), "b");
}

TEST(BuildGraph, RefusesBadNames) {
  for (const char* name : {"", "a", "data", "p/q"}) {
    Model model = TwoCalls();
    model.layers[1].name = name;
    EXPECT_EQ(SettingAtFault(BuildGraph(model).status()), "name") << name;
  }
}

TEST(BuildGraph, RefusesAnInputWithoutElements) {
  for (const int64_t size : {0, -2}) {
    const Model model = {.inputs = {{"x", {size, 3}}},
                         .layers = {{"flat", ops::Flatten{}, {"x"}}},
                         .output = "flat"};
    EXPECT_THAT(ErrorOf(BuildGraph(model)), HasSubstr("each size must be 1 or more"));
  }
}

TEST(GradientKeys, ExistOnlyBetweenAParameterAndTheLoss) {
  Model model = TwoCalls();
  model.layers[1].shares.clear();
  model.layers[0].trainable = false;
  model.layers.push_back({"dead", ops::Linear{1}, {"b"}});
  const GradientKeys keys(Must(BuildGraph(model)));
  EXPECT_EQ(*keys.Total("b/weight"), "b/weight.grad");
  EXPECT_EQ(*keys.Total("b/output"), "loss/input.grad");
  for (const char* none : {"data/x", "a/weight", "a/output", "dead/weight", "loss/output"}) {
    EXPECT_EQ(keys.Total(none), nullptr) << none;
  }
}

TEST(Outline, PutsCausesBeforeEffects) {
  const Graph graph = Must(BuildGraph(TwoCalls(), Sgd{.momentum = 0.9}));
  std::vector<std::string> keys;
  for (const Entry& entry : Outline(graph, Mode::kTrain)) keys.push_back(entry.key);
  EXPECT_THAT(keys, ElementsAre("a/output", "b/output", "loss/output", "loss/input.grad",
                                "b/input.grad", "b/input2.grad", "a/input2.grad", "a/weight.grad",
                                "a/weight.momentum", "a/weight"));
  EXPECT_EQ(Outline(graph, Mode::kEval).size(), 3);
}

}  // namespace
}  // namespace qparity
