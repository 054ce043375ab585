#include <algorithm>
#include <cstring>
#include <new>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "qparity/core.h"

namespace qparity {
namespace {

std::shared_ptr<float[]> Allocate(int64_t size) {
  static constexpr std::align_val_t kCacheLine{64};
  // Most tensors are scalars, and aligned memory is slow to get.
  if (size == 1) return std::make_shared<float[]>(1);
  return {static_cast<float*>(::operator new(size * sizeof(float), kCacheLine)),
          [](float* data) { ::operator delete(data, kCacheLine); }};
}

}  // namespace

int64_t ElementCount(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string ShapeText(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

Shape Coordinates(const Shape& shape, int64_t index) {
  Shape coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    coordinates[axis] = index % shape[axis];
    index /= shape[axis];
  }
  return coordinates;
}

Tensor::Tensor(Shape shape, float fill) : Tensor(Uninitialized(std::move(shape))) {
  std::fill(begin(), end(), fill);
}

Tensor::Tensor(Shape shape, const std::vector<float>& values)
    : Tensor(Uninitialized(std::move(shape))) {
  if (std::ssize(values) != size_) {
    throw std::invalid_argument(
        absl::StrCat(values.size(), " values do not fill the shape ", ShapeText(shape_)));
  }
  std::copy(values.begin(), values.end(), begin());
}

Tensor::Tensor(const ConstView& view) : Tensor(Uninitialized(view.shape)) {
  std::copy_n(view.data, size_, begin());
}

Tensor Tensor::Uninitialized(Shape shape) {
  Tensor tensor;
  tensor.size_ = ElementCount(shape);
  tensor.shape_ = std::move(shape);
  tensor.data_ = Allocate(tensor.size_);
  return tensor;
}

Tensor Tensor::Share() const {
  Tensor twin;
  twin.shape_ = shape_;
  twin.size_ = size_;
  twin.data_ = data_;
  return twin;
}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  shape_ = std::exchange(other.shape_, Shape{0});
  size_ = std::exchange(other.size_, 0);
  data_ = std::move(other.data_);
  return *this;
}

bool Identical(const ConstView& a, const ConstView& b) {
  if (a.shape != b.shape) return false;
  const size_t bytes = a.size() * sizeof(float);
  return bytes == 0 || a.data == b.data ||
         std::memcmp(static_cast<const void*>(a.data), b.data, bytes) == 0;
}

}  // namespace qparity
