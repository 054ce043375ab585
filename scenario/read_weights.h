#pragma once

#include "absl/status/status.h"
#include "qparity/model.h"
#include "qparity/scenario.h"
#include "scenario/value.h"

namespace qparity::scenario {

// Gives the scenario's model, whose graph this is, the start values of the table [weights] and of
// the safetensors file that [model] names. The table wins over the file.
absl::Status ReadWeights(const Value& root, const Graph& graph, Scenario& into);

}  // namespace qparity::scenario
