#pragma once

#include <cstdint>

#include "compare/oracles/numbers/array.h"

namespace qparity::referee {

// A matrix in memory that somebody else owns.
struct Matrix {
  static Matrix RowMajor(const double* data, int64_t rows, int64_t columns) {
    return {data, rows, columns, columns, 1};
  }
  Matrix Transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  double At(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }

  const double* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

// A tensor of sums of products. Each is kept beside the sum of its terms' absolute values.
class ProductSums {
 public:
  explicit ProductSums(const Shape& shape) : total_(shape), magnitude_(shape) {}

  // Adds the matrix product a b to the elements from `start` on.
  void AddProduct(int64_t start, const Matrix& a, const Matrix& b);
  // Adds bias[c] to every element whose coordinate on `axis` is c.
  void AddBias(const Array& bias, int64_t axis);
  // Moves element `from` of `other` into element `to`, and leaves zero there.
  void Take(int64_t to, ProductSums& other, int64_t from) {
    total_[to] += other.total_[from];
    magnitude_[to] += other.magnitude_[from];
    other.total_[from] = other.magnitude_[from] = 0;
  }
  // Notes how large the sums are now, as later terms may cancel them but not their rounding.
  void NotePeak();

  // `terms` is how many each sum has at most.
  Expected Finish(int64_t terms) &&;

 private:
  Array total_;
  Array magnitude_;
  Array peak_;
};

}  // namespace qparity::referee
