#pragma once

#include "absl/status/statusor.h"
#include "qparity/compare.h"
#include "qparity/onnx.h"

namespace qparity {

// Checks that an exported file, imported again, computes what the graph does from its start values.
// Each of the file's layers goes on from the model's values and is held to the model's layer, and
// so is each of its weights. Quantizers also meet values beyond both ends of their range. The
// sides, "model" and "file", may differ by rounding, and by one level at a near-tie.
//
// `steps` are eval steps with the number that the export was made for. `factory` must elide
// nothing. A file that cannot be imported or run makes the verdict inconclusive.
absl::StatusOr<Verdict> CheckExport(const Graph& graph, onnx::File file,
                                    const EngineFactory& factory, const Steps& steps);

}  // namespace qparity
