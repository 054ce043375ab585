#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "qparity/model.h"
#include "static/lower/builder.h"

namespace qparity::compiled {

// Emits the primitives of one node, and gives its output, of shape `shape`. `buffers` come in as
// the node finds them and go out as it leaves them, with their keys.
absl::StatusOr<Sym> LowerOp(Builder& builder, const Node& node, const std::vector<Sym>& inputs,
                            const Shape& shape, std::vector<Sym>& buffers);

}  // namespace qparity::compiled
