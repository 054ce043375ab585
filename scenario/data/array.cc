#include "scenario/data/array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "qparity/core.h"

namespace qparity {
namespace {

float FromHalf(uint64_t bits) {
  const int exponent = static_cast<int>((bits >> 10) & 0x1F);
  const auto fraction = static_cast<float>(bits & 0x3FF);
  float magnitude = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  if (exponent == 0x1F) magnitude = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

float Decode(const ElementType& type, const unsigned char* element) {
  uint64_t bits = 0;
  for (int i = 0; i < type.bytes; ++i) {
    bits = bits << 8 | element[type.big_endian ? i : type.bytes - 1 - i];
  }
  if (type.kind == ElementType::Kind::kUnsigned) return static_cast<float>(bits);
  if (type.kind == ElementType::Kind::kSigned) {
    const int unused = 64 - 8 * type.bytes;
    return static_cast<float>(static_cast<int64_t>(bits << unused) >> unused);
  }
  if (type.bytes == 2) return FromHalf(bits);
  if (type.bytes == 4) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  return static_cast<float>(std::bit_cast<double>(bits));
}

}  // namespace

std::string ElementType::Name() const {
  const char* family = kind == Kind::kSigned ? "int" : "uint";
  return absl::StrCat(kind == Kind::kFloat ? "float" : family, 8 * bytes);
}

Array Array::Of(Shape shape, const std::vector<float>& values) {
  const auto* first = reinterpret_cast<const char*>(values.data());
  return {std::move(shape),
          {ElementType::Kind::kFloat, sizeof(float), std::endian::native == std::endian::big},
          std::string(first, first + values.size() * sizeof(float))};
}

void Array::Read(int64_t first, int64_t count, float* into) const {
  const auto* from = reinterpret_cast<const unsigned char*>(bytes.data()) + first * type.bytes;
  if (type.kind == ElementType::Kind::kUnsigned && type.bytes == 1) {
    std::copy_n(from, count, into);
    return;
  }
  if (type.kind == ElementType::Kind::kFloat && type.bytes == sizeof(float) &&
      type.big_endian == (std::endian::native == std::endian::big)) {
    std::memcpy(into, from, count * sizeof(float));
    return;
  }
  for (int64_t i = 0; i < count; ++i) into[i] = Decode(type, from + i * type.bytes);
}

absl::StatusOr<int64_t> CheckedCount(const Shape& shape) {
  double count = 1;
  for (const int64_t size : shape) {
    if (size < 1) return BadInput("the shape ", ShapeText(shape), " is empty; use sizes from 1 up");
    count *= static_cast<double>(size);
  }
  if (shape.size() <= kMaxRank && count <= kMaxElements) return ElementCount(shape);
  return BadInput("the shape ", ShapeText(shape), " is over the limit of ", kMaxRank, " axes and ",
                  kMaxElements, " elements; use a smaller array");
}

}  // namespace qparity
