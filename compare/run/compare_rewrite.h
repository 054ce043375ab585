#pragma once  // Public API.

#include "absl/status/statusor.h"
#include "compare/run/compare.h"

namespace qparity {

// Checks that fusing or converting a model kept its meaning, layer by layer: `before` goes on from
// each value of `after`. They may differ by the rounding of a folded batch norm, and by one level
// at a near-tie. Each step starts from the graphs' start values. `factory` must elide nothing.
absl::StatusOr<Verdict> CompareRewrite(const Graph& before, const Graph& after,
                                       const EngineFactory& factory, const Steps& steps);

}  // namespace qparity
