#pragma once

#include "qparity/model.h"

namespace qparity {

// The state to import before a step of the probe graph. Each quantizer gets buffers that have seen
// a narrower input, and an input with exact ties, zeros, values beyond that range and, where the
// step leaves its buffers alone, infinities.
TensorMap BuildProbeState(const Graph& probe, const StepContext& context);

// A step of the probe graph. Its target gives every quantizer's output a gradient other than 0.
Step ProbeStep(const Graph& probe, const StepContext& context);

}  // namespace qparity
