#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "qparity/model.h"
#include "qparity/static.h"

namespace qparity::compiled {

// A whole step before any pass: forward, and for training also backward and the optimizer. Each
// entry of the outline is a value of its own. Fails if the graph cannot take the batch size.
absl::StatusOr<Program> Lower(const Graph& graph, Mode mode, int64_t batch_size);

}  // namespace qparity::compiled
