#pragma once

#include "harness/run.h"

namespace qparity {

// Runs the stages in turn until one does not agree. Each has its dumps in a folder of its name
// under `options.out`, and those of the last that ran are copied up. RunExperiment calls it.
absl::StatusOr<RunResult> RunStages(const Experiment& experiment, const CompareOptions& options,
                                    const CheckpointFiles& files);

}  // namespace qparity
