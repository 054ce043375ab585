#pragma once

#include <memory>

#include "qparity/kernels.h"

// What the backends behind MakeKernels share.
namespace qparity::kernels {

std::shared_ptr<Kernels> MakeAutoKernels();
std::shared_ptr<Kernels> MakeOneDnnKernels();
std::shared_ptr<Kernels> MakeUnfoldKernels();
std::shared_ptr<Kernels> MakePlainKernels();

// Kernels::Sum. Up to `block` terms are added in float32, and those partial sums in float64.
void BlockedSum(const ConstView& x, const View& y, int64_t block);

// A matrix as a product reads it.
struct Matrix {
  const float* data;
  // From one stored row to the next.
  int64_t pitch;
  bool transposed;

  int64_t row_step() const { return transposed ? 1 : pitch; }
  int64_t column_step() const { return transposed ? pitch : 1; }
};

// c [m, n] = a [m, k] times b [k, n]
struct Product {
  int64_t m, n, k;
  Matrix a, b;
  float* c;
};

// Calls visit(product) for each pair of matrices of Kernels::MatMul.
template <typename Visit>
void ForEachProduct(const ConstView& a, bool transpose_a, const ConstView& b, bool transpose_b,
                    const View& c, const Visit& visit) {
  const int64_t m = c.shape[c.shape.size() - 2];
  const int64_t n = c.shape.back();
  const int64_t k = a.shape[a.shape.size() - (transpose_a ? 2 : 1)];
  for (int64_t i = 0, size = c.size(); i * m * n < size; ++i) {
    visit(Product{m,
                  n,
                  k,
                  {a.data + i * m * k, a.shape.back(), transpose_a},
                  {b.data + i * k * n, b.shape.back(), transpose_b},
                  c.data + i * m * n});
  }
}

// Through oneDNN. With `accumulate`, the product is added to c.
void Gemm(const Product& product, bool accumulate);

}  // namespace qparity::kernels
