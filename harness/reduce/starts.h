#pragma once

#include <vector>

#include "compare/judge/diff/run_folder.h"
#include "harness/reduce/case.h"

namespace qparity::reduce {

// Cases made of the step that diverged, which the dumps hold whole, so that they need no data. The
// first is that step as it was. The run has a finding.
absl::StatusOr<std::vector<Case>> FromStoredStep(const RunFolder& run);

// Every step up to the finding, for one that takes a long history. It needs the scenario's data.
absl::StatusOr<Case> FromFirstStep(const RunFolder& run);

}  // namespace qparity::reduce
