#include "engine/kernels/elementwise.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "engine/core/also_for_avx2.h"
#include "engine/kernels/loops.h"

// libm's functions keep a loop scalar. These have no branch and no fused multiply-add, so they
// vectorize, and give the same bits on every CPU.
namespace qparity::kernels {
namespace {

// The highest power comes first.
template <typename... Rest>
[[gnu::always_inline]] inline float Polynomial(float x, float sum, Rest... rest) {
  ((sum = sum * x + rest), ...);
  return sum;
}

float PowerOfTwo(int32_t n) { return std::bit_cast<float>(static_cast<uint32_t>(n + 127) << 23); }

// 2^n * exp(r), with |r| at most ln(2) / 2.
[[gnu::always_inline]] inline float ExpOf(float x) {
  // Adding it rounds to a whole number, which is left in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  // The first part is short, so that its product with n is exact.
  constexpr float kLn2High = 0x1.62ep-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  x = Select(x < -105, -105, Select(x > 90, 90, x));
  const float shifted = x * std::numbers::log2e_v<float> + kRounder;
  const float whole = shifted - kRounder;
  const auto n =
      static_cast<int16_t>(std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(kRounder));
  const float r = x - whole * kLn2High - whole * kLn2Low;
  const float series =
      Polynomial(r, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
  // In two halves, since 2^n itself may not be a normal float.
  return series * PowerOfTwo(n >> 1) * PowerOfTwo(n - (n >> 1));
}

}  // namespace

QP_ALSO_FOR_AVX2 void Exp(const float* x, float* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = ExpOf(x[i]);
}

void Log(const float* x, float* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = std::log(x[i]);
}

QP_ALSO_FOR_AVX2 void Tanh(const float* x, float* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float a = std::abs(x[i]);
    // A least-squares fit of (tanh(a) / a - 1) / a^2 at Chebyshev nodes.
    const float fit = Polynomial(a * a, 0.0022958184F, -0.008346956F, 0.021769952F, -0.053959403F,
                                 0.13333304F, -0.33333334F);
    const float far = 1 - 2 / (ExpOf(2 * a) + 1);
    y[i] = std::copysign(Select(a < 0.625F, a + a * (a * a * fit), far), x[i]);
  }
}

QP_ALSO_FOR_AVX2 void Sigmoid(const float* x, float* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    // exp(-x) would overflow where the result is tiny but not 0.
    const float small = ExpOf(-std::abs(x[i]));
    y[i] = Select(x[i] < 0, small, 1) / (1 + small);
  }
}

QP_ALSO_FOR_AVX2 void Erf(const float* x, float* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float a = std::abs(x[i]);
    // Least-squares fits of erf(a) / a - 1 up to 1, and of log(1 - erf(a)) from 1 to 4.
    const float near = Polynomial(a * a, 7.8824974e-05F, -0.0008018855F, 0.005189312F,
                                  -0.026854329F, 0.11283597F, -0.37612626F, 0.12837917F);
    const float far =
        Polynomial(Select(a > 4, 4, a) - 1, -1.9585674e-05F, 0.00027863454F, -0.001991371F,
                   0.010028538F, -0.04155609F, -0.8431084F, -2.6389675F, -1.8496056F);
    y[i] = std::copysign(Select(a < 1, a + a * near, 1 - ExpOf(far)), x[i]);
  }
}

}  // namespace qparity::kernels
