#pragma once

#include <string>

#include "harness/experiment.h"

namespace qparity {

// Runs the step of a finding on the static side again, with the compiler's passes switched off one
// at a time, and names the pass without which the sides agree. Empty if there is none.
absl::StatusOr<std::string> FaultyPass(const Experiment& experiment, const Rules& rules,
                                       const Finding& finding);

}  // namespace qparity
