#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "compare/oracles/numbers/array.h"

// Arithmetic that carries its own error bound, so that writing a formula derives its tolerance.
// A float32 rounding errs by half of kEpsilon at most. Each is charged a whole one, which makes a
// bound hold between two results as well. docs/verdicts.md has the reasoning.
namespace qparity::referee {

// What two results may lose below the smallest normal float32, even if they flush to zero.
inline constexpr double kUnderflow = 0x1p-125;
// Two results of exp, log, tanh, erf or rsqrt, each good to 4 ulp.
inline constexpr double kLibraryError = 8 * kEpsilon;

struct Bounded {
  // A plain number is exact: a recorded operand, or a constant such as 1 or 0.5.
  Bounded(double value = 0, double bound = 0) : value(value), bound(bound) {}

  double value;
  double bound;
};

// Overflows where float32 does. No bound applies to an infinity or a NaN.
inline Bounded InFloatRange(double value, double bound) {
  if (std::abs(value) <= std::numeric_limits<float>::max()) return {value, bound};
  return {value * std::numeric_limits<double>::infinity(), 0};
}

// `x` after `count` roundings to float32. This is also how an attribute enters a formula.
inline Bounded Rounded(Bounded x, int count = 1) {
  const double size = std::abs(x.value) + x.bound;
  return InFloatRange(x.value, x.bound + count * kEpsilon * size + std::min(2 * size, kUnderflow));
}

// One quantity that correct programs compute in either of two ways.
inline Bounded Either(Bounded a, Bounded b) { return {a.value, std::max(a.bound, b.bound)}; }

inline Bounded operator-(Bounded a) { return {-a.value, a.bound}; }
inline Bounded operator+(Bounded a, Bounded b) {
  return Rounded({a.value + b.value, a.bound + b.bound});
}
inline Bounded operator-(Bounded a, Bounded b) { return a + -b; }
inline Bounded operator*(Bounded a, Bounded b) {
  return Rounded({a.value * b.value,
                  std::abs(a.value) * b.bound + a.bound * std::abs(b.value) + a.bound * b.bound});
}
// Two roundings, since a program may multiply by the reciprocal.
inline Bounded operator/(Bounded a, Bounded b) {
  const double quotient = a.value / b.value;
  return Rounded({quotient, (a.bound + std::abs(quotient) * b.bound) / std::abs(b.value)}, 2);
}

inline Bounded Sqrt(Bounded x) {
  const double root = std::sqrt(x.value);
  return Rounded({root, root > 0 ? x.bound / (2 * root) : std::sqrt(x.bound)});
}

// A library function of `x`, from its exact value and slope there.
inline Bounded Library(Bounded x, double value, double slope) {
  return InFloatRange(value,
                      std::abs(slope) * x.bound + kLibraryError * std::abs(value) + kUnderflow);
}
inline Bounded Exp(Bounded x) {
  const double y = std::exp(x.value);
  return Library(x, y, y);
}
inline Bounded Log(Bounded x) { return Library(x, std::log(x.value), 1 / x.value); }
inline Bounded Rsqrt(Bounded x) {
  const double y = 1 / std::sqrt(x.value);
  return Library(x, y, y / (2 * x.value));
}
inline Bounded Tanh(Bounded x) {
  const double y = std::tanh(x.value);
  return Library(x, y, 1 - y * y);
}
inline Bounded Erf(Bounded x) {
  return Library(x, std::erf(x.value), M_2_SQRTPI * std::exp(-x.value * x.value));
}

// How far float32 sums of `terms` numbers or products may be apart, in any order. `magnitude` is
// the sum of their absolute values, and `peak` the largest that the running sum gets.
inline double SumBound(double terms, double magnitude, double peak) {
  // Roundings that fall at random grow as the root; the 2 is for sums too short to average out.
  const double scattered = (std::sqrt(terms) + 2) * magnitude;
  // Adding the same number again and again rounds the same way each time.
  const double repeated = terms / 4 * peak;
  return kEpsilon * (scattered + repeated) + std::min(2 * magnitude, terms * kUnderflow);
}

class Sum {
 public:
  void Add(Bounded term) {
    total_ += term.value;
    magnitude_ += std::abs(term.value) + term.bound;
    peak_ = std::max(peak_, std::abs(total_));
    carried_ += term.bound;
    ++terms_;
  }

  // A sum of one term is a copy.
  Bounded Total() const {
    return InFloatRange(total_, carried_ + (terms_ > 1 ? SumBound(terms_, magnitude_, peak_) : 0));
  }
  Bounded Mean() const { return Total() / terms_; }

 private:
  double total_ = 0;
  double magnitude_ = 0;
  double peak_ = 0;
  double carried_ = 0;
  double terms_ = 0;
};

inline void Store(Expected& expected, int64_t index, Bounded x) {
  expected.value[index] = x.value;
  expected.bound[index] = x.bound;
}

// The tensor whose element `i` is `formula(i)`.
template <typename Formula>
Expected Tabulate(const Shape& shape, Formula formula) {
  Expected result(shape);
  for (int64_t i = 0; i < result.value.size(); ++i) Store(result, i, formula(i));
  return result;
}

}  // namespace qparity::referee
