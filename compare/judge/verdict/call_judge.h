#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "compare/judge/verdict/mismatch.h"

namespace qparity {

// A binary floating-point type with subnormal numbers. The default is float64.
struct FloatType {
  // The distance from 1 to the next number.
  double epsilon = std::numeric_limits<double>::epsilon();
  double smallest_normal = std::numeric_limits<double>::min();
  double largest = std::numeric_limits<double>::max();

  // Half the distance between the two numbers of the type that lie around `value`.
  double HalfSpacing(double value) const;
};

// An oracle's word on one result of a call: its value in float64, and how far the arithmetic inside
// the kernel may move it. One bound may stand for all elements, and an infinite one allows
// anything.
struct Expectation {
  std::span<const double> value;
  std::span<const double> bound;
};

struct CallJudgement {
  // Its values are the actual and the expected one.
  std::optional<Mismatch> mismatch;
  // The smallest relative error in the whole result that would have shown in some element. It is
  // infinite if the result is all 0, or if none would.
  double smallest_error = std::numeric_limits<double>::infinity();
};

// Each element of `actual` must be a rounding to `type` of some value within the bound. A bound
// from the type's own epsilon would be blind, since half types accumulate in float32. With a bound
// of 0, a tie must go to the even number.
CallJudgement JudgeCall(std::span<const float> actual, const FloatType& type,
                        const Expectation& expected);
CallJudgement JudgeCall(std::span<const double> actual, const FloatType& type,
                        const Expectation& expected);
// Integers are compared as integers, whatever their size. `bound` is as in Expectation.
CallJudgement JudgeCall(std::span<const int64_t> actual, std::span<const int64_t> expected,
                        std::span<const double> bound);

}  // namespace qparity
