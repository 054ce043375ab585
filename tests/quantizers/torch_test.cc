// What the golden files cannot show: refusals, known figures, and inputs that PyTorch mishandles.
#include <algorithm>
#include <cmath>
#include <limits>

#include "gmock/gmock.h"
#include "qparity/core.h"
#include "tests/quantizers/run_step.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr char kFakeQuantize[] = "torch.fake_quantize";
constexpr char kFused[] = "torch.fused";
constexpr char kLearnable[] = "torch.learnable";

// Trains on each input in turn, holds every result to the referee's, and returns the last step's.
TensorMap Train(const QuantizerSpec& spec, const std::vector<Tensor>& inputs) {
  const QuantizerPtr quantizer = Must(MakeQuantizer(spec));
  const auto formula = Must(referee::FormulaFor(quantizer->spec()));
  StepInput step{.role = Role::kInput, .state = Must(quantizer->InitialState(inputs[0].shape()))};
  TensorMap results;
  for (const Tensor& x : inputs) {
    step.x = x;
    step.dy = Tensor(x.shape(), 1);
    results = RunQuantizer(*quantizer, step);
    for (const auto& [key, wanted] : RunFormula(*formula, step)) {
      EXPECT_TRUE(Meets(results.at(key), wanted.value, wanted.bound))
          << spec.kind << " " << SettingsText(spec.settings) << ": " << key << " at step "
          << step.context.step << " of " << ShapeText(x.shape());
    }
    for (auto& [name, value] : step.state.buffers) value = results.at("buffer." + name);
    ++step.context.step;
  }
  return results;
}

std::vector<float> Values(const Tensor& tensor) { return {tensor.begin(), tensor.end()}; }

std::vector<QuantizerSpec> OneOfEach() {
  return {{kFakeQuantize, {}},
          {kFakeQuantize, {{"observer", "histogram"}, {"bins", 64}}},
          {kFakeQuantize, {{"scheme", "symmetric"}, {"per_channel", true}}},
          {kFakeQuantize, {{"scheme", "float_qparams"}, {"per_channel", true}}},
          {kFused, {}},
          {kFused, {{"scheme", "symmetric"}, {"signed", true}}},
          {kLearnable, {{"scale", 0.01}, {"zero_point", 99.5}, {"use_grad_scaling", true}}},
          {"torchao.per_group", {{"group_size", 2}}},
          {"torchao.per_token", {}}};
}

Tensor Seeded(const Shape& shape, int64_t step) {
  const RandomStream random(1, "x", step);
  Tensor x(shape);
  for (int64_t i = 0; i < x.size(); ++i) x[i] = random.Normal(i);
  return x;
}

// The figures of torchao's pull request 4824.
TEST(Torch, TheFusedScaleIsNotTheObservers) {
  const Settings int4 = {{"bits", 4}, {"signed", true}, {"scheme", "symmetric"}};
  const Tensor x({2}, {-1.149422F, 2.533506F});
  EXPECT_NEAR(Train({kFused, int4}, {x}).at("buffer.scale")[0], 0.361929, 1e-6);
  EXPECT_NEAR(Train({kFakeQuantize, int4}, {x}).at("buffer.scale")[0], 0.337801, 1e-6);
}

TEST(Torch, OnlyFloatQparamsLeaveZeroOutOfTheRange) {
  const Tensor x({1, 2}, {15, 45});
  Settings settings = {{"bits", 4}, {"per_channel", true}};
  EXPECT_EQ(Train({kFakeQuantize, settings}, {x}).at("buffer.scale")[0], 3);
  settings["scheme"] = "float_qparams";
  const TensorMap results = Train({kFakeQuantize, settings}, {x});
  EXPECT_EQ(results.at("buffer.scale")[0], 2);
  EXPECT_EQ(results.at("buffer.zero_point")[0], -7.5);
}

// The scale is PyTorch 2.10's. With its sums taken in float64, it would stop at 117.56773.
TEST(Torch, TheHistogramSearchEndsWherePyTorchsDoes) {
  constexpr int64_t kSize = 30000;
  std::vector<Tensor> inputs(3, Tensor({kSize}));
  for (int64_t k = 0; k < 3 * kSize; ++k) {
    const int64_t step = k / kSize;
    const int64_t bell = 2 * k % 1009 + k % 997 + k * k % 991 - 1500;
    inputs[step][k % kSize] = static_cast<float>(std::max<int64_t>(bell, 0) * (20 + step));
  }
  EXPECT_EQ(Train({kFakeQuantize, {{"observer", "histogram"}}}, inputs).at("buffer.scale")[0],
            117.627586F);
}

// PyTorch 2.10's per-channel kernel gives the lowest level for the first two.
TEST(Torch, HugeValuesSaturatePerChannelToo) {
  for (const char* scheme : {"affine", "float_qparams"}) {
    const Settings settings = {{"scheme", scheme}, {"per_channel", true}, {"observer_stop", 1}};
    const TensorMap results =
        Train({kFakeQuantize, settings},
              {Tensor({1, 3}, {-5, 0, 250}), Tensor({1, 3}, {kInf, 1e30F, -kInf})});
    EXPECT_THAT(Values(results.at("output")), ElementsAre(250, 250, -5));
    EXPECT_THAT(Values(results.at("gradient")), ElementsAre(0, 0, 0));
  }
}

TEST(Torch, InfinityPullsALearnedScaleAsTheHighestLevelDoes) {
  EXPECT_EQ(Train({kLearnable, {}}, {Tensor({1}, kInf)}).at("gradient.scale")[0], 255);
}

TEST(Torch, EveryLengthEqualsTheRefereeOnEveryTarget) {
  OnEveryTarget([] {
    for (const QuantizerSpec& spec : OneOfEach()) {
      const int64_t stride = spec.settings.contains("group_size") ? 2 : 1;
      for (int64_t length = stride; length <= 34; length += stride) {
        Train(spec, {Seeded({2, length}, 0), Seeded({2, length}, 1)});
      }
    }
  });
}

TEST(Torch, AnObservedExtremeEqualsTheReferee) {
  for (const QuantizerSpec& spec : OneOfEach()) {
    for (const float value : {kInf, -kInf, std::nanf(""), 3e38F, 1e-42F, -0.0F}) {
      const Tensor usual = Seeded({2, 2}, 0);
      const Tensor beside({2, 2}, {value, 1, -2, 3});
      Train(spec, {usual, beside, usual});
      Train(spec, {Tensor({2, 2}, value), Tensor({2, 2}, -value), usual});
    }
  }
}

TEST(Torch, StateDoesNotDependOnTheBatchSize) {
  for (const char* kind : {kFakeQuantize, kLearnable}) {
    const QuantizerPtr quantizer =
        Must(MakeQuantizer({kind, {{"per_channel", true}, {"axis", 1}}}));
    const QuantizerState state = Must(quantizer->InitialState({7, 3, 2}));
    for (const auto* tensors : {&state.buffers, &state.parameters}) {
      for (const auto& [name, value] : *tensors) {
        EXPECT_EQ(value.shape(), name.ends_with("enabled") ? Shape{} : Shape{3}) << name;
      }
    }
  }
}

TEST(Torch, ASpecMakesAnEqualQuantizer) {
  for (const QuantizerSpec& given : OneOfEach()) {
    const QuantizerSpec spec = Must(MakeQuantizer(given))->spec();
    EXPECT_EQ(spec.kind, given.kind);
    EXPECT_TRUE(spec.settings.contains("bits"));
    EXPECT_EQ(Must(MakeQuantizer(spec))->spec(), spec);
  }
}

TEST(Torch, ABadSettingIsNamed) {
  const std::vector<std::pair<QuantizerSpec, std::string>> cases = {
      {{kFakeQuantize, {{"bits", 17}}}, "bits"},
      {{kFakeQuantize, {{"quant_min", -127}, {"quant_max", 127}}}, "quant_min"},
      {{kFakeQuantize, {{"quant_min", 1}, {"quant_max", 127}}}, "quant_min"},
      {{kFakeQuantize, {{"quant_min", -8}, {"signed", true}}}, "quant_max"},
      {{kFakeQuantize, {{"quant_max", 16}, {"bits", 4}}}, "quant_max"},
      {{kFakeQuantize, {{"reduce_range", true}, {"scheme", "symmetric"}}}, "reduce_range"},
      {{kFakeQuantize, {{"reduce_range", true}, {"quant_max", 1}}}, "reduce_range"},
      {{kFakeQuantize, {{"axis", 1}}}, "axis"},
      {{kFakeQuantize, {{"averaging_constant", 1.5}}}, "averaging_constant"},
      {{kFakeQuantize, {{"eps", 0}}}, "eps"},
      {{kFakeQuantize, {{"bins", 0}}}, "bins"},
      {{kFakeQuantize, {{"observer", "histogram"}, {"per_channel", true}}}, "observer"},
      {{kFakeQuantize, {{"scheme", "float_qparams"}}}, "scheme"},
      {{kFakeQuantize, {{"observer_start", -1}}}, "observer_start"},
      {{kFakeQuantize, {{"fake_quant_start", 5}, {"fake_quant_stop", 4}}}, "fake_quant_stop"},
      {{kFused, {{"observer", "min_max"}}}, "observer"},
      {{kFused, {{"scheme", "float_qparams"}}}, "scheme"},
      {{kFused, {{"scheme", "symmetric"}, {"quant_max", 1}}}, "scheme"},
      {{kFused, {{"per_channel", true}, {"axis", 1}}}, "axis"},
      {{kLearnable, {{"scale", -1}}}, "scale"},
      {{kLearnable, {{"zero_point", 256}}}, "zero_point"},
      {{"torchao.per_group", {{"group_size", 1}}}, "group_size"},
      {{"torchao.per_token", {{"bits", 9}}}, "bits"}};
  for (const auto& [spec, name] : cases) {
    EXPECT_EQ(SettingAtFault(MakeQuantizer(spec).status()), name) << SettingsText(spec.settings);
  }
}

TEST(Torch, AShapeThatDoesNotFitIsRefused) {
  const auto error = [](const QuantizerSpec& spec, const Shape& shape) {
    return ErrorOf(Must(MakeQuantizer(spec))->InitialState(shape));
  };
  EXPECT_THAT(error({kFakeQuantize, {{"per_channel", true}, {"axis", 2}}}, {4, 3}),
              HasSubstr("[4, 3] has no axis 2"));
  EXPECT_THAT(error({"torchao.per_group", {}}, {4, 48}), HasSubstr("groups of 32 do not divide"));
  EXPECT_THAT(error({"torchao.per_token", {}}, {}), HasSubstr("scalar"));
}

}  // namespace
}  // namespace qparity::testing
