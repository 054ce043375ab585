#pragma once

#include <map>
#include <memory>
#include <optional>

#include "compare/judge/pair/engine_pair.h"
#include "compare/judge/pair/pair_judge.h"
#include "compare/judge/probe/conventions.h"

namespace qparity {

// Feeds built inputs to both sides' quantizers, since real data seldom hits a tie or an infinity.
// It has engines of its own, made by the sides' factories, so the run itself is not touched.
class Prober {
 public:
  // Null if the model has no quantizer.
  static absl::StatusOr<std::unique_ptr<Prober>> Create(const Both<Side>& sides, const Graph& model,
                                                        const Rules& rules);

  // When a probe is held to the referee. Its inputs stay the same from step to step, so results
  // that the referee has seen need not be shown to it again.
  enum class Audit { kNever, kIfChanged, kOnNewInputs };

  // Runs the probe as the step `context`.
  absl::StatusOr<std::optional<Finding>> Run(const StepContext& context, Audit audit,
                                             Verdict& verdict);

  // Of the last Run.
  const Both<StepRecord>& records() const { return records_; }
  const PairJudge& judge() const { return judge_; }
  int64_t quantizers() const;
  // The leader's, from the last Run of each mode. Empty unless both have run.
  std::vector<Convention> Conventions() const;

 private:
  Prober(EnginePair engines, const Rules& rules);

  // Whether the leader's results differ from those that the referee saw last, which they replace.
  bool TakeIfChanged();

  EnginePair engines_;
  PairJudge judge_;
  std::map<Mode, std::vector<Entry>> entries_;
  std::map<Mode, TensorMap> built_;
  std::map<Mode, TensorMap> audited_;
  TensorMap start_;
  Both<StepRecord> records_;
  // The leader's last record in the other mode.
  std::optional<StepRecord> other_mode_;
};

// The verdict on a probe, live or stored. It adds notes to `verdict`, and no counts.
std::optional<Finding> JudgeProbe(const PairJudge& judge, const std::vector<Entry>& entries,
                                  Both<StepRecord>& records, Verdict& verdict);

}  // namespace qparity
