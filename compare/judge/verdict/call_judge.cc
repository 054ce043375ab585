#include "compare/judge/verdict/call_judge.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace qparity {
namespace {

// Counts an element that is `excess` beyond what is allowed.
void CountElement(std::optional<Mismatch>& mismatch, double& worst, double excess,
                  const Mismatch& element) {
  const int64_t count = (mismatch ? mismatch->count : 0) + 1;
  if (std::isnan(excess)) excess = INFINITY;
  if (!mismatch || excess > worst) {
    mismatch = element;
    worst = excess;
  }
  mismatch->count = count;
}

// For the rare element that is not finite on one side.
bool MayRoundTo(double actual, double expected, double bound, const FloatType& type) {
  if (std::isinf(bound) || actual == expected) return true;
  if (std::isnan(actual) || std::isnan(expected)) return std::isnan(actual) && std::isnan(expected);
  const bool overflows =
      std::abs(expected) + bound >= type.largest + type.HalfSpacing(type.largest);
  return std::isinf(actual) && overflows && std::signbit(actual) == std::signbit(expected);
}

// An exact value between two numbers goes to the even one.
bool IsOddTie(double actual, double gap, double allowed, const FloatType& type) {
  return gap == allowed && std::fmod(actual, 4 * type.HalfSpacing(actual)) != 0;
}

constexpr size_t kBlock = 128;

// Whether all elements of a block pass and none would lower `smallest_error` by a thousandth of it.
// That holds for nearly every block, and this loop has no branch, so it is vectorized.
template <typename T>
[[gnu::always_inline]] inline bool IsPlainBlock(const T* actual, const double* exact,
                                                const double* bound, FloatType type,
                                                double smallest_error) {
  const double lower = 1 + std::min(smallest_error * 0.999, 1e30);
  int64_t notable = 0;
  for (size_t i = 0; i < kBlock; ++i) {
    const double value = actual[i];
    const double size = std::abs(exact[i]);
    const double half = type.HalfSpacing(size + bound[i]);
    // Adding this and taking it away rounds to the type.
    const double shift = half * 0x1p53;
    const double edge = (size + bound[i] + shift) - shift + half;
    // The spacing at the smaller of the two is never more than is allowed.
    const double rounding = type.HalfSpacing(std::min(size, std::abs(value)));
    notable += !(std::abs(value - exact[i]) - bound[i] <= rounding);
    notable += edge < lower * size;
    notable += (bound[i] == 0) & (value != exact[i]) & (std::abs(value) != edge - half);
  }
  return notable == 0;
}

// Clang instruments the resolver, which runs before ThreadSanitizer is ready.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define QPARITY_CLONES [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define QPARITY_CLONES
#endif

QPARITY_CLONES bool IsPlain(const float* actual, const double* exact, const double* bound,
                            const FloatType& type, double smallest_error) {
  return IsPlainBlock(actual, exact, bound, type, smallest_error);
}

QPARITY_CLONES bool IsPlain(const double* actual, const double* exact, const double* bound,
                            const FloatType& type, double smallest_error) {
  return IsPlainBlock(actual, exact, bound, type, smallest_error);
}

template <typename T>
CallJudgement JudgeFloats(std::span<const T> actual, const FloatType& type,
                          const Expectation& expected) {
  CallJudgement judgement;
  const size_t stride = expected.bound.size() == 1 ? 0 : 1;
  std::array<double, kBlock> one_bound;
  if (stride == 0) one_bound.fill(expected.bound[0]);
  double worst = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    if (i % kBlock == 0 && i + kBlock <= actual.size() &&
        IsPlain(&actual[i], &expected.value[i], stride ? &expected.bound[i] : one_bound.data(),
                type, judgement.smallest_error)) {
      i += kBlock - 1;
      continue;
    }
    const double value = actual[i];
    const double exact = expected.value[i];
    const double bound = expected.bound[i * stride];
    // Below a power of two the numbers are twice as dense, so the spacing is that towards `exact`.
    const double size = std::abs(value);
    const bool inwards = std::abs(exact) < size;
    const double allowed = bound + type.HalfSpacing(inwards ? size * (1 - type.epsilon / 2) : size);
    const double gap = std::abs(value - exact);
    const bool odd = bound == 0 && IsOddTie(value, gap, allowed, type);
    if (std::isfinite(gap) ? gap > allowed || odd || std::isnan(bound)
                           : !MayRoundTo(value, exact, bound, type)) {
      CountElement(judgement.mismatch, worst, gap - allowed,
                   {1, static_cast<int64_t>(i), {value, exact}, allowed});
      continue;
    }
    // Most elements cannot lower the figure, and are spared the rounding and the division.
    if (!(bound < judgement.smallest_error * std::abs(exact))) continue;
    const double top = std::abs(exact) + bound;
    if (!std::isfinite(top)) continue;
    const double half = type.HalfSpacing(top);
    const double spacings = top / (2 * half) + 0.5;
    const double edge = (2 * static_cast<double>(static_cast<int64_t>(spacings)) + 1) * half;
    judgement.smallest_error = std::min(judgement.smallest_error, edge / std::abs(exact) - 1);
  }
  return judgement;
}

}  // namespace

double FloatType::HalfSpacing(double value) const {
  constexpr uint64_t kExponentBits = 0x7ffULL << 52;
  const auto power = std::bit_cast<double>(std::bit_cast<uint64_t>(value) & kExponentBits);
  return std::max(std::max(power, smallest_normal) * (epsilon / 2),
                  std::numeric_limits<double>::denorm_min());
}

CallJudgement JudgeCall(std::span<const float> actual, const FloatType& type,
                        const Expectation& expected) {
  return JudgeFloats(actual, type, expected);
}

CallJudgement JudgeCall(std::span<const double> actual, const FloatType& type,
                        const Expectation& expected) {
  return JudgeFloats(actual, type, expected);
}

CallJudgement JudgeCall(std::span<const int64_t> actual, std::span<const int64_t> expected,
                        std::span<const double> bound) {
  CallJudgement judgement;
  const size_t stride = bound.size() == 1 ? 0 : 1;
  double worst = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double allowed = bound[i * stride];
    if (expected[i] != 0 && allowed < 1) judgement.smallest_error = 0;
    if (actual[i] == expected[i]) continue;
    const auto [low, high] = std::minmax(actual[i], expected[i]);
    const auto gap = static_cast<double>(static_cast<uint64_t>(high) - static_cast<uint64_t>(low));
    if (gap <= allowed) continue;
    const Both<double> values = {static_cast<double>(actual[i]), static_cast<double>(expected[i])};
    CountElement(judgement.mismatch, worst, gap - allowed,
                 {1, static_cast<int64_t>(i), values, allowed});
  }
  return judgement;
}

}  // namespace qparity
