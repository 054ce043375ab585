#pragma once  // Public API.

#include <memory>

#include "absl/status/statusor.h"
#include "engine/kernels/kernels.h"
#include "engine/model/engine.h"

namespace qparity::eager {

// An engine that runs the graph's nodes one by one through the define-by-run library. It keeps its
// own copy of the graph and elides nothing. A step that fails leaves the state as it was. Null
// `kernels` means the default backend.
absl::StatusOr<std::unique_ptr<Engine>> MakeEngine(const Graph& graph, uint64_t seed,
                                                   std::shared_ptr<Kernels> kernels);

}  // namespace qparity::eager
