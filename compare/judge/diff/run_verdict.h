#pragma once

#include "compare/judge/diff/opened_dump.h"
#include "qparity/compare.h"

namespace qparity {

// Completes the comparison of one run's two dumps with what that run found beyond it. `added` are
// the rules that the run did not have, which may excuse its finding.
absl::Status AddRunVerdict(const Both<OpenedDump>& dumps, const Rules& added, Verdict& verdict);

// Whether `rules` let a finding pass that a run made without them.
bool Excuses(const Rules& rules, const Finding& finding, Verdict& verdict);

}  // namespace qparity
