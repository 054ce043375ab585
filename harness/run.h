#pragma once

#include <optional>

#include "harness/checkpoint.h"
#include "harness/experiment.h"
#include "qparity/compare.h"
#include "qparity/scenario.h"

namespace qparity {

// Trains a scenario on both engines and gives the verdict. As long as the steps agree, a checkpoint
// is saved every 500 steps, after the last step, and when `options.on_step` stops the run.
absl::StatusOr<RunResult> RunExperiment(const Experiment& experiment, CompareOptions options = {},
                                        const CheckpointFiles& files = {});

}  // namespace qparity
