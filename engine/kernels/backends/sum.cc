#include <algorithm>
#include <array>

#include "engine/core/also_for_avx2.h"
#include "engine/kernels/backends/backends.h"
#include "engine/kernels/loops.h"

namespace qparity::kernels {
namespace {

using Nest = LoopNest<1>;

QP_ALSO_FOR_AVX2 double SumRun(const float* x, int64_t count, int64_t block) {
  constexpr int kLanes = 8;
  double total = 0;
  int64_t at = 0;
  while (block > 1 && count - at >= kLanes) {
    std::array<float, kLanes> lanes = {};
    for (int64_t terms = std::min(block, (count - at) / kLanes); terms > 0; --terms) {
#pragma GCC unroll 8
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += x[at + lane];
      at += kLanes;
    }
    total += ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
             ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
  }
  for (; at < count; ++at) total += x[at];
  return total;
}

constexpr int64_t kTile = 256;

// Sums `width` neighbouring columns, at most kTile, over the rows that `rows` walks.
void SumColumns(const float* x, const Nest& rows, int64_t width, int64_t block, float* y) {
  std::array<float, kTile> partial;
  std::array<double, kTile> total;
  std::fill_n(partial.begin(), width, 0.0F);
  std::fill_n(total.begin(), width, 0.0);
  int64_t terms = 0;
  rows.ForEach([&](const Nest::Offsets& at) {
    const float* row = x + at[0];
    for (int64_t i = 0; i < width; ++i) partial[i] += row[i];
    if (++terms < block) return;
    for (int64_t i = 0; i < width; ++i) total[i] += std::exchange(partial[i], 0.0F);
    terms = 0;
  });
  for (int64_t i = 0; i < width; ++i) y[i] = static_cast<float>(total[i] + partial[i]);
}

}  // namespace

void BlockedSum(const ConstView& x, const View& y, int64_t block) {
  if (x.size() == y.size()) {
    std::copy(x.begin(), x.end(), y.data);
    return;
  }
  const Shape x_strides = BroadcastStrides(x.shape, x.shape);
  const Shape y_strides = BroadcastStrides(y.shape, x.shape);
  Nest kept;
  Nest summed;
  bool inner_is_kept = false;
  for (size_t axis = 0; axis < x.shape.size(); ++axis) {
    if (x.shape[axis] == 1) continue;
    inner_is_kept = y_strides[axis] != 0;
    (inner_is_kept ? kept : summed).AddInner(x.shape[axis], {x_strides[axis]});
  }
  const int64_t run = (inner_is_kept ? kept : summed).TakeInner().size;
  float* out = y.data;
  kept.ForEach([&](const Nest::Offsets& outer) {
    const float* from = x.data + outer[0];
    if (inner_is_kept) {
      for (int64_t at = 0; at < run; at += kTile) {
        SumColumns(from + at, summed, std::min(kTile, run - at), block, out + at);
      }
      out += run;
    } else {
      double total = 0;
      summed.ForEach([&](const Nest::Offsets& at) { total += SumRun(from + at[0], run, block); });
      *out++ = static_cast<float>(total);
    }
  });
}

}  // namespace qparity::kernels
