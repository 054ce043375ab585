#pragma once

#include <cstdint>
#include <vector>

#include "compare/oracles/numbers/bounded.h"
#include "qparity/ops.h"

// Which element goes where. An op that picks elements lists its sources once; its forward pass
// gathers from them, and its adjoint sums into them.
namespace qparity::referee {

// For each element of a result, the flat index of the operand's element that it comes from.
using Sources = std::vector<int64_t>;

Sources BroadcastSources(const Shape& from, const Shape& to);
Sources TransposeSources(const Shape& from, const std::vector<int64_t>& order);

Expected Gather(const Array& x, const Sources& sources, const Shape& shape);

Expected Totals(const Shape& shape, const std::vector<Sum>& sums);

// The tensor of `shape` in which each `term(i)` is added to element `sources[i]`.
template <typename Term>
Expected SumInto(const Shape& shape, const Sources& sources, Term term) {
  std::vector<Sum> sums(ElementCount(shape));
  for (int64_t i = 0; i < std::ssize(sources); ++i) sums[sources[i]].Add(term(i));
  return Totals(shape, sums);
}

// A shape seen as [outer, size, inner] around one axis.
struct AroundAxis {
  AroundAxis(const Shape& shape, int64_t axis);

  int64_t Index(int64_t o, int64_t i, int64_t j) const { return (o * size + i) * inner + j; }

  int64_t outer = 1;
  int64_t size = 1;
  int64_t inner = 1;
};

// The windows that a convolution or a pool slides over one image plane.
class Windows {
 public:
  static constexpr int64_t kPadding = -1;

  // `image` and `output` are [N, C, H, W].
  Windows(const Shape& image, const Shape& output, Pair kernel, Pair stride, Pair padding,
          Pair dilation = {1, 1});

  int64_t pixels() const { return pixels_; }
  int64_t count() const { return count_; }
  int64_t taps() const { return taps_; }
  // The pixel under one tap of one window, or kPadding.
  int64_t Pixel(int64_t window, int64_t tap) const { return table_[tap * count_ + window]; }

 private:
  int64_t pixels_;
  int64_t count_;
  int64_t taps_;
  Sources table_;
};

struct PoolWinners {
  Sources sources;
  // Windows whose largest value is there more than once.
  int64_t ties = 0;
};
PoolWinners FindWinners(const ops::MaxPool2d& op, const Array& x, const Shape& output);

}  // namespace qparity::referee
