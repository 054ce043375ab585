// Quantizers on their way into a file and out of one. The numbers follow from ONNX's formulas.
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "qparity/onnx.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using onnx::Type;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using Floats = std::vector<float>;

// The nodes give the weight "w" of a linear layer "fc" from 4 features to 2.
onnx::File WithWeight(std::vector<onnx::Node> nodes, std::map<std::string, onnx::Constant> stored) {
  nodes.push_back({"Gemm", "fc", {"x", "w"}, {"y"}, {{"transB", int64_t{1}}}});
  stored.emplace("scale", onnx::Constant{Type::kFloat, {}, {0.5}});
  return {21, {{"x", Type::kFloat, Shape{onnx::kFree, 4}}}, {{"y"}}, nodes, stored};
}

const onnx::Constant kLevels = {Type::kInt8, {2, 4}, {-4, -3, -2, -1, 0, 1, 2, 3}};

// What the weight quantizer of the model's first layer makes of `weight`.
Floats Quantized(const Model& model, const Floats& weight) {
  const Layer& layer = model.layers.at(0);
  const std::string home = layer.name + ".weight_quant";
  const Tensor x(model.weights.at(Key(layer.name, "weight")).shape(), weight);
  const std::vector<ConstView> buffers = {model.weights.at(Key(home, "scale")).view(),
                                          model.weights.at(Key(home, "zero_point")).view()};
  Tensor y(x.shape());
  layer.quantizers.at(Role::kWeight)->Apply({x.view(), buffers, {}, {}}, y.view());
  return {y.begin(), y.end()};
}

Floats WeightOf(const Model& model) {
  const Tensor& weight = model.weights.at("fc/weight");
  return {weight.begin(), weight.end()};
}

const Floats kFar = {-99, 99, -99, 99, -99, 99, -99, 99};

TEST(OnnxWeights, AClipNarrowsTheLevelsAndTheFloatsAreKept) {
  const Floats weight = {-9, -1.1F, -0.3F, 0.1F, 0.2F, 0.9F, 1.4F, 9};
  const Model model = Must(
      onnx::Import(WithWeight({{"QuantizeLinear", "q", {"floats", "scale", "zero"}, {"levels"}},
                               {"Clip", "clip", {"levels", "low", "high"}, {"clipped"}},
                               {"DequantizeLinear", "dq", {"clipped", "scale", "zero"}, {"w"}}},
                              {{"floats", {Type::kFloat, {2, 4}, {weight.begin(), weight.end()}}},
                               {"zero", {Type::kInt8, {}, {0}}},
                               {"low", {Type::kInt8, {}, {-8}}},
                               {"high", {Type::kInt8, {}, {7}}}})));
  EXPECT_EQ(WeightOf(model), weight);
  EXPECT_THAT(Quantized(model, weight), ElementsAre(-4, -1, -0.5, 0, 0, 1, 1.5, 3.5));
}

TEST(OnnxWeights, AClipNarrowsStoredLevelsThroughAMove) {
  onnx::Constant flat = kLevels;
  flat.shape = {8};
  const Model model =
      Must(onnx::Import(WithWeight({{"Clip", "clip", {"levels", "low"}, {"clipped"}},
                                    {"Reshape", "rows", {"clipped", "shape"}, {"matrix"}},
                                    {"DequantizeLinear", "dq", {"matrix", "scale"}, {"w"}}},
                                   {{"levels", flat},
                                    {"low", {Type::kInt8, {}, {-2}}},
                                    {"shape", {Type::kInt64, {2}, {2, 4}}}})));
  EXPECT_THAT(WeightOf(model), ElementsAre(-1, -1, -1, -0.5, 0, 0.5, 1, 1.5));
  EXPECT_THAT(Quantized(model, kFar), ElementsAre(-1, 63.5, -1, 63.5, -1, 63.5, -1, 63.5));
}

TEST(OnnxWeights, GroupsOutliveAReshape) {
  onnx::Constant groups = kLevels;
  groups.shape = {4, 2};
  const Model model = Must(onnx::Import(WithWeight(
      {{"DequantizeLinear", "dq", {"levels", "scales"}, {"groups"}, {{"axis", int64_t{0}}}},
       {"Reshape", "rows", {"groups", "shape"}, {"w"}}},
      {{"levels", groups},
       {"scales", {Type::kFloat, {4}, {1, 2, 4, 8}}},
       {"shape", {Type::kInt64, {2}, {2, 4}}}})));
  EXPECT_THAT(WeightOf(model), ElementsAre(-4, -3, -4, -2, 0, 4, 16, 24));
  EXPECT_THAT(Quantized(model, Floats(8, 5.25)), ElementsAre(5, 5, 6, 6, 4, 4, 8, 8));
}

TEST(OnnxWeights, AnOffsetMovesTheGrid) {
  for (const auto& [op, offset] : {std::pair("Add", 0.125), std::pair("Sub", -0.125)}) {
    const Model model = Must(
        onnx::Import(WithWeight({{"DequantizeLinear", "dq", {"levels", "scale"}, {"values"}},
                                 {op, "shift", {"values", "offset"}, {"w"}}},
                                {{"levels", kLevels}, {"offset", {Type::kFloat, {}, {offset}}}})));
    EXPECT_THAT(WeightOf(model),
                ElementsAre(-1.875, -1.375, -0.875, -0.375, 0.125, 0.625, 1.125, 1.625));
    EXPECT_THAT(Quantized(model, {-99, 99, 0, 0.3F, 0.4F, -0.2F, 1, 2}),
                ElementsAre(-63.875, 63.625, 0.125, 0.125, 0.625, -0.375, 1.125, 2.125));
  }
}

TEST(OnnxWeights, OtherArithmeticLeavesTheQuantizerOnAParameter) {
  const Model model =
      Must(onnx::Import(WithWeight({{"DequantizeLinear", "dq", {"levels", "scale"}, {"values"}},
                                    {"Mul", "gain", {"values", "scale"}, {"w"}}},
                                   {{"levels", kLevels}})));
  EXPECT_TRUE(model.layers[0].trainable);
  EXPECT_THAT(Quantized(model, Floats(8, 0.7F)), Floats(8, 0.5));
}

Graph OneLinear(Role role, const Settings& settings, bool trainable = true) {
  Layer layer = {
      "fc", ops::Linear{2}, {"input"}, {{role, Must(MakeQuantizer({"onnx.qdq", settings}))}}};
  layer.trainable = trainable;
  return Must(BuildGraph({.inputs = {{"input", {kBatch, 4}}}, .layers = {layer}, .output = "fc"}));
}

onnx::File ThroughDisk(const Graph& graph, const TensorMap& state) {
  const ScratchFolder folder;
  Must(onnx::Write(Must(onnx::Export(graph, state, 0)), folder.path() / "a.onnx"));
  return Must(onnx::Read(folder.path() / "a.onnx"));
}

TEST(OnnxExport, AWeightComesBackWithItsLevelsAndFrozen) {
  const Graph graph =
      OneLinear(Role::kWeight, {{"quant_min", int64_t{-8}}, {"quant_max", int64_t{7}}}, false);
  const Model model = Must(onnx::Import(ThroughDisk(graph, InitialState(graph, 0))));
  EXPECT_THAT(Quantized(model, kFar), ElementsAre(-8, 7, -8, 7, -8, 7, -8, 7));
  EXPECT_FALSE(model.layers[0].trainable);
}

TEST(OnnxExport, AWeightMayHaveBothGroupsAndAnOffset) {
  const Graph graph =
      OneLinear(Role::kWeight, {{"block_size", int64_t{2}}, {"quant_max", int64_t{3}}});
  TensorMap state = InitialState(graph, 0);
  state["fc.weight_quant/zero_point"] = Tensor({4}, Floats{0.25, 1.5, -2, 300});
  const Model model = Must(onnx::Import(ThroughDisk(graph, state)));
  EXPECT_THAT(Quantized(model, {-999, 999, -999, 999, -999, 999, -999, 999}),
              Pointwise(FloatNear(0), Floats{-0.25, 2.75, -1.5, 1.5, 2, 5, -300, -297}));
}

TEST(OnnxExport, TheTypeHoldsTheZeroPointAsWellAsTheLevels) {
  struct Case {
    int64_t highest;
    int64_t zero;
    Type type;
  };
  for (const Case each : {Case{255, 10, Type::kUint8},
                          {127, -10, Type::kInt8},
                          {255, -10, Type::kInt16},
                          {255, 300, Type::kUint16}}) {
    const Graph graph =
        OneLinear(Role::kInput, {{"quant_max", each.highest}, {"zero_point", each.zero}});
    const onnx::Constant zero =
        ThroughDisk(graph, InitialState(graph, 0)).initializers.at("fc.input_quant.zero_point");
    EXPECT_EQ(zero.type, each.type);
    EXPECT_THAT(zero.values, ElementsAre(each.zero));
  }
  const Graph graph =
      OneLinear(Role::kInput, {{"quant_max", int64_t{65535}}, {"zero_point", int64_t{-1}}});
  EXPECT_THAT(ErrorOf(onnx::Export(graph, InitialState(graph, 0), 0)),
              AllOf(HasSubstr("fc.input_quant"), HasSubstr("from -1 to 65535")));
}

TEST(OnnxWrite, RefusesAValueBeyondItsType) {
  const ScratchFolder folder;
  EXPECT_THAT(ErrorOf(onnx::Write(WithWeight({}, {{"w", {Type::kUint8, {}, {-10}}}}),
                                  folder.path() / "a.onnx")),
              HasSubstr("tensor w: uint8 cannot hold its value -10"));
}

TEST(OnnxWrite, KeepsTheEarlierFileAtTheLimitOnFileSizes) {
  const ScratchFolder folder;
  const std::filesystem::path path = folder.path() / "a.onnx";
  Must(onnx::Write(WithWeight({}, {}), path));
  rlimit before = {};
  getrlimit(RLIMIT_FSIZE, &before);
  for (const rlim_t bytes : {0, 20}) {
    const rlimit limit = {bytes, before.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    const absl::Status written = onnx::Write(WithWeight({}, {{"w", kLevels}}), path);
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
    EXPECT_THAT(ErrorOf(written), HasSubstr("a.onnx (File too large)"));
    EXPECT_FALSE(Must(onnx::Read(path)).initializers.contains("w"));
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  }
}

}  // namespace
}  // namespace qparity::testing
