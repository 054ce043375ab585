#pragma once

#include <functional>
#include <string>

#include "compare/oracles/numbers/array.h"
#include "qparity/model.h"

namespace qparity::testing {

// The gradient of `f` with respect to `x`, which `f` reads and which is left as it was.
referee::Array CentralDifferences(referee::Array& x, const std::function<double()>& f);

// Holds every parameter gradient of a recorded training step against finite differences of the
// float64 forward pass. Quantizers are replaced by surrogates that are frozen at the record.
// Empty if they match, else a line for each that does not.
std::string GradientErrors(const Graph& graph, const StepRecord& record);

}  // namespace qparity::testing
