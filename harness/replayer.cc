#include "harness/replayer.h"

#include "compare/judge/run/capture.h"
#include "harness/portable_paths.h"
#include "qparity/core.h"

namespace qparity {

absl::StatusOr<std::unique_ptr<Replayer>> Replayer::Create(std::vector<const OpenedDump*> dumps) {
  const OpenedDump& dump = *dumps.at(0);
  const std::vector<StepContext>& steps = dump.reader->steps();
  const bool staged = dump.reader->properties().contains("stage");
  StepRecord first;
  if (staged && !steps.empty()) {
    QP_ASSIGN_OR_RETURN(first, dump.reader->Read(steps.front().step));
  }
  QP_ASSIGN_OR_RETURN(const DumpProperties properties, LocalProperties(dump));
  QP_ASSIGN_OR_RETURN(Experiment experiment,
                      Experiment::FromProperties(properties, StateBefore(first)));
  QP_ASSIGN_OR_RETURN(EnginePair engines,
                      EnginePair::Create(MakeSides(experiment.recipes), experiment.graph,
                                         experiment.scenario.seed, dump.header.lockstep));
  return std::unique_ptr<Replayer>(
      new Replayer(std::move(dumps), std::move(experiment), std::move(engines)));
}

int Replayer::SideOf(const OpenedDump& dump) {
  return dump.header.side == kEagerSide ? kFollower : kLeader;
}

absl::StatusOr<Both<StepRecord>> Replayer::At(int64_t step) {
  // A resumed run does not start with step 0.
  const std::vector<StepContext>& steps = dumps_[0]->reader->steps();
  if (steps.empty() || step < steps.front().step || step > steps.back().step ||
      step >= experiment_.steps().count) {
    return BadInput("the run has no step ", step);
  }
  const int64_t checkpoint = std::max(steps.front().step, step - step % kCheckpointEvery);
  if (next_ > step || next_ < checkpoint) QP_RETURN_IF_ERROR(Restore(checkpoint));
  if (next_ < step) {
    while (next_ < step) QP_RETURN_IF_ERROR(Skip());
    if (dumps_[0]->header.lockstep) {
      QP_RETURN_IF_ERROR(
          engines_.engine(kFollower).ImportState(engines_.engine(kLeader).ExportState()));
    }
  }
  return engines_.Run(experiment_.scenario.schedule->At(next_++));
}

absl::Status Replayer::Restore(int64_t checkpoint) {
  for (const int side : {kFollower, kLeader}) {
    const OpenedDump* source = SideOf(*dumps_.back()) == side ? dumps_.back() : dumps_.front();
    QP_ASSIGN_OR_RETURN(const StepRecord stored, source->reader->Read(checkpoint));
    const TensorMap state = StateBefore(stored);
    if (state.empty()) return BadInput("the dump lacks the state of step ", checkpoint);
    QP_RETURN_IF_ERROR(engines_.engine(side).ImportState(state));
  }
  next_ = checkpoint;
  return absl::OkStatus();
}

// In lockstep the follower only ever has the leader's state, so it need not run.
absl::Status Replayer::Skip() {
  const Step step = experiment_.scenario.schedule->At(next_++);
  if (!dumps_[0]->header.lockstep) {
    QP_RETURN_IF_ERROR(engines_.engine(kFollower).RunStep(step, nullptr));
  }
  return engines_.engine(kLeader).RunStep(step, nullptr);
}

}  // namespace qparity
