#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "qparity/core.h"
#include "qparity/kernels.h"

// Exact sums of products on oneDNN's u8 x s8 kernel. An operand is a level less its zero point, so
// it is from -255 to 255.
namespace qparity::kernels {

// A weight of `rows` x `depth` elements, held as int8.
class IntegerWeight {
 public:
  IntegerWeight() = default;
  IntegerWeight(absl::Span<const int16_t> values, int64_t rows);

  int64_t rows() const { return rows_; }
  int64_t depth() const { return depth_; }

  // sums [count, row_count] = x [count, depth] times the transpose of those rows.
  std::vector<int64_t> Multiply(absl::Span<const int16_t> x, int64_t first_row,
                                int64_t row_count) const;

 private:
  // The weight is the sum of its planes, each times its factor.
  struct Plane {
    int64_t factor;
    std::vector<int8_t> values;
  };

  int64_t rows_ = 0;
  int64_t depth_ = 0;
  std::vector<Plane> planes_;
};

// The sums of a convolution, in the layout of its output. Shapes are as for Kernels::Conv.
std::vector<int64_t> IntegerConv(const ConvGeometry& geometry, absl::Span<const int16_t> x,
                                 const Shape& x_shape, const IntegerWeight& weight,
                                 const Pair& kernel, const Shape& y_shape);

}  // namespace qparity::kernels
