#pragma once  // Public API.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace qparity {

inline constexpr int kMaxRank = 8;
inline constexpr int64_t kMaxElements = int64_t{1} << 31;

// Row-major. A scalar has the empty shape.
using Shape = absl::InlinedVector<int64_t, kMaxRank>;

int64_t ElementCount(const Shape& shape);
// "[32, 1, 28, 28]"
std::string ShapeText(const Shape& shape);
// The coordinates of a flat index.
Shape Coordinates(const Shape& shape, int64_t index);

// Dense memory that somebody else owns.
template <typename T>
struct BasicView {
  T* data = nullptr;
  Shape shape;

  int64_t size() const { return ElementCount(shape); }
  T* begin() const { return data; }
  T* end() const { return data + size(); }
  T& operator[](int64_t index) const { return data[index]; }
  operator BasicView<const T>() const { return {data, shape}; }
};
using View = BasicView<float>;
using ConstView = BasicView<const float>;

// An owned float32 array; a copy is a deep copy. Labels and token ids are floats too, which is
// exact up to 2^24.
class Tensor {
 public:
  // Holds no element and has the shape [0].
  Tensor() = default;
  explicit Tensor(Shape shape, float fill = 0.0F);
  // `values` must hold one value per element.
  Tensor(Shape shape, const std::vector<float>& values);
  explicit Tensor(const ConstView& view);
  static Tensor Scalar(float value) { return Tensor(Shape{}, value); }
  // For a tensor that is about to be written whole.
  static Tensor Uninitialized(Shape shape);

  Tensor(const Tensor& other) : Tensor(other.view()) {}
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(const Tensor& other) { return *this = Tensor(other); }
  Tensor& operator=(Tensor&& other) noexcept;
  // The same memory, not a copy. For tensors that are never written again.
  Tensor Share() const;

  const Shape& shape() const { return shape_; }
  int64_t size() const { return size_; }
  float* data() { return data_.get(); }
  const float* data() const { return data_.get(); }
  float* begin() { return data(); }
  float* end() { return data() + size_; }
  const float* begin() const { return data(); }
  const float* end() const { return data() + size_; }
  float& operator[](int64_t index) { return data_[index]; }
  float operator[](int64_t index) const { return data_[index]; }
  View view() { return {data(), shape_}; }
  ConstView view() const { return {data(), shape_}; }

 private:
  Shape shape_ = {0};
  int64_t size_ = 0;
  std::shared_ptr<float[]> data_;
};

// Same shape and same bits.
bool Identical(const ConstView& a, const ConstView& b);

// Tensors by key, in a fixed order.
using TensorMap = std::map<std::string, Tensor, std::less<>>;

}  // namespace qparity
