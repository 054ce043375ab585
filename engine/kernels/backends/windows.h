#pragma once

#include <algorithm>

#include "qparity/kernels.h"

namespace qparity::kernels {

// The outputs of one row that one element of a filter feeds, and the inputs that it meets there.
struct WindowRun {
  // Within a filter, [C / groups, kh, kw].
  int64_t tap;
  // Within the group's planes, [C / groups, H, W]. Inputs lie `step` apart.
  int64_t input;
  int64_t step;
  // Within one plane, [oh, ow].
  int64_t output;
  int64_t count;
};

// A convolution as independent blocks, one for each group of each image.
class ConvBlocks {
 public:
  ConvBlocks(const ConvGeometry& geometry, const Shape& x, const Shape& w, const Shape& y)
      : geometry_(geometry), x_(x), w_(w), y_(y) {}

  int64_t count() const { return x_[0] * geometry_.groups; }
  // A block is the product of [filters, taps] and [taps, positions].
  int64_t filters() const { return w_[0] / geometry_.groups; }
  int64_t taps() const { return w_[1] * w_[2] * w_[3]; }
  int64_t positions() const { return y_[2] * y_[3]; }

  int64_t x_offset(int64_t block) const { return block * w_[1] * x_[2] * x_[3]; }
  int64_t w_offset(int64_t block) const { return block % geometry_.groups * filters() * taps(); }
  int64_t y_offset(int64_t block) const { return block * filters() * positions(); }

  // Covers each pair of tap and position that does not fall on padding.
  template <typename Visit>
  void ForEachRun(const Visit& visit) const {
    const Pair stride = geometry_.stride;
    const Pair in = {x_[2], x_[3]};
    const Pair kernel = {w_[2], w_[3]};
    const int64_t channels = w_[1];
    const int64_t columns = y_[3];
    for (int64_t i = 0; i < kernel[0]; ++i) {
      const Reach down = ReachOf(0, i);
      for (int64_t j = 0; j < kernel[1]; ++j) {
        const Reach across = ReachOf(1, j);
        if (across.begin >= across.end) continue;
        const int64_t left = across.begin * stride[1] + across.shift;
        for (int64_t channel = 0; channel < channels; ++channel) {
          for (int64_t row = down.begin; row < down.end; ++row) {
            visit(WindowRun{(channel * kernel[0] + i) * kernel[1] + j,
                            (channel * in[0] + row * stride[0] + down.shift) * in[1] + left,
                            stride[1], row * columns + across.begin, across.end - across.begin});
          }
        }
      }
    }
  }

 private:
  // Along one axis, outputs from `begin` to `end` read the input at output * stride + shift.
  struct Reach {
    int64_t shift, begin, end;
  };

  Reach ReachOf(int axis, int64_t tap) const {
    const int64_t stride = geometry_.stride[axis];
    const int64_t shift = tap * geometry_.dilation[axis] - geometry_.padding[axis];
    const auto first_at = [&](int64_t input) {
      return std::clamp<int64_t>((input - shift + stride - 1) / stride, 0, y_[2 + axis]);
    };
    return {shift, first_at(0), first_at(x_[2 + axis])};
  }

  ConvGeometry geometry_;
  Shape x_, w_, y_;
};

}  // namespace qparity::kernels
