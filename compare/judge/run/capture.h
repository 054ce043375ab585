#pragma once

#include <vector>

#include "compare/judge/verdict/auditor.h"
#include "compare/storage/dump/dump.h"

// What a run of ours stores of each step.
namespace qparity {

// The state is stored at every step whose number is a multiple of this, for replays to start from.
inline constexpr int64_t kCheckpointEvery = 50;

// Marks the step at which a run stopped of its own accord, short of the steps it had planned.
inline constexpr char kStoppedKey[] = "run@stopped";

enum class Capture {
  kEssentials,  // buffers, parameter gradients, the loss, and each one's largest bound
  kAll,         // every tensor, and each one's largest bound
  kEvidence,    // every tensor, and every element's bound
};

// `probe` is the step's probe, if that is what diverged. `stops` adds kStoppedKey.
absl::Status WriteStep(DumpWriter& dump, const Auditor& auditor, const StepRecord& record,
                       Capture capture, const StepRecord* probe, bool stops);

// Whether a stored step holds every tensor, so that the referee can replay it.
bool IsCaptured(const StepRecord& stored, const Graph& graph);

// Takes the probe out of a stored step. It is empty if none was stored.
StepRecord ExtractProbe(StepRecord& stored);

// The state that a stored step started from. It is empty if none was stored.
TensorMap StateBefore(const StepRecord& stored);

}  // namespace qparity
