// Convolutions, linear layers and matrix products.

#include <utility>

#include "compare/oracles/ops/indexing.h"
#include "compare/oracles/ops/product_sums.h"
#include "compare/oracles/ops/rules.h"

namespace qparity::referee {
namespace {

// A convolution ties together an image, a weight and a response, and gives any one of them from
// the other two. A transposed convolution is the same with image and response swapped.
class Convolution {
 public:
  template <typename Op>
  Convolution(const Op& op, const Shape& image, const Shape& weight, const Shape& response)
      : image_(image),
        weight_(weight),
        response_(response),
        windows_(image, response, op.kernel, op.stride, op.padding, op.dilation),
        groups_(op.groups),
        channels_(weight[1]),
        filters_(weight[0] / op.groups),
        patch_(channels_ * windows_.taps()) {}

  Expected Response(const Array& image, const Array& weight, const Array* bias = nullptr) const {
    ProductSums sums(response_);
    Array patches(Shape{patch_, windows_.count()});
    for (int64_t slice = 0; slice < slices(); ++slice) {
      sums.AddProduct(ResponseStart(slice), Filters(weight, slice), Unfold(image, slice, patches));
    }
    if (bias != nullptr) sums.AddBias(*bias, 1);
    return std::move(sums).Finish(patch_ + 1);
  }

  Expected Image(const Array& response, const Array& weight, const Array* bias = nullptr) const {
    ProductSums sums(image_);
    ProductSums patches(Shape{patch_, windows_.count()});
    for (int64_t slice = 0; slice < slices(); ++slice) {
      patches.AddProduct(0, Filters(weight, slice).Transposed(), Responses(response, slice));
      ForEachTap(slice, [&](int64_t cell, int64_t pixel) { sums.Take(pixel, patches, cell); });
    }
    if (bias != nullptr) sums.AddBias(*bias, 1);
    return std::move(sums).Finish(filters_ * windows_.taps() + 1);
  }

  Expected Weight(const Array& image, const Array& response) const {
    ProductSums sums(weight_);
    Array patches(Shape{patch_, windows_.count()});
    for (int64_t slice = 0; slice < slices(); ++slice) {
      sums.AddProduct(FilterStart(slice), Responses(response, slice),
                      Unfold(image, slice, patches).Transposed());
      if ((slice + 1) % groups_ == 0) sums.NotePeak();
    }
    return std::move(sums).Finish(image_[0] * windows_.count());
  }

 private:
  // A slice is one group of channels of one sample.
  int64_t slices() const { return image_[0] * groups_; }
  int64_t FilterStart(int64_t slice) const { return slice % groups_ * filters_ * patch_; }
  int64_t ResponseStart(int64_t slice) const { return slice * filters_ * windows_.count(); }

  Matrix Filters(const Array& weight, int64_t slice) const {
    return Matrix::RowMajor(&weight.values[FilterStart(slice)], filters_, patch_);
  }
  Matrix Responses(const Array& response, int64_t slice) const {
    return Matrix::RowMajor(&response.values[ResponseStart(slice)], filters_, windows_.count());
  }

  // Calls visit(index in the patch matrix, index in the image) wherever a tap is not on padding.
  template <typename Visit>
  void ForEachTap(int64_t slice, Visit visit) const {
    int64_t cell = 0;
    for (int64_t channel = 0; channel < channels_; ++channel) {
      const int64_t plane = (slice * channels_ + channel) * windows_.pixels();
      for (int64_t tap = 0; tap < windows_.taps(); ++tap) {
        for (int64_t window = 0; window < windows_.count(); ++window, ++cell) {
          const int64_t pixel = windows_.Pixel(window, tap);
          if (pixel != Windows::kPadding) visit(cell, plane + pixel);
        }
      }
    }
  }

  // One column for each window. The cells on padding are never written, and stay zero.
  Matrix Unfold(const Array& image, int64_t slice, Array& patches) const {
    ForEachTap(slice, [&](int64_t cell, int64_t pixel) { patches[cell] = image[pixel]; });
    return Matrix::RowMajor(patches.values.data(), patch_, windows_.count());
  }

  Shape image_;
  Shape weight_;
  Shape response_;
  Windows windows_;
  int64_t groups_;
  // In one group.
  int64_t channels_;
  int64_t filters_;
  int64_t patch_;
};

const Array* BiasOf(const Call& call) {
  return call.inputs.size() > kBias ? &call.inputs[kBias] : nullptr;
}

Expected BiasGradient(const Array& dy, int64_t axis) {
  const AroundAxis around(dy.shape, axis);
  return Tabulate({around.size}, [&](int64_t channel) {
    Sum sum;
    for (int64_t o = 0; o < around.outer; ++o) {
      for (int64_t j = 0; j < around.inner; ++j) sum.Add(dy[around.Index(o, channel, j)]);
    }
    return sum.Total();
  });
}

// All leading axes as rows.
Matrix Rows(const Array& x) {
  return Matrix::RowMajor(x.values.data(), x.size() / x.shape.back(), x.shape.back());
}

Expected Product(const Shape& shape, const Matrix& a, const Matrix& b,
                 const Array* bias = nullptr) {
  ProductSums sums(shape);
  sums.AddProduct(0, a, b);
  if (bias != nullptr) sums.AddBias(*bias, -1);
  return std::move(sums).Finish(a.columns + 1);
}

// The last two axes of `x` as a stack of matrices.
struct Stack {
  Matrix operator[](int64_t index) const {
    const int64_t rows = x.shape[x.shape.size() - 2];
    const int64_t columns = x.shape.back();
    const Matrix matrix = Matrix::RowMajor(&x.values[index * rows * columns], rows, columns);
    return transposed ? matrix.Transposed() : matrix;
  }

  const Array& x;
  bool transposed = false;
};

Expected Products(const Shape& shape, const Stack& a, const Stack& b) {
  ProductSums sums(shape);
  const int64_t size = a[0].rows * b[0].columns;
  const int64_t count = ElementCount(shape) / size;
  for (int64_t i = 0; i < count; ++i) sums.AddProduct(i * size, a[i], b[i]);
  return std::move(sums).Finish(a[0].columns);
}

}  // namespace

Rule RuleFor(const ops::Conv2d& op, const Call& call) {
  const Array& x = call.x();
  const Array& weight = call.inputs[kWeight];
  const auto convolution = [&] { return Convolution(op, x.shape, weight.shape, call.output); };
  return {[&, convolution] { return convolution().Response(x, weight, BiasOf(call)); },
          [&, convolution](const Array& dy, int port) {
            if (port == kInput) return convolution().Image(dy, weight);
            return port == kWeight ? convolution().Weight(x, dy) : BiasGradient(dy, 1);
          }};
}

Rule RuleFor(const ops::ConvTranspose2d& op, const Call& call) {
  const Array& x = call.x();
  const Array& weight = call.inputs[kWeight];
  const auto convolution = [&] { return Convolution(op, call.output, weight.shape, x.shape); };
  return {[&, convolution] { return convolution().Image(x, weight, BiasOf(call)); },
          [&, convolution](const Array& dy, int port) {
            if (port == kInput) return convolution().Response(dy, weight);
            return port == kWeight ? convolution().Weight(dy, x) : BiasGradient(dy, 1);
          }};
}

Rule RuleFor(const ops::Linear& /*op*/, const Call& call) {
  const Array& x = call.x();
  const Array& weight = call.inputs[kWeight];
  return {[&] { return Product(call.output, Rows(x), Rows(weight).Transposed(), BiasOf(call)); },
          [&](const Array& dy, int port) {
            if (port == kInput) return Product(x.shape, Rows(dy), Rows(weight));
            if (port == kWeight) return Product(weight.shape, Rows(dy).Transposed(), Rows(x));
            return BiasGradient(dy, -1);
          }};
}

Rule RuleFor(const ops::MatMul& /*op*/, const Call& call) {
  const Array& a = call.inputs[0];
  const Array& b = call.inputs[1];
  return {[&] { return Products(call.output, {a}, {b}); },
          [&](const Array& dy, int port) {
            if (port == 0) return Products(a.shape, {dy}, {b, /*transposed=*/true});
            return Products(b.shape, {a, /*transposed=*/true}, {dy});
          }};
}

}  // namespace qparity::referee
