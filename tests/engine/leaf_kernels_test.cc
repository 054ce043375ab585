#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <functional>

#include "engine/kernels/elementwise.h"
#include "engine/kernels/loops.h"
#include "engine/kernels/movement.h"
#include "qparity/core.h"

namespace qparity::kernels {
namespace {

using ::testing::ElementsAre;

std::vector<float> Values(const Tensor& tensor) { return {tensor.begin(), tensor.end()}; }

// On floats spread evenly over all bit patterns, in place.
void CheckWithinFourUlps(void (*kernel)(const float*, float*, int64_t), double (*exact)(double)) {
  std::vector<float> x = {0, -0.0F, 1, INFINITY, -INFINITY, NAN};
  for (uint64_t bits = 1; bits >> 32 == 0; bits += 30011) {
    x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  std::vector<float> y = x;
  kernel(y.data(), y.data(), std::ssize(y));
  for (size_t i = 0; i < x.size(); ++i) {
    const double expected = exact(x[i]);
    const float size = std::abs(static_cast<float>(expected));
    if (std::isfinite(size)) {
      ASSERT_NEAR(y[i], expected, 4.0 * (std::nextafter(size, INFINITY) - size)) << x[i];
    } else {
      ASSERT_THAT(y[i], ::testing::NanSensitiveFloatEq(static_cast<float>(expected))) << x[i];
    }
  }
}

TEST(Elementwise, IsWithinFourUlpsOfFloat64) {
  CheckWithinFourUlps(Exp, [](double x) { return std::exp(x); });
  CheckWithinFourUlps(Log, [](double x) { return std::log(x); });
  CheckWithinFourUlps(Tanh, [](double x) { return std::tanh(x); });
  CheckWithinFourUlps(Erf, [](double x) { return std::erf(x); });
  CheckWithinFourUlps(Sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); });
}

TEST(MaxPool, TheFirstOfEqualsWinsAndNanBeatsAll) {
  const Tensor x({1, 1, 2, 10}, {1, 5, 9,   NAN, -INFINITY, -INFINITY, 0, 1, 2, 3,  //
                                 5, 2, NAN, 3,   -INFINITY, -INFINITY, 4, 4, 1, 7});
  // The first stride has a loop of its own.
  for (const Pair stride : {Pair{2, 2}, Pair{1, 2}}) {
    Tensor y({1, 1, 1, 5});
    std::vector<int32_t> winners(5);
    MaxPool({{2, 2}, stride, {0, 0}}, x.view(), y.view(), winners.data());
    EXPECT_THAT(winners, ElementsAre(1, 3, 4, 16, 19));
    EXPECT_THAT(Values(y), ElementsAre(5, ::testing::IsNan(), -INFINITY, 4, 7));
  }
}

TEST(Pools, MatchPlainLoops) {
  Tensor x({2, 2, 7, 21});
  const RandomStream stream(1, "x");
  for (int64_t i = 0; i < x.size(); ++i) x[i] = static_cast<float>(stream.Below(i, 9) - 8);
  for (const PoolWindow& w : {PoolWindow{{2, 2}, {2, 2}, {0, 0}}, {{3, 2}, {2, 1}, {2, 1}}}) {
    const Shape shape = {2, 2, (7 + 2 * w.padding[0] - w.kernel[0]) / w.stride[0] + 1,
                         (21 + 2 * w.padding[1] - w.kernel[1]) / w.stride[1] + 1};
    Tensor most(shape), padded(shape), unpadded(shape);
    MaxPool(w, x.view(), most.view(), nullptr);
    AvgPool(w, true, x.view(), padded.view());
    AvgPool(w, false, x.view(), unpadded.view());
    for (int64_t i = 0; i < most.size(); ++i) {
      const Shape at = Coordinates(shape, i);
      float peak = -INFINITY, sum = 0, count = 0;
      for (int64_t tap = 0; tap < w.kernel[0] * w.kernel[1]; ++tap) {
        const int64_t row = at[2] * w.stride[0] - w.padding[0] + tap / w.kernel[1];
        const int64_t column = at[3] * w.stride[1] - w.padding[1] + tap % w.kernel[1];
        if (row < 0 || row >= 7 || column < 0 || column >= 21) continue;
        const float value = x[((at[0] * 2 + at[1]) * 7 + row) * 21 + column];
        peak = std::max(peak, value);
        sum += value;
        ++count;
      }
      ASSERT_EQ(most[i], peak);
      ASSERT_EQ(unpadded[i], sum / count);
      ASSERT_EQ(padded[i], sum / static_cast<float>(w.kernel[0] * w.kernel[1]));
    }
  }
}

TEST(Movement, PermutesAndCopiesSlices) {
  const Tensor x({2, 3, 2}, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  Tensor y({3, 2, 2});
  Permute(x.view(), {1, 0, 2}, y.view());
  EXPECT_THAT(Values(y), ElementsAre(0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11));
  Permute(x.view(), {1, 2, 0}, y.view());
  EXPECT_THAT(Values(y), ElementsAre(0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11));
  Tensor slices({2, 2, 2}, -1.0F);
  CopySlices(1, 1, x.view(), 2, slices.view(), 1);
  EXPECT_THAT(Values(slices), ElementsAre(-1, -1, 4, 5, -1, -1, 10, 11));
}

TEST(Loops, BroadcastEitherOperand) {
  const Tensor column({2, 1}, {10, 20});
  const Tensor row({3}, {1, 2, 3});
  Tensor y({2, 3});
  MapBroadcast(column.view(), row.view(), y.view(), std::minus());
  EXPECT_THAT(Values(y), ElementsAre(9, 8, 7, 19, 18, 17));
  MapBroadcast(y.view(), column.view(), y.view(), std::minus());
  EXPECT_THAT(Values(y), ElementsAre(-1, -2, -3, -1, -2, -3));
  MapBroadcast(y.view(), row.view(), y.view(), std::plus());
  EXPECT_THAT(Values(y), ::testing::Each(0));
}

}  // namespace
}  // namespace qparity::kernels
