#pragma once

#include "compare/judge/diff/opened_dump.h"
#include "qparity/compare.h"

namespace qparity {

// The layer and the phase that a tensor's name suggests.
Entry EntryFor(const std::string& key);

// Compares dumps that share no graph, tensor by tensor in the first one's order. Bounds that the
// two sides of one run stored hold; otherwise see ToleranceOf.
absl::Status DiffByName(const Both<OpenedDump>& dumps, const DiffOptions& options,
                        Verdict& verdict);

}  // namespace qparity
