#pragma once

#include "compare/diff/diff.h"
#include "compare/diff/opened_dump.h"

namespace qparity {

// Diff, for dumps that are open. `options.rules` are all the rules: see MergedRules.
absl::StatusOr<Verdict> DiffOpened(const Both<OpenedDump>& dumps, const DiffOptions& options);

}  // namespace qparity
