#pragma once

#include "absl/status/statusor.h"
#include "qparity/scenario.h"
#include "scenario/read_layers.h"
#include "scenario/value.h"

namespace qparity::scenario {

// Gives the scenario's model the output and weights of the file that `onnx` names. `table` is
// [model], and `example` the shape of one input.
absl::StatusOr<WrittenLayers> ReadOnnxModel(const Value& table, const Shape& example, bool trains,
                                            Scenario& into);

}  // namespace qparity::scenario
