#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "compare/oracles/numbers/array.h"
#include "compare/storage/dump/dtype.h"
#include "qparity/compare.h"

namespace qparity {

// NaN equals NaN and an infinity equals itself, but no bound lets either pass for a number.
inline bool Within(double a, double b, double bound) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return true;
  return std::isfinite(a) && std::isfinite(b) && std::abs(a - b) <= bound;
}

// The same for numbers that a double may not hold.
inline bool WithinExactly(long double a, long double b, double bound) {
  const auto gap = static_cast<double>(a - b);
  return std::isfinite(gap) ? Within(gap, 0, bound)
                            : Within(static_cast<double>(a), static_cast<double>(b), bound);
}

// Whether `value` is a correct float32 result for element `index`.
inline bool Meets(float value, const referee::Expected& expected, int64_t index) {
  const double exact = expected.value[index];
  return value == static_cast<float>(exact) || Within(value, exact, expected.bound[index]);
}

inline double Allowance(const ToleranceOverride& tolerance, double a, double b) {
  return tolerance.atol + tolerance.rtol * std::max(std::abs(a), std::abs(b));
}

// The elements of two tensors that are further apart than their bounds.
struct Mismatch {
  int64_t count = 0;
  // The element that exceeds its bound by most.
  int64_t worst = 0;
  Both<double> values = {0, 0};
  double bound = 0;
};

template <typename A, typename B, typename BoundAt>
std::optional<Mismatch> FindMismatch(const A& a, const B& b, const BoundAt& bound_at) {
  Mismatch mismatch;
  double largest = -1;
  const int64_t size = std::ssize(a);
  for (int64_t i = 0; i < size; ++i) {
    const double bound = bound_at(i);
    if (Within(a[i], b[i], bound)) continue;
    ++mismatch.count;
    const double gap = std::abs(static_cast<double>(a[i]) - b[i]) - (bound > 0 ? bound : 0);
    const double excess = std::isnan(gap) ? INFINITY : gap;
    if (excess <= largest) continue;
    largest = excess;
    mismatch = {mismatch.count, i, {a[i], b[i]}, bound};
  }
  if (mismatch.count == 0) return std::nullopt;
  return mismatch;
}

// `actual` against the referee; the mismatch's second value is the referee's. Shapes are equal.
std::optional<Mismatch> FindMismatch(const Tensor& actual, const referee::Expected& expected);

// Findings that say where, and nothing yet of side and cause.
Finding FindingAt(const StepContext& context, const Entry& entry);
Finding ValueFinding(const StepContext& context, const Entry& entry, const Shape& shape,
                     const Mismatch& mismatch);
// Empty if both sides have the tensor, in one shape. Null stands for a side that lacks it.
std::optional<Finding> LayoutFinding(const StepContext& context, const Entry& entry,
                                     const Both<std::string>& sides,
                                     const Both<const Shape*>& shapes);

// Both sides' integers with all their digits, which a finding's values cannot hold.
std::string IntegersText(const Both<std::string>& sides, const Both<long double>& values);

// Empty if two tensors of one shape are within their bounds, to their last digit.
template <typename BoundAt>
std::optional<Finding> ExactFinding(const StepContext& context, const Entry& entry,
                                    const Both<std::string>& sides, const ExactTensor& a,
                                    const ExactTensor& b, const BoundAt& bound_at) {
  if (a.remainders.empty() && b.remainders.empty()) {
    const std::optional<Mismatch> mismatch = FindMismatch(a.values, b.values, bound_at);
    if (!mismatch) return std::nullopt;
    return ValueFinding(context, entry, a.shape, *mismatch);
  }
  // A double cannot hold such integers, but it can hold a small gap between two of them.
  std::vector<double> gaps(a.values.size());
  for (int64_t i = 0; i < std::ssize(gaps); ++i) gaps[i] = static_cast<double>(a.At(i) - b.At(i));
  std::optional<Mismatch> mismatch = FindMismatch(gaps, std::vector<double>(gaps.size()), bound_at);
  if (!mismatch) return std::nullopt;
  const int64_t worst = mismatch->worst;
  mismatch->values = {a.values[worst], b.values[worst]};
  Finding finding = ValueFinding(context, entry, a.shape, *mismatch);
  finding.detail = IntegersText(sides, {a.At(worst), b.At(worst)});
  return finding;
}

}  // namespace qparity
