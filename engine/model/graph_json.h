#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "qparity/model.h"

namespace qparity {

// A graph as dumps carry it. A given start value whose elements differ is left out, since the
// dump holds it as a tensor, and reads back as NaN.
std::string GraphToJson(const Graph& graph);
absl::StatusOr<Graph> GraphFromJson(const std::string& text);

}  // namespace qparity
