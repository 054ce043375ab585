#pragma once

#include <vector>

#include "compare/judge/diagnosis/diagnosis.h"
#include "compare/judge/diagnosis/trial.h"

namespace qparity {

// The hypotheses that explain every element of `entry`, which the referee found wrong or which the
// side lacks, and of the other results of the same call. `who` is their subject. Those without a
// free number are tried first, then one fitted attribute, a gain, and other tensors as operands.
std::vector<Fit> FittingCauses(const SideRun& side_run, const Entry& entry, const std::string& who);

}  // namespace qparity
