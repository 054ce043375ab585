#include "compare/oracles/ops/product_sums.h"

#include <utility>
#include <vector>

#include "compare/oracles/numbers/bounded.h"
#include "compare/oracles/ops/indexing.h"
#include "engine/core/also_for_avx2.h"

namespace qparity::referee {
namespace {

// `b` is row-major, with `columns` columns. Four of its rows at a time save loads and stores.
QP_ALSO_FOR_AVX2 void MultiplyAdd(const Matrix& a, const double* __restrict b, int64_t columns,
                                  double* __restrict total, double* __restrict magnitude) {
  for (int64_t i = 0; i < a.rows; ++i, total += columns, magnitude += columns) {
    int64_t k = 0;
    for (; k + 4 <= a.columns; k += 4) {
      const double factors[] = {a.At(i, k), a.At(i, k + 1), a.At(i, k + 2), a.At(i, k + 3)};
      for (int64_t j = 0; j < columns; ++j) {
        const double p = factors[0] * b[k * columns + j];
        const double q = factors[1] * b[(k + 1) * columns + j];
        const double r = factors[2] * b[(k + 2) * columns + j];
        const double s = factors[3] * b[(k + 3) * columns + j];
        total[j] += (p + q) + (r + s);
        magnitude[j] += (std::abs(p) + std::abs(q)) + (std::abs(r) + std::abs(s));
      }
    }
    for (; k < a.columns; ++k) {
      const double factor = a.At(i, k);
      for (int64_t j = 0; j < columns; ++j) {
        const double product = factor * b[k * columns + j];
        total[j] += product;
        magnitude[j] += std::abs(product);
      }
    }
  }
}

}  // namespace

void ProductSums::AddProduct(int64_t start, const Matrix& a, const Matrix& b) {
  std::vector<double> row_major;
  if (b.column_stride != 1 || b.row_stride != b.columns) {
    row_major.resize(b.rows * b.columns);
    for (int64_t i = 0; i < b.rows; ++i) {
      for (int64_t j = 0; j < b.columns; ++j) row_major[i * b.columns + j] = b.At(i, j);
    }
  }
  MultiplyAdd(a, row_major.empty() ? b.data : row_major.data(), b.columns, &total_[start],
              &magnitude_[start]);
}

void ProductSums::AddBias(const Array& bias, int64_t axis) {
  const AroundAxis around(total_.shape, axis);
  for (int64_t o = 0; o < around.outer; ++o) {
    for (int64_t c = 0; c < around.size; ++c) {
      const double term = bias[c];
      for (int64_t j = 0; j < around.inner; ++j) {
        total_[around.Index(o, c, j)] += term;
        magnitude_[around.Index(o, c, j)] += std::abs(term);
      }
    }
  }
}

void ProductSums::NotePeak() {
  peak_.values.resize(total_.size());
  for (int64_t i = 0; i < total_.size(); ++i) peak_[i] = std::max(peak_[i], std::abs(total_[i]));
}

Expected ProductSums::Finish(int64_t terms) && {
  Expected result;
  result.value = std::move(total_);
  result.bound = std::move(magnitude_);
  for (int64_t i = 0; i < result.value.size(); ++i) {
    const double total = result.value[i];
    const double peak = std::max(std::abs(total), peak_.values.empty() ? 0 : peak_[i]);
    Store(result, i,
          InFloatRange(total, SumBound(static_cast<double>(terms), result.bound[i], peak)));
  }
  return result;
}

}  // namespace qparity::referee
