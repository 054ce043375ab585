#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "qparity/compare.h"
#include "qparity/model.h"

namespace qparity {

// Reads the conventions off one side's probes, and groups the quantizers that behave alike. `start`
// is the state that its engine was made with.
std::vector<Convention> MeasureConventions(const Graph& probe, const TensorMap& start,
                                           const StepRecord& training, const StepRecord& eval);

// "fc1.input_quant and 4 more: ties away from zero; levels -127 to 127; ..."
std::string ConventionText(const Convention& convention);

}  // namespace qparity
