#include <gmock/gmock.h>

#include "qparity/model.h"
#include "qparity/rewrite.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Must;
using Names = std::vector<std::string>;

QuantizerPtr Bits(int64_t bits) {
  return Must(MakeQuantizer({"paddle.abs_max", {{"bits", bits}}}));
}

Model FloatModel() {
  const ops::Linear linear{.out_features = 4};
  return {.inputs = {{"input", {kBatch}}},
          .layers = {{"embed", ops::Embedding{.count = 5, .size = 4}, {"input"}},
                     {"body.fc", linear, {"embed"}},
                     {"body.relu", ops::Relu{}, {"body.fc"}},
                     {.name = "again", .op = linear, .inputs = {"body.relu"}, .shares = "body.fc"},
                     {"head", linear, {"again"}}},
          .output = "head",
          .weights = {{"head/bias", Tensor({4}, 7.0F)}}};
}

QuantizationRule InputAndWeight(LayerFilter where = {}) {
  return {std::move(where), {{Role::kInput, Bits(8)}, {Role::kWeight, Bits(8)}}};
}

// "head.weight_quant:8" for each quantizer of the prepared model's graph.
Names Quantizers(const QuantizationPlan& plan, const Model& model = FloatModel()) {
  Names found;
  const Graph graph = Must(BuildGraph(Must(PrepareForQat(model, plan)).model));
  for (const Node& node : graph.nodes) {
    if (!std::holds_alternative<ops::Quantize>(node.op)) continue;
    found.push_back(node.name + ":" + SettingText(OpSettings(node.op).at("bits")));
  }
  return found;
}

TEST(Prepare, ReachesEveryRoleOfEveryOpWithAQuantizedForm) {
  EXPECT_EQ(Quantizers({{InputAndWeight()}}),
            (Names{"embed.weight_quant:8", "body.fc.input_quant:8", "body.fc.weight_quant:8",
                   "again.input_quant:8", "again.weight_quant:8", "head.input_quant:8",
                   "head.weight_quant:8"}));
}

TEST(Prepare, KeepsWeights) {
  const Model model = Must(PrepareForQat(FloatModel(), {{InputAndWeight()}})).model;
  EXPECT_EQ(model.weights.at("head/bias")[3], 7);
}

TEST(Prepare, LaterRulesWinRoleByRole) {
  EXPECT_EQ(Quantizers({{InputAndWeight({.layers = {"head", "embed"}}),
                         {{.layers = {"h*"}}, {{Role::kWeight, Bits(4)}}},
                         {{.ops = {"Embedding"}}, {{Role::kWeight, nullptr}}}}}),
            (Names{"head.input_quant:8", "head.weight_quant:4"}));
}

TEST(Prepare, ALayersOwnQuantizerBeatsTheRules) {
  Model model = FloatModel();
  model.layers.back().quantizers = {{Role::kInput, nullptr}, {Role::kWeight, Bits(3)}};
  EXPECT_EQ(Quantizers({{InputAndWeight({.layers = {"head"}})}}, model),
            Names{"head.weight_quant:3"});
}

TEST(Prepare, OtherOpsAreReachedOnlyByExactNameOrType) {
  const auto outputs = [](const LayerFilter& where) {
    return Quantizers({{{where, {{Role::kOutput, Bits(8)}}}}});
  };
  EXPECT_EQ(outputs({.layers = {"body"}}),
            (Names{"body.fc.output_quant:8", "again.output_quant:8"}));
  EXPECT_EQ(outputs({.layers = {"body.relu"}}), Names{"body.relu.output_quant:8"});
  EXPECT_EQ(outputs({.ops = {"relu"}}), Names{"body.relu.output_quant:8"});
}

TEST(Prepare, ExcludesByNameAndByType) {
  Model model = FloatModel();
  model.layers[1].quantizers = {{Role::kOutput, Bits(3)}};
  EXPECT_EQ(Quantizers({{InputAndWeight()}, {.layers = {"body"}, .ops = {"embedding"}}}, model),
            (Names{"head.input_quant:8", "head.weight_quant:8"}));
}

TEST(Prepare, SaysWhatItDidAndWhy) {
  const QuantizationPlan plan{{InputAndWeight({.ops = {"linear"}})}, {.layers = {"head"}}};
  EXPECT_EQ(DecisionsText(Must(PrepareForQat(FloatModel(), plan)).decisions),
            "embed      embedding  float (no rule matches it)\n"
            "body.fc    linear     input paddle.abs_max, weight paddle.abs_max (rule 1)\n"
            "body.relu  relu       float (relu has no quantized form)\n"
            "again      linear     input paddle.abs_max, weight paddle.abs_max (follows body.fc)\n"
            "head       linear     float (excluded by \"head\")\n");
}

TEST(Prepare, RefusesARuleThatMatchesNothing) {
  const std::vector<std::pair<QuantizationRule, std::string>> cases = {
      {InputAndWeight({.layers = {"head", "haed"}}), "did you mean \"head\"?"},
      {InputAndWeight({.ops = {"liner"}}), "did you mean \"linear\"?"},
      {InputAndWeight({.layers = {"again"}}), "again shares body.fc"},
      {InputAndWeight({.layers = {"head"}, .ops = {"relu"}}), "no layer matches both"},
      {InputAndWeight({.layers = {"*relu"}}), "no layer with a quantized form"},
      {InputAndWeight({.ops = {"relu"}}), "remove `weight`"},
      {QuantizationRule{}, "sets no quantizer"}};
  for (const auto& [rule, message] : cases) {
    const absl::Status status = PrepareForQat(FloatModel(), {{InputAndWeight(), rule}}).status();
    EXPECT_THAT(ErrorOf(status), HasSubstr(message));
    EXPECT_EQ(RuleAtFault(status), 1U);
  }
}

TEST(Prepare, RefusesAnExclusionThatMatchesNothing) {
  const absl::Status status = PrepareForQat(FloatModel(), {{}, {.layers = {"embd"}}}).status();
  EXPECT_THAT(ErrorOf(status), HasSubstr("did you mean \"embed\"?"));
  EXPECT_EQ(RuleAtFault(status), std::nullopt);
}

}  // namespace
}  // namespace qparity
