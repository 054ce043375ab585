#pragma once

#include "compare/judge/verdict/auditor.h"
#include "qparity/compare.h"

namespace qparity {

// How far apart two sides are after a training step.
Drift MeasureDrift(const Auditor& auditor, const Both<StepRecord>& records);

}  // namespace qparity
