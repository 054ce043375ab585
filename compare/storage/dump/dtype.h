#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/core.h"

// The types that a dump's tensors can have, and their numbers.
namespace qparity {

// Dumps hold these numbers, so they never change.
enum class DType : uint16_t {
  kFloat32 = 0,
  kFloat64 = 1,
  kFloat16 = 2,
  kBfloat16 = 3,
  kInt8 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kUint8 = 8,
  kUint16 = 9,
  kUint32 = 10,
  kUint64 = 11,
  kBool = 12,
  kFloat8E4m3fn = 13,
  kFloat8E4m3fnuz = 14,
  kFloat8E5m2 = 15,
  kFloat8E5m2fnuz = 16,
  kFloat8E8m0fnu = 17,
};
inline constexpr size_t kDTypeCount = 18;

// As NumPy and PyTorch name it: "bfloat16".
const char* DTypeName(DType type);
absl::StatusOr<DType> ParseDType(absl::string_view name);

// The distance from 1 to the next number; 0 for integers and flags.
double EpsilonOf(DType type);
// Whether it has values that float32 lacks.
bool IsWide(DType type);

// The type whose bits stand for its elements. That is the type itself, but bfloat16 for float8:
// it holds them all exactly, and HDF5 would misread a float8 that has no infinity.
DType CarrierOf(DType type);
size_t ElementBytes(DType type);

// Elements that somebody else owns, as their carrier has them.
struct TypedView {
  TypedView(DType type, const void* data, Shape shape)
      : type(type), data(data), shape(std::move(shape)) {}
  TypedView(const float* data, Shape shape) : TypedView(DType::kFloat32, data, std::move(shape)) {}
  template <typename Float>
  TypedView(const BasicView<Float>& view) : TypedView(view.data, view.shape) {}

  size_t bytes() const { return ElementCount(shape) * ElementBytes(type); }

  DType type;
  const void* data;
  Shape shape;
};

// The elements of a type that bfloat16 carries. Fails for a value that `type` does not have.
absl::StatusOr<std::vector<uint16_t>> Bfloat16Bits(std::span<const float> values, DType type);

// A tensor's numbers, without any rounding.
struct ExactTensor {
  // A long double holds every integer of 64 bits.
  long double At(int64_t index) const {
    return static_cast<long double>(values[index]) + (remainders.empty() ? 0 : remainders[index]);
  }

  Shape shape;
  std::vector<double> values;
  // What a double lacks of each integer beyond 2^53. Empty if that is nothing.
  std::vector<int64_t> remainders;
};
using ExactTensors = std::map<std::string, ExactTensor, std::less<>>;

ExactTensor ToExact(const TypedView& view);
// What is beyond float32's range becomes infinite.
Tensor ToFloat32(const TypedView& view);

}  // namespace qparity
