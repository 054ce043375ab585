#include "compare/oracles/ops/indexing.h"

#include <utility>

namespace qparity::referee {
namespace {

Shape Strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

// Walks `shape` in row-major order, where a step along an axis moves the source by its stride.
Sources Walk(const Shape& shape, const Shape& strides) {
  Sources sources = {0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    Sources longer;
    longer.reserve(sources.size() * shape[axis]);
    for (const int64_t start : sources) {
      for (int64_t i = 0; i < shape[axis]; ++i) longer.push_back(start + i * strides[axis]);
    }
    sources = std::move(longer);
  }
  return sources;
}

}  // namespace

Sources BroadcastSources(const Shape& from, const Shape& to) {
  Shape padded = from;
  padded.insert(padded.begin(), to.size() - from.size(), 1);
  Shape strides = Strides(padded);
  for (size_t axis = 0; axis < to.size(); ++axis) {
    if (padded[axis] == 1) strides[axis] = 0;
  }
  return Walk(to, strides);
}

Sources TransposeSources(const Shape& from, const std::vector<int64_t>& order) {
  const Shape from_strides = Strides(from);
  Shape shape;
  Shape strides;
  for (const int64_t axis : order) {
    shape.push_back(from[axis]);
    strides.push_back(from_strides[axis]);
  }
  return Walk(shape, strides);
}

Expected Gather(const Array& x, const Sources& sources, const Shape& shape) {
  return Tabulate(shape, [&](int64_t i) { return x[sources[i]]; });
}

Expected Totals(const Shape& shape, const std::vector<Sum>& sums) {
  return Tabulate(shape, [&](int64_t i) { return sums[i].Total(); });
}

AroundAxis::AroundAxis(const Shape& shape, int64_t axis) {
  const auto at = shape.begin() + FromStart(axis, shape.size());
  outer = ElementCount(Shape(shape.begin(), at));
  size = *at;
  inner = ElementCount(Shape(at + 1, shape.end()));
}

Windows::Windows(const Shape& image, const Shape& output, Pair kernel, Pair stride, Pair padding,
                 Pair dilation)
    : pixels_(image[2] * image[3]), count_(output[2] * output[3]), taps_(kernel[0] * kernel[1]) {
  table_.reserve(taps_ * count_);
  for (int64_t tap = 0; tap < taps_; ++tap) {
    const int64_t top = tap / kernel[1] * dilation[0] - padding[0];
    const int64_t left = tap % kernel[1] * dilation[1] - padding[1];
    for (int64_t i = 0; i < output[2]; ++i) {
      for (int64_t j = 0; j < output[3]; ++j) {
        const int64_t row = top + i * stride[0];
        const int64_t column = left + j * stride[1];
        const bool inside = row >= 0 && row < image[2] && column >= 0 && column < image[3];
        table_.push_back(inside ? row * image[3] + column : kPadding);
      }
    }
  }
}

PoolWinners FindWinners(const ops::MaxPool2d& op, const Array& x, const Shape& output) {
  const Windows windows(x.shape, output, op.kernel, PoolStride(op), op.padding);
  PoolWinners winners;
  winners.sources.reserve(ElementCount(output));
  for (int64_t plane = 0; plane < x.size(); plane += windows.pixels()) {
    for (int64_t window = 0; window < windows.count(); ++window) {
      int64_t best = Windows::kPadding;
      bool tied = false;
      for (int64_t tap = 0; tap < windows.taps(); ++tap) {
        const int64_t pixel = windows.Pixel(window, tap);
        if (pixel == Windows::kPadding) continue;
        const double value = x[plane + pixel];
        if (best == Windows::kPadding || value > x[best] ||
            (std::isnan(value) && !std::isnan(x[best]))) {
          best = plane + pixel;
          tied = false;
        } else {
          tied |= value == x[best];
        }
      }
      winners.sources.push_back(best);
      winners.ties += tied ? 1 : 0;
    }
  }
  return winners;
}

}  // namespace qparity::referee
