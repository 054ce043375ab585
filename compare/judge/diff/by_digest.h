#pragma once

#include <set>
#include <string>

#include "compare/judge/diff/opened_dump.h"

namespace qparity {

// The keys of the compared tensors that one of the dumps, or each, holds only as a digest.
absl::StatusOr<std::set<std::string>> DigestedKeys(const Both<OpenedDump>& dumps, int64_t step);

// Digests show that two tensors are equal, but not that they are near. So the verdict is at best
// inconclusive where they differ, unless the run that wrote both has compared them.
absl::Status JudgeDigests(const Both<OpenedDump>& dumps, const std::set<std::string>& keys,
                          int64_t step, const Rules& rules, Verdict& verdict);

}  // namespace qparity
