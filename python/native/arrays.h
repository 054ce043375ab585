#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <vector>

#include "compare/storage/dump/dtype.h"

// NumPy's arrays as tensors of any type.
namespace qparity::python {

using AnyArray = nanobind::ndarray<nanobind::ro, nanobind::c_contig, nanobind::device::cpu>;

absl::StatusOr<TypedView> TypedViewOf(const AnyArray& array);

// The array must have the named type, or be float32 if NumPy lacks that. Its elements then go into
// `narrowed`. An array of int16 holds the bits of bfloat16.
absl::StatusOr<TypedView> ViewAs(const AnyArray& array, const std::string& type_name,
                                 std::vector<uint16_t>& narrowed);

}  // namespace qparity::python
