// What the golden files are too small to reach, against the formula that they vouch for.
#include <algorithm>
#include <cmath>

#include "engine/kernels/symmetric.h"
#include "gtest/gtest.h"
#include "qparity/core.h"
#include "tests/quantizers/run_step.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

Tensor Normal(const Shape& shape) {
  Tensor x(shape);
  const RandomStream random(1, "x", x.size());
  for (int64_t i = 0; i < x.size(); ++i) x[i] = random.Normal(i);
  return x;
}

StepInput FirstStep(const Quantizer& quantizer, const Tensor& x) {
  return {Role::kInput, {}, x, x, Must(quantizer.InitialState(x.shape()))};
}

void ExpectFollowsFormula(const Quantizer& quantizer, const StepInput& input) {
  const auto expected = RunFormula(*Must(referee::FormulaFor(quantizer.spec())), input);
  OnEveryTarget([&] {
    const TensorMap results = RunQuantizer(quantizer, input);
    for (const auto& [key, wanted] : expected) {
      EXPECT_TRUE(Meets(results.at(key), wanted.value, wanted.bound))
          << key << " of " << ShapeText(input.x.shape()) << " with "
          << SettingsText(quantizer.spec().settings);
    }
  });
}

TEST(Paddle, FollowsItsFormulaAtEveryShortLength) {
  for (const std::string rounding : {"away", "even"}) {
    for (const std::string arithmetic : {"reciprocal", "divide"}) {
      const QuantizerPtr quantizer = Must(MakeQuantizer(
          {"paddle.moving_average_abs_max", {{"rounding", rounding}, {"arithmetic", arithmetic}}}));
      for (int64_t length = 0; length <= 150; ++length) {
        ExpectFollowsFormula(*quantizer, FirstStep(*quantizer, Normal({length})));
      }
    }
  }
}

TEST(Paddle, AbsMaxSeesEveryPlaceAndPassesOverNan) {
  OnEveryTarget([] {
    for (int64_t place = 0; place < 150; ++place) {
      Tensor x({150}, NAN);
      x[place] = -3;
      ASSERT_EQ(kernels::AbsMax(x.data(), x.size()), 3) << place;
    }
  });
}

TEST(Paddle, AnOutputLargeEnoughToBeStreamedEqualsItsPieces) {
  constexpr int64_t kPiece = 1021;
  constexpr int64_t kPieces = 4111;
  const Tensor piece = Normal({kPiece});
  Tensor x({kPieces, kPiece});
  for (int64_t i = 0; i < kPieces; ++i) std::copy_n(piece.data(), kPiece, &x[i * kPiece]);
  const kernels::SymmetricGrid grid{.gain = 3.5, .low = -2, .high = 2, .scale = 2, .levels = 7};
  OnEveryTarget([&] {
    Tensor wanted({kPiece});
    kernels::SymmetricQuantize(grid, piece.data(), wanted.data(), kPiece);
    // One element on, so that the output is not aligned, with a guard at either end.
    Tensor y({x.size() + 2}, 9);
    kernels::SymmetricQuantize(grid, x.data(), &y[1], x.size());
    for (int64_t i = 0; i < kPieces; ++i) {
      ASSERT_TRUE(Identical({&y[1 + i * kPiece], {kPiece}}, wanted.view())) << i;
    }
    EXPECT_EQ(y[0], 9);
    EXPECT_EQ(y[x.size() + 1], 9);
  });
}

TEST(Paddle, DividingMovesOnlyNearTiesAndOnlyByOneLevel) {
  const Tensor x = Normal({20000});
  const auto levels_by = [&](const std::string& arithmetic) {
    const QuantizerPtr quantizer = Must(MakeQuantizer(
        {"paddle.abs_max",
         {{"bits", int64_t{16}}, {"dequantize", false}, {"arithmetic", arithmetic}}}));
    return RunQuantizer(*quantizer, FirstStep(*quantizer, x));
  };
  const TensorMap multiplied = levels_by("reciprocal");
  const Tensor divided = levels_by("divide").at("output");
  int moved = 0;
  for (int64_t i = 0; i < x.size(); ++i) {
    const float level = multiplied.at("output")[i];
    if (divided[i] == level) continue;
    ++moved;
    EXPECT_EQ(std::abs(divided[i] - level), 1);
    // Neither form rounds more than three times, by half an epsilon each.
    const double position = 32767.0 * x[i] / multiplied.at("buffer.scale")[0];
    EXPECT_NEAR(position, (divided[i] + level) / 2, 1.5 * referee::kEpsilon * std::abs(position));
  }
  EXPECT_GT(moved, 0);
}

TEST(Paddle, TheRangeWindowKeepsTurningWhereAFloatStopsCounting) {
  constexpr int64_t kWindow = 7;
  const QuantizerPtr quantizer =
      Must(MakeQuantizer({"paddle.range_abs_max", {{"window", kWindow}}}));
  StepInput input = FirstStep(*quantizer, Tensor({1}));
  input.state.buffers[0].value[0] = 0x1p24F - 3;
  for (int64_t iter = (1 << 24) - 2; iter < (1 << 24) + kWindow; ++iter) {
    input.x[0] += 1;
    ExpectFollowsFormula(*quantizer, input);
    const TensorMap results = RunQuantizer(*quantizer, input);
    EXPECT_EQ(results.at("buffer.scales")[iter % kWindow], input.x[0]);
    for (auto& [name, value] : input.state.buffers) value = results.at("buffer." + name);
  }
}

TEST(Paddle, ChannelWiseRefusesAnAxisThatTheTensorLacks) {
  const QuantizerPtr quantizer =
      Must(MakeQuantizer({"paddle.channel_wise_abs_max", {{"axis", int64_t{1}}}}));
  EXPECT_EQ(SettingAtFault(quantizer->InitialState({5}).status()), "axis");
}

}  // namespace
}  // namespace qparity::testing
