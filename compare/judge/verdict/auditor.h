#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compare/judge/verdict/judge.h"
#include "compare/oracles/referee/replay.h"
#include "qparity/model.h"

namespace qparity {

class ThreadPool;

// Knows what one side should do: its declared graph, the order of its tensors, and the referee.
class Auditor {
 public:
  explicit Auditor(Graph graph);
  Auditor(const Auditor&) = delete;
  Auditor& operator=(const Auditor&) = delete;

  const Graph& graph() const { return graph_; }
  const referee::Referee& referee() const { return referee_; }

  // A step's tensors, causes before effects: the batch, in step 0 the state it starts from, the
  // graph's outline, and the state it ends with.
  const std::vector<Entry>& Entries(const StepContext& context) const;
  // Those of them that a dump keeps at every step: buffers, parameter gradients and the loss.
  const std::vector<Entry>& Essentials(Mode mode) const { return ByMode(mode).essentials; }
  // Of the node that makes the tensor. Empty for the batch, a sum of gradients, an update and
  // state.
  CallSite CallOf(const Entry& entry) const;
  // Drops the elisions that no engine may claim, so that those tensors count as missing.
  Elisions Permitted(Mode mode, Elisions elided) const;

  // As Referee::Expect, for every one of Entries but the batch.
  absl::StatusOr<referee::Expected> Expect(const StepRecord& record, const Entry& entry,
                                           const Elisions& elided) const;
  // Whether Expect would give the same on both records, the graphs being equal.
  bool SameInputs(const Both<StepRecord>& records, const Entry& entry,
                  const Elisions& elided) const;

  // The scales and states that Audit might object to. This is cheap enough for every step, as it
  // replays each op's observer once for all its buffers.
  std::vector<Entry> StateInDoubt(const StepRecord& record, ThreadPool* pool) const;

  struct Audited {
    // False for an entry that the referee cannot replay.
    bool checked = false;
    // If it is not what the referee expects.
    std::optional<Finding> finding;
  };
  Audited Audit(const StepRecord& record, const Entry& entry, const Elisions& elided,
                const Rules& rules) const;

 private:
  struct Lists {
    std::vector<Entry> first_step;
    std::vector<Entry> later_steps;
    std::vector<Entry> essentials;
    // By a variable's `@after` key: the key that last reported it in the step.
    std::map<std::string, std::string> last_report;
  };

  Lists MakeLists(Mode mode) const;
  const Lists& ByMode(Mode mode) const { return mode == Mode::kTrain ? train_ : eval_; }
  absl::StatusOr<referee::Expected> ExpectStart(const StepRecord& record, const Entry& entry) const;

  Graph graph_;
  referee::Referee referee_;
  Lists train_;
  Lists eval_;
};

}  // namespace qparity
