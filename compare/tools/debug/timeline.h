#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compare/judge/probe/prober.h"
#include "compare/tools/debug/frame.h"
#include "compare/tools/debug/recording.h"
#include "compare/tools/debug/rerun.h"

namespace qparity::debug {

// One thing that the user asked to be otherwise.
struct WhatIf {
  // As `info changes` shows it.
  std::string text;
  std::variant<ValueChange, AttributeChange> change;
};

// Every step of a run, recorded or live, with the user's changes laid over it.
class Timeline {
 public:
  struct LiveRun {
    int64_t steps = 0;
    uint64_t seed = 0;
    bool lockstep = true;
    Rules rules;
  };

  static absl::StatusOr<std::unique_ptr<Timeline>> Live(std::unique_ptr<Target> target,
                                                        const LiveRun& run);
  // `target` may be null if the dumps have no graph.
  Timeline(std::unique_ptr<Recording> recording, std::unique_ptr<Target> target);

  // Null for a live run.
  Recording* recording() { return recording_.get(); }
  bool lockstep() const { return run_.lockstep; }
  // Whether the step is computed now, rather than being the recorded run's.
  bool Computes(int64_t step) const { return BranchAt(step) != nullptr; }

  int64_t first_step() const;
  // A what-if runs on beyond the step at which the recorded run stopped.
  int64_t last_step() const;
  // The step after this one (+1) or before it (-1). Empty at the run's ends.
  std::optional<int64_t> Neighbour(int64_t step, int direction) const;

  absl::StatusOr<std::shared_ptr<Frame>> At(int64_t step);
  // The probe that a run makes after this step. Null if there is none: a recorded run keeps only
  // one that diverged, unless `anew` asks to build it.
  absl::StatusOr<std::shared_ptr<Frame>> ProbeAt(const StepContext& context, bool anew);

  absl::StatusOr<std::vector<Instruction>> OpList(const Frame& frame);

  // Runs `frame` again with the change. Later steps follow from it.
  absl::StatusOr<std::shared_ptr<Frame>> Change(const Frame& frame, WhatIf what_if);
  // Whether the engines here give the frame's own bits, so that a change alone explains a result.
  absl::StatusOr<bool> Reproducible(const Frame& frame);
  std::vector<std::string> Changes() const;
  // Takes back the last change.
  void Undo();

 private:
  // The run from one step on, with a change and all the changes before it.
  struct Branch {
    int64_t from = 0;
    std::optional<WhatIf> what_if;
    Graph graph;
    Both<Side> sides;
    GraphEdit leader_edit;
    std::vector<ValueChange> values;
    // Null if the change was to a probe's values, which leaves the run itself as it was.
    std::unique_ptr<Rerun> run;
    std::shared_ptr<const PairJudge> judge;
    // The probe that the change was made in.
    std::shared_ptr<Frame> probe;
    std::unique_ptr<Prober> prober;
  };

  Timeline(std::unique_ptr<Target> target, LiveRun run);

  Branch* BranchAt(int64_t step) const;
  absl::StatusOr<std::unique_ptr<Branch>> MakeBranch(int64_t from, std::optional<WhatIf> what_if);
  // `origin` gives the state to start from; null is the engines' own start.
  absl::StatusOr<std::unique_ptr<Rerun>> MakeRerun(const Branch& branch, const Frame* origin);
  std::shared_ptr<const PairJudge> JudgeFor(const Rerun& rerun) const;
  std::shared_ptr<Frame> MakeFrame(const Branch& branch, Both<StepRecord> records,
                                   std::shared_ptr<const PairJudge> judge, bool probe) const;

  std::unique_ptr<Recording> recording_;
  std::unique_ptr<Target> target_;
  LiveRun run_;
  // Oldest first. A live run starts with one that changes nothing.
  std::vector<std::unique_ptr<Branch>> branches_;
};

}  // namespace qparity::debug
