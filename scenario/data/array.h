#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/core.h"

namespace qparity {

struct ElementType {
  enum class Kind { kUnsigned, kSigned, kFloat };
  Kind kind = Kind::kUnsigned;
  // 1, 2, 4 or 8; a float has at least 2.
  int bytes = 1;
  bool big_endian = false;

  // As NumPy has it: "int8".
  std::string Name() const;
};

// A row-major array, kept as its file stored it and made float32 only when it is read.
struct Array {
  Shape shape;
  ElementType type;
  std::string bytes;

  static Array Of(Shape shape, const std::vector<float>& values);

  // Converts `count` elements, from the flat index `first` on.
  void Read(int64_t first, int64_t count, float* into) const;
};

// The element count of a shape that a file claims, if it is within the limits on tensors.
absl::StatusOr<int64_t> CheckedCount(const Shape& shape);

}  // namespace qparity
