#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "qparity/core.h"

// Building blocks for loops that vectorize. None allocates.
namespace qparity::kernels {

// `condition ? a : b` without a branch. GCC leaves a loop scalar if a branch guards arithmetic.
inline float Select(bool condition, float a, float b) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(a) & mask) |
                              (std::bit_cast<uint32_t>(b) & ~mask));
}

// The strides of `operand` along each axis of `shape`; 0 where it is broadcast.
inline Shape BroadcastStrides(const Shape& operand, const Shape& shape) {
  Shape strides(shape.size(), 0);
  int64_t stride = 1;
  for (size_t back = 1; back <= operand.size() && back <= shape.size(); ++back) {
    const int64_t size = operand[operand.size() - back];
    if (size != 1) strides[shape.size() - back] = stride;
    stride *= size;
  }
  return strides;
}

// Nested loops over several strided operands. Loops that can be one are merged.
template <size_t kOperands>
class LoopNest {
 public:
  using Offsets = std::array<int64_t, kOperands>;
  struct Loop {
    int64_t size = 1;
    Offsets strides = {};
  };

  void AddInner(int64_t size, const Offsets& strides) {
    if (size == 1) return;
    bool merges = depth_ > 0;
    for (size_t i = 0; merges && i < kOperands; ++i) {
      merges = loops_[depth_ - 1].strides[i] == strides[i] * size;
    }
    if (merges) size *= loops_[--depth_].size;
    loops_[depth_++] = {size, strides};
  }

  // Removes the innermost loop, for the caller to run. An empty nest gives a loop of one.
  Loop TakeInner() { return depth_ == 0 ? Loop{} : loops_[--depth_]; }

  // Calls body(offsets) in row-major order.
  template <typename Body>
  void ForEach(const Body& body) const {
    int64_t count = 1;
    for (int level = 0; level < depth_; ++level) count *= loops_[level].size;
    std::array<int64_t, kMaxRank> index = {};
    for (Offsets at = {}; count > 0; --count) {
      body(at);
      for (int level = depth_; level-- > 0;) {
        const Loop& loop = loops_[level];
        const bool wraps = ++index[level] == loop.size;
        for (size_t i = 0; i < kOperands; ++i) {
          at[i] += loop.strides[i] * (wraps ? 1 - loop.size : 1);
        }
        if (!wraps) break;
        index[level] = 0;
      }
    }
  }

 private:
  std::array<Loop, kMaxRank> loops_;
  int depth_ = 0;
};

// y = combine(a, b), with a and b broadcast to y's shape. y may be an operand of that shape.
template <typename Combine>
void MapBroadcast(const ConstView& a, const ConstView& b, const View& y, const Combine& combine) {
  const Shape a_strides = BroadcastStrides(a.shape, y.shape);
  const Shape b_strides = BroadcastStrides(b.shape, y.shape);
  LoopNest<2> nest;
  for (size_t axis = 0; axis < y.shape.size(); ++axis) {
    nest.AddInner(y.shape[axis], {a_strides[axis], b_strides[axis]});
  }
  const LoopNest<2>::Loop run = nest.TakeInner();
  float* next = y.data;
  nest.ForEach([&](const LoopNest<2>::Offsets& at) {
    const float* left = a.data + at[0];
    const float* right = b.data + at[1];
    float* out = std::exchange(next, next + run.size);
    const float first_left = *left;
    const float first_right = *right;
    if (run.strides[0] != 0 && run.strides[1] != 0) {
      for (int64_t i = 0; i < run.size; ++i) out[i] = combine(left[i], right[i]);
    } else if (run.strides[0] != 0) {
      for (int64_t i = 0; i < run.size; ++i) out[i] = combine(left[i], first_right);
    } else if (run.strides[1] != 0) {
      for (int64_t i = 0; i < run.size; ++i) out[i] = combine(first_left, right[i]);
    } else {
      for (int64_t i = 0; i < run.size; ++i) out[i] = combine(first_left, first_right);
    }
  });
}

}  // namespace qparity::kernels
