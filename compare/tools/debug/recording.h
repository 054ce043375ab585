#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "compare/judge/diff/opened_dump.h"
#include "compare/tools/debug/call_change.h"
#include "compare/tools/debug/frame.h"
#include "compare/tools/debug/target.h"

namespace qparity::debug {

// The two dumps in a run's folder, as frames.
class Recording {
 public:
  // `rules` win over those that the dumps carry.
  static absl::StatusOr<std::unique_ptr<Recording>> Open(const std::filesystem::path& folder,
                                                         const Rules& rules);

  const Both<OpenedDump>& dumps() const { return dumps_; }
  Both<std::string> sides() const;
  const Rules& rules() const { return rules_; }
  // The steps that both dumps hold, rising.
  const std::vector<int64_t>& steps() const { return steps_; }
  bool has_graph() const { return judge_ != nullptr; }

  // A step as it was stored, or as `target` replays it if it was stored only in part. Unavailable,
  // with what to record, if it can be had in neither way.
  absl::StatusOr<std::shared_ptr<Frame>> Read(int64_t step, Target* target);
  // Null if the step has no stored probe, which is kept only if it diverged.
  absl::StatusOr<std::shared_ptr<Frame>> ReadProbe(int64_t step);
  // Empty if the step was stored without its batch.
  std::optional<Step> StoredBatch(int64_t step);

  // What-ifs on a check's calls need one.
  void SetRunner(CallRunner runner) { runner_ = std::move(runner); }
  // From now on Read gives the step with this change too.
  absl::Status Change(int64_t step, CallChange change);
  const std::vector<CallChange>& changes() const { return changes_; }
  void Undo();

  // The step of the run's finding, if it made one.
  absl::StatusOr<std::optional<int64_t>> DivergingStep();
  // After DivergingStep has given none: what the verdict is instead, as a sentence.
  const std::string& verdict_text() const { return verdict_text_; }

 private:
  Recording() = default;

  absl::StatusOr<Both<StepRecord>> ReadBoth(int64_t step);
  absl::StatusOr<std::shared_ptr<Frame>> ReadWithoutGraph(int64_t step);
  std::vector<std::string> KeysAsWritten(const StoredStep& stored, int64_t step) const;
  bool AsChecked() const;
  absl::StatusOr<std::optional<int64_t>> FindDivergingStep();

  Both<OpenedDump> dumps_;
  Rules rules_;
  // Those of them that the dumps do not carry.
  Rules added_;
  std::vector<int64_t> steps_;
  std::shared_ptr<const PairJudge> judge_;
  std::optional<absl::StatusOr<std::optional<int64_t>>> diverging_step_;
  // Set by DivergingStep, if it had to compare the dumps.
  std::optional<Finding> finding_;
  std::string verdict_text_;
  CallRunner runner_;
  int64_t changed_step_ = 0;
  // For each change, what the step is with it and with those before it.
  std::vector<CallChange> changes_;
  std::vector<ChangedCalls> changed_;
};

}  // namespace qparity::debug
