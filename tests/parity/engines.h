#pragma once

#include <string>
#include <vector>

#include "compare/judge/pair/engine_pair.h"

namespace qparity::testing {

Side Eager(const std::string& backend);
// Its arena is poisoned, so that a read of stale memory shows.
Side Static(const std::string& backend, const std::vector<std::string>& disabled_passes = {});

// Each engine on each backend, and the static one with no pass as well.
std::vector<Side> EverySide();

// Three training steps, with an eval step before the last.
StepContext ContextOfStep(int64_t step);
inline constexpr int64_t kSteps = 4;

// Holds every entry of a step against the referee. Empty if all are within their bounds, else a
// line for each that is not.
std::string AuditErrors(const Graph& graph, const StepRecord& record, const Elisions& elided);

}  // namespace qparity::testing
