#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/judge/diff/named_pair.h"
#include "compare/storage/dump/dump.h"
#include "qparity/compare.h"

namespace qparity {

// How far the two may be apart: by the user's rule, which may be null, or else by their type and
// their size. `first` is the first side's dump, in which a bias is measured against its weight.
ToleranceOverride ToleranceOf(const NamedPair& pair, const ToleranceOverride* given,
                              DumpReader& first);

// The same for a whole step, as a rule for each name that both dumps have.
absl::StatusOr<std::vector<ToleranceOverride>> DefaultTolerances(const Both<DumpReader*>& readers,
                                                                 int64_t step);

}  // namespace qparity
