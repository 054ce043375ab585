#pragma once

#include <memory>

#include "compare/judge/diff/opened_dump.h"
#include "compare/judge/pair/engine_pair.h"
#include "harness/experiment.h"

namespace qparity {

// Runs any step of a recorded run again, in full, from the nearest state that its dumps hold.
class Replayer {
 public:
  // Takes one or both dumps of a run; they must outlive it. With one dump of a free run, only that
  // side's records are the run's.
  static absl::StatusOr<std::unique_ptr<Replayer>> Create(std::vector<const OpenedDump*> dumps);

  absl::StatusOr<Both<StepRecord>> At(int64_t step);

  const Experiment& experiment() const { return experiment_; }
  // kFollower or kLeader.
  static int SideOf(const OpenedDump& dump);

 private:
  Replayer(std::vector<const OpenedDump*> dumps, Experiment experiment, EnginePair engines)
      : dumps_(std::move(dumps)),
        experiment_(std::move(experiment)),
        engines_(std::move(engines)) {}

  absl::Status Restore(int64_t checkpoint);
  absl::Status Skip();

  std::vector<const OpenedDump*> dumps_;
  Experiment experiment_;
  EnginePair engines_;
  // The step that the engines are about to take.
  int64_t next_ = 0;
};

}  // namespace qparity
