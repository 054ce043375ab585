#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "qparity/core.h"

namespace qparity::debug {

// Some elements of a tensor.
struct Selection {
  Shape shape;
  std::vector<int64_t> indices;
};

// `subscript` is as in NumPy: "[3, -1]", "[0, :4]", "[::2]". Empty selects everything.
absl::StatusOr<Selection> Select(const Shape& shape, absl::string_view subscript);

}  // namespace qparity::debug
