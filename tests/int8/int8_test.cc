#include <algorithm>

#include "engine/int8/integer_kernels.h"
#include "gmock/gmock.h"
#include "qparity/compare.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/static.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

void ExpectExact(const std::vector<int16_t>& x, const std::vector<int16_t>& w, int64_t depth) {
  const int64_t rows = std::ssize(w) / depth;
  const std::vector<int64_t> sums = kernels::IntegerWeight(w, rows).Multiply(x, 0, rows);
  ASSERT_EQ(std::ssize(sums), std::ssize(x) / depth * rows);
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    int64_t exact = 0;
    for (int64_t k = 0; k < depth; ++k) {
      exact += int64_t{x[i / rows * depth + k]} * w[i % rows * depth + k];
    }
    ASSERT_EQ(sums[i], exact) << "element " << i << " at depth " << depth;
  }
}

// Depth 2 overflows an int16, 1041 a float32's 24 bits, and the last an int32.
TEST(IntegerKernels, SumsAreExactAtExtremeValues) {
  const auto rows = [](std::initializer_list<int16_t> values, int64_t depth) {
    std::vector<int16_t> matrix;
    for (const int16_t value : values) matrix.insert(matrix.end(), depth, value);
    return matrix;
  };
  for (const int64_t depth : {1, 2, 1041, 140001}) {
    ExpectExact(rows({255, 127, -128, -255}, depth), rows({127, -128}, depth), depth);
    ExpectExact(rows({255, -255}, depth), rows({255, -255, 128}, depth), depth);
    ExpectExact(rows({255}, depth), rows({127}, depth), depth);
  }
}

TEST(IntegerKernels, SumsAreExactForAnyShape) {
  const RandomStream random(0, "operands");
  int64_t draws = 0;
  const auto drawn = [&](int64_t count) {
    std::vector<int16_t> values(count);
    for (int16_t& value : values) value = static_cast<int16_t>(random.Below(draws++, 511) - 255);
    return values;
  };
  for (const int64_t count : {1, 5, 33}) {
    for (const int64_t rows : {1, 6, 17}) {
      for (const int64_t depth : {1, 25, 130}) {
        ExpectExact(drawn(count * depth), drawn(rows * depth), depth);
      }
    }
  }
}

absl::StatusOr<std::unique_ptr<Engine>> Eager(const Graph& graph, uint64_t seed) {
  return eager::MakeEngine(graph, seed, nullptr);
}

Model Net(const QuantizerSpec& input, const QuantizerSpec& weight) {
  const std::map<Role, QuantizerPtr> both = {{Role::kInput, Must(MakeQuantizer(input))},
                                             {Role::kWeight, Must(MakeQuantizer(weight))}};
  return {
      .inputs = {{"input", {kBatch, 2, 9, 7}}, {"target", {kBatch}}},
      .layers = {{"conv1", ops::Conv2d{6, {3, 2}, {2, 1}, {1, 2}}, {"input"}, both},
                 {"bn", ops::BatchNorm{}, {"conv1"}},
                 {"act", ops::LeakyRelu{0.25}, {"bn"}},
                 {"conv2", ops::Conv2d{4, {2, 2}, {1, 1}, {1, 1}, {2, 1}, 2, false}, {"act"}, both},
                 {"flat", ops::Flatten{}, {"conv2"}},
                 {"fc", ops::Linear{3}, {"flat"}, both},
                 {"loss", ops::CrossEntropy{}, {"fc", "target"}}},
      .output = "fc",
      .loss = "loss"};
}

Step RandomStep(int64_t number) {
  Tensor x({4, 2, 9, 7});
  const RandomStream random(0, "input", number);
  for (int64_t i = 0; i < x.size(); ++i) x[i] = random.Normal(i) + 0.5F;
  return {{number}, {{"data/input", x}, {"data/target", Tensor({4}, {0, 1, 2, 1})}}};
}

struct Trained {
  explicit Trained(const Model& model, const EngineFactory& make = Eager)
      : graph(Must(BuildGraph(model))), engine(Must(make(graph, 0))) {
    for (int64_t step = 0; step < 3; ++step) Must(engine->RunStep(RandomStep(step), nullptr));
  }
  Verdict Against(const Graph& other, const TensorMap& state) const {
    return Must(
        CompareInt8(graph, *engine, *Must(MakeInt8Engine(other, state, Eager)), {3, RandomStep}));
  }
  Verdict Judged() const { return Against(graph, engine->ExportState()); }

  Graph graph;
  std::unique_ptr<Engine> engine;
};

const QuantizerSpec kMovingAverage = {"paddle.moving_average_abs_max"};
const QuantizerSpec kAbsMax = {"paddle.abs_max"};

TEST(Int8Engine, AgreesWithEachKindOfGrid) {
  const Settings symmetric = {
      {"signed", true}, {"scheme", std::string("symmetric")}, {"per_channel", true}};
  const std::vector<std::pair<QuantizerSpec, QuantizerSpec>> kinds = {
      {kMovingAverage, kAbsMax},
      {{"paddle.abs_max", {{"rounding", std::string("even")}}}, {"paddle.channel_wise_abs_max"}},
      {{"torch.fused"}, {"torch.fused", symmetric}},
      {{"torch.fake_quantize"}, {"torch.fake_quantize", {{"per_channel", true}}}},
      {{"torch.learnable", {{"scale", 0.05}, {"zero_point", 99.6}}},
       {"torch.fake_quantize", {{"bits", int64_t{4}}}}},
      {{"nni.qat", {{"start_step", int64_t{2}}}}, {"nni.qat", {{"form", std::string("weight")}}}},
      {{"mxnet.uint8"}, {"mxnet.int8"}},
      {{"mxnet.int8"}, {"nni.dorefa", {{"bits", int64_t{3}}}}},
      {{"nni.bnn"}, {"nni.bnn"}}};
  for (const auto& [input, weight] : kinds) {
    const Verdict verdict = Trained(Net(input, weight)).Judged();
    EXPECT_EQ(verdict.outcome, Outcome::kAgree) << input.kind << " with " << weight.kind;
    EXPECT_THAT(verdict.notes, ::testing::ElementsAre("3 layers ran in integers"));
  }
}

TEST(Int8Engine, AgreesWithTheStaticEngine) {
  const Trained net(Net(kMovingAverage, kAbsMax), [](const Graph& graph, uint64_t seed) {
    return compiled::MakeEngine(graph, seed, {});
  });
  EXPECT_EQ(net.Judged().outcome, Outcome::kAgree);
}

TEST(Int8Engine, SaysWhyALayerStaysInFloat) {
  const Verdict verdict =
      Trained(Net(kMovingAverage, {"paddle.abs_max", {{"bits", int64_t{12}}}})).Judged();
  EXPECT_EQ(verdict.outcome, Outcome::kInconclusive);
  EXPECT_THAT(verdict.notes, Contains("fc stayed in float: its weight has more than 256 levels"));
}

TEST(Int8Engine, RefusesTrainingAndNan) {
  const Trained net(Net(kMovingAverage, kAbsMax));
  const auto engine = Must(MakeInt8Engine(net.graph, net.engine->ExportState(), Eager));
  Step step = RandomStep(0);
  EXPECT_THAT(ErrorOf(engine->RunStep(step, nullptr)), HasSubstr("cannot train"));
  step.context.mode = Mode::kEval;
  step.batch["data/input"][5] = NAN;
  EXPECT_THAT(ErrorOf(engine->RunStep(step, nullptr)), HasSubstr("layer conv1: its input"));
  EXPECT_THAT(ErrorOf(MakeInt8Engine(net.graph, {}, Eager)), HasSubstr("the state has no"));
}

TEST(CompareInt8, FindsAWrongLayerAndItsSide) {
  const Trained net(Net(kMovingAverage, kAbsMax));
  const auto first_in = [&](const char* layer, const Op& op) {
    Graph other = net.graph;
    other.FindNode(layer)->op = op;
    const Finding finding = net.Against(other, net.engine->ExportState()).first.value_or(Finding{});
    return finding.layer + " " + finding.side;
  };
  EXPECT_EQ(first_in("act", ops::LeakyRelu{0.2501}), "act int8");
  // Another padding and dilation, with the same size of output.
  EXPECT_EQ(first_in("conv2", ops::Conv2d{4, {2, 2}, {1, 1}, {2, 1}, {4, 1}, 2, false}),
            "conv2 int8");
}

// The first layer's sums are whole numbers, and the second's boundaries lie on the odd ones.
TEST(CompareInt8, CountsOneLevelAtABoundary) {
  const auto fixed = [](double scale) {
    return Must(MakeQuantizer(
        {"torch.learnable",
         {{"scale", scale}, {"signed", true}, {"scheme", std::string("symmetric")}}}));
  };
  Model model = Net(kMovingAverage, kAbsMax);
  model.layers = {
      {"flat", ops::Flatten{}, {"input"}},
      {"fc",
       ops::Linear{64, false},
       {"flat"},
       {{Role::kInput, fixed(0.7)}, {Role::kWeight, fixed(0.1)}, {Role::kOutput, fixed(0.14)}}}};
  model.loss = "";
  const Graph graph = Must(BuildGraph(model));
  const auto engine = Must(Eager(graph, 0));
  const auto int8 = Must(MakeInt8Engine(graph, engine->ExportState(), Eager));
  const Verdict verdict = Must(CompareInt8(graph, *engine, *int8, {3, RandomStep}));
  EXPECT_EQ(verdict.outcome, Outcome::kAgree);
  EXPECT_GT(verdict.near_ties, 0);
}

}  // namespace
}  // namespace qparity::testing
