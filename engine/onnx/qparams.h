#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "qparity/onnx.h"

namespace qparity::onnx {

// The operands of QuantizeLinear or DequantizeLinear, and the range of the levels.
struct Qparams {
  std::vector<double> scale;
  std::vector<double> zero_point;
  // There is a scale for each place on `axis`, or for each run of `block` neighbours, or one for
  // all.
  std::optional<int64_t> axis;
  int64_t block = 0;
  int64_t lowest = 0;
  int64_t highest = 0;

  // But for the range.
  bool SameGrid(const Qparams& other) const {
    return scale == other.scale && zero_point == other.zero_point && axis == other.axis &&
           block == other.block;
  }
};

// A scale and a zero point for each element of a tensor. In this form they can follow any op.
struct ElementQparams {
  static ElementQparams Of(const Qparams& qparams, const Shape& shape);
  // Replaces the scales and zero points of `qparams` by as few as give these.
  void CompactInto(Qparams& qparams) const;

  Constant scale;
  Constant zero_point;
};

// How many neighbours have one place on the axis.
inline int64_t StrideOf(const Shape& shape, int64_t axis) {
  return ElementCount(Shape(shape.begin() + axis + 1, shape.end()));
}

// How many neighbours have one scale.
int64_t RunLength(const Qparams& qparams, const Shape& shape);

}  // namespace qparity::onnx
