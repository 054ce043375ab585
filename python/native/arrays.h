#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <vector>

#include "compare/storage/dump/dtype.h"

// NumPy's arrays as tensors of any type.
namespace qparity::python {

using AnyArray = nanobind::ndarray<nanobind::ro, nanobind::c_contig, nanobind::device::cpu>;

using Floats = nanobind::ndarray<const float, nanobind::c_contig, nanobind::device::cpu>;

inline ConstView ViewOf(const Floats& array) {
  return {array.data(), Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())};
}

template <typename T, typename Owner>
nanobind::ndarray<nanobind::numpy, T> ToNumpy(Owner values, const Shape& shape) {
  auto* kept = new Owner(std::move(values));
  const nanobind::capsule owner(kept,
                                [](void* each) noexcept { delete static_cast<Owner*>(each); });
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  return {kept->data(), sizes.size(), sizes.data(), owner};
}

absl::StatusOr<TypedView> TypedViewOf(const AnyArray& array);

// The array must have the named type, or be float32 if NumPy lacks that. Its elements then go into
// `narrowed`. An array of int16 holds the bits of bfloat16.
absl::StatusOr<TypedView> ViewAs(const AnyArray& array, const std::string& type_name,
                                 std::vector<uint16_t>& narrowed);

}  // namespace qparity::python
