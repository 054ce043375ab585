#include "compare/judge/verdict/call_judge.h"

#include <algorithm>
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

template <typename T>
CallJudgement JudgeFloats(std::span<const T> actual, const FloatType& type,
                          const Expectation& expected) {
  CallJudgement judgement;
  const size_t stride = expected.bound.size() == 1 ? 0 : 1;
  double worst = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double value = actual[i];
    const double exact = expected.value[i];
    const double bound = expected.bound[i * stride];
    // Below a power of two the numbers are twice as dense, so the spacing is that towards `exact`.
    const double size = std::abs(value);
    const bool inwards = std::abs(exact) < size;
    const double allowed = bound + type.HalfSpacing(inwards ? size * (1 - type.epsilon / 2) : size);
    const double gap = std::abs(value - exact);
    if (std::isfinite(gap) ? gap > allowed || std::isnan(bound)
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
