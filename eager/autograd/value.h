#pragma once

#include <memory>

#include "qparity/core.h"

namespace qparity::eager {

// A tensor that is shared when copied, and copied when written while shared. So what a backward
// closure has saved stays as it was, whatever the optimizer or a later call does.
class Value {
 public:
  // Holds nothing.
  Value() = default;
  explicit Value(Tensor tensor);
  // For a value that is about to be written whole.
  static Value Uninitialized(const Shape& shape);
  static Value Zeros(const Shape& shape);

  bool empty() const { return storage_ == nullptr; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return storage_->size(); }
  const float* data() const { return storage_->data(); }
  float operator[](int64_t index) const { return data()[index]; }
  ConstView view() const { return {data(), shape_}; }

  // Writes through the view reach this value alone.
  View Mutable();
  // Writes through the view reach every copy of this value.
  View Shared() const { return {storage_->data(), shape_}; }

  bool SharesWith(const Value& other) const { return storage_ == other.storage_; }
  Value Reshaped(const Shape& shape) const;

 private:
  std::shared_ptr<Tensor> storage_;
  Shape shape_;
};

}  // namespace qparity::eager
