// oneDNN, but for convolutions of few channels. It fills a vector with channels and so wastes most
// of it there; these fill it with images.
#include <algorithm>
#include <numeric>
#include <vector>

#include "engine/kernels/backends/backends.h"
#include "engine/kernels/backends/tiles.h"
#include "engine/kernels/movement.h"

namespace qparity::kernels {
namespace {

// Room for `size` floats, which keeps the memory of earlier calls.
float* Reserve(Tensor& buffer, int64_t size) {
  if (buffer.size() < size) buffer = Tensor::Uninitialized({size});
  return buffer.data();
}

// One convolution, as groups of images that each fill a vector. Its buffers serve the next one too.
class ImageGroups {
 public:
  explicit ImageGroups(int64_t lanes) : lanes_(lanes) {}

  void Prepare(const ConvGeometry& geometry, const Shape& x, const Shape& w, const Shape& y) {
    x_ = x;
    padding_ = geometry.padding;
    row_ = (x[3] + 2 * padding_[1]) * lanes_;
    plane_ = (x[2] + 2 * padding_[0]) * row_;
    filters_ = w[0];
    taps_.clear();
    for (int64_t channel = 0; channel < w[1]; ++channel) {
      AddGrid(channel * plane_, {w[2], w[3]}, geometry.dilation, taps_);
    }
    positions_.clear();
    AddGrid(0, {y[2], y[3]}, geometry.stride, positions_);
    Reserve(image_, x[1] * plane_);
    Reserve(response_, response_size() * lanes_);
    ClearImage();
  }

  // Calls body(first image, how many) for each group. The lanes past those images hold zero.
  template <typename Body>
  void ForEach(const Body& body) {
    for (int64_t first = 0; first < x_[0]; first += lanes_) {
      const int64_t count = std::min(lanes_, x_[0] - first);
      if (count < lanes_) {
        ClearImage();
        std::fill_n(response(), response_size() * lanes_, 0.0F);
      }
      body(first, count);
    }
  }

  Windows windows() const { return {filters_, taps_, positions_}; }
  float* image() { return image_.data(); }
  float* response() { return response_.data(); }

  void ClearImage() { std::fill_n(image(), x_[1] * plane_, 0.0F); }

  void LoadImage(const float* x, int64_t first, int64_t count) {
    ForEachRun(first, [&](int64_t dense, int64_t padded, int64_t length) {
      Transpose(x + dense, image_size(), count, length, image() + padded, lanes_);
    });
  }
  void StoreImage(float* x, int64_t first, int64_t count) {
    ForEachRun(first, [&](int64_t dense, int64_t padded, int64_t length) {
      Transpose(image() + padded, lanes_, length, count, x + dense, image_size());
    });
  }
  void LoadResponse(const float* y, int64_t first, int64_t count) {
    const int64_t size = response_size();
    Transpose(y + first * size, size, count, size, response(), lanes_);
  }
  void StoreResponse(float* y, int64_t first, int64_t count) {
    const int64_t size = response_size();
    Transpose(response(), lanes_, size, count, y + first * size, size);
  }

 private:
  int64_t image_size() const { return x_[1] * x_[2] * x_[3]; }
  int64_t response_size() const { return filters_ * std::ssize(positions_); }

  void AddGrid(int64_t start, Pair size, Pair step, std::vector<int64_t>& offsets) const {
    for (int64_t i = 0; i < size[0]; ++i) {
      for (int64_t j = 0; j < size[1]; ++j) {
        offsets.push_back(start + i * step[0] * row_ + j * step[1] * lanes_);
      }
    }
  }

  // The stretches of an image that no padding breaks.
  template <typename Visit>
  void ForEachRun(int64_t first, const Visit& visit) const {
    int64_t dense = first * image_size();
    if (padding_ == Pair{0, 0}) return visit(dense, 0, image_size());
    for (int64_t channel = 0; channel < x_[1]; ++channel) {
      for (int64_t row = 0; row < x_[2]; ++row, dense += x_[3]) {
        visit(dense, channel * plane_ + (row + padding_[0]) * row_ + padding_[1] * lanes_, x_[3]);
      }
    }
  }

  const int64_t lanes_;
  Shape x_;
  Pair padding_ = {0, 0};
  // Of the padded image, in floats.
  int64_t row_ = 0;
  int64_t plane_ = 0;
  int64_t filters_ = 0;
  std::vector<int64_t> taps_;
  std::vector<int64_t> positions_;
  Tensor image_;
  Tensor response_;
};

class AutoKernels : public Kernels {
 public:
  void Conv(const ConvGeometry& geometry, const ConstView& x, const ConstView& w,
            const View& y) override {
    if (!Takes(geometry, x.shape, w.shape, y.shape)) return onednn_->Conv(geometry, x, w, y);
    groups_.ForEach([&](int64_t first, int64_t count) {
      groups_.LoadImage(x.data, first, count);
      tiles_.respond(groups_.windows(), groups_.image(), w.data, groups_.response());
      groups_.StoreResponse(y.data, first, count);
    });
  }

  void ConvInput(const ConvGeometry& geometry, const ConstView& y, const ConstView& w,
                 const View& x) override {
    if (!Takes(geometry, x.shape, w.shape, y.shape)) return onednn_->ConvInput(geometry, y, w, x);
    groups_.ForEach([&](int64_t first, int64_t count) {
      if (first > 0) groups_.ClearImage();
      groups_.LoadResponse(y.data, first, count);
      tiles_.add_to_image(groups_.windows(), groups_.response(), w.data, groups_.image());
      groups_.StoreImage(x.data, first, count);
    });
  }

  void ConvWeight(const ConvGeometry& geometry, const ConstView& x, const ConstView& y,
                  const View& w) override {
    if (!Takes(geometry, x.shape, w.shape, y.shape)) return onednn_->ConvWeight(geometry, x, y, w);
    const int64_t lanes = tiles_.lanes;
    float* sums = Reserve(by_lane_, w.size() * lanes);
    std::fill_n(sums, w.size() * lanes, 0.0F);
    groups_.ForEach([&](int64_t first, int64_t count) {
      groups_.LoadImage(x.data, first, count);
      groups_.LoadResponse(y.data, first, count);
      tiles_.add_to_weight(groups_.windows(), groups_.image(), groups_.response(), sums);
    });
    for (float& total : w) {
      total = std::accumulate(sums, sums + lanes, 0.0F);
      sums += lanes;
    }
  }

  void MatMul(const ConstView& a, bool transpose_a, const ConstView& b, bool transpose_b,
              const View& c) override {
    onednn_->MatMul(a, transpose_a, b, transpose_b, c);
  }

  void Sum(const ConstView& x, const View& y) override { onednn_->Sum(x, y); }

 private:
  // If so, `groups_` is ready for it.
  bool Takes(const ConvGeometry& geometry, const Shape& x, const Shape& w, const Shape& y) {
    constexpr int64_t kFewChannels = 7;
    // Beyond this a group's image and response leave the second cache, and oneDNN is faster.
    constexpr int64_t kMostPerImage = int64_t{1} << 14;
    const int64_t padded = (x[2] + 2 * geometry.padding[0]) * (x[3] + 2 * geometry.padding[1]);
    const bool takes = geometry.groups == 1 && x[1] <= kFewChannels && x[0] >= tiles_.lanes &&
                       x[1] * padded + y[1] * y[2] * y[3] <= kMostPerImage;
    if (takes) groups_.Prepare(geometry, x, w, y);
    return takes;
  }

  std::shared_ptr<Kernels> onednn_ = MakeOneDnnKernels();
  const Tiles tiles_ = Tiles::ForThisCpu();
  ImageGroups groups_{tiles_.lanes};
  Tensor by_lane_;
};

}  // namespace

std::shared_ptr<Kernels> MakeAutoKernels() { return std::make_shared<AutoKernels>(); }

}  // namespace qparity::kernels
