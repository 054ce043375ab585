#pragma once

#include <utility>
#include <vector>

#include "qparity/core.h"

// The referee: plain float64 loops that share no code with the kernels or the engines.
namespace qparity::referee {

// The distance from 1 to the next float32.
inline constexpr double kEpsilon = 0x1p-23;

struct Array {
  Array() = default;
  explicit Array(const Shape& shape, double fill = 0)
      : shape(shape), values(ElementCount(shape), fill) {}
  explicit Array(const Tensor& tensor)
      : shape(tensor.shape()), values(tensor.begin(), tensor.end()) {}

  int64_t size() const { return std::ssize(values); }
  double& operator[](int64_t index) { return values[index]; }
  double operator[](int64_t index) const { return values[index]; }

  Shape shape;
  std::vector<double> values;
};

// What an op should give.
struct Expected {
  Expected() = default;
  explicit Expected(const Shape& shape) : value(shape), bound(shape) {}

  Array value;
  // For each element, how far a correct float32 result may be from `value`, and from another
  // correct result. 0 means that it must be float(value) exactly.
  Array bound;
};

inline Expected Exactly(Array value) {
  Expected expected(value.shape);
  expected.value = std::move(value);
  return expected;
}

}  // namespace qparity::referee
