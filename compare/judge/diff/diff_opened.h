#pragma once

#include "compare/judge/diff/opened_dump.h"
#include "qparity/compare.h"

namespace qparity {

// Diff, for dumps that are open. `start` is for two runs of one stage.
absl::StatusOr<Verdict> DiffOpened(const Both<OpenedDump>& dumps, const DiffOptions& options,
                                   StartState start = StartState::kUnknown);

}  // namespace qparity
