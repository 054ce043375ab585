#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "compare/judge/verdict/auditor.h"
#include "compare/judge/verdict/judge.h"

namespace qparity {

class ThreadPool;

// What an engine does away with, in each mode.
struct ElisionsByMode {
  Elisions train;
  Elisions eval;

  const Elisions& In(Mode mode) const { return mode == Mode::kTrain ? train : eval; }
};

// Judges steps of two sides whose graphs are known, so that bounds can be derived and a side and
// a cause named. The graphs differ only where a side declares another formula.
class PairJudge {
 public:
  // The referee's work is spread over `pool`, if there is one. That changes no result.
  PairJudge(Both<Graph> graphs, const Both<ElisionsByMode>& elided, Rules rules,
            ThreadPool* pool = nullptr);

  const Auditor& auditor(int side) const { return *auditors_[side]; }
  const Elisions& Elided(int side, Mode mode) const { return own_[side].In(mode); }
  // By either side.
  const Elisions& Elided(Mode mode) const { return either_.In(mode); }
  const Rules& rules() const { return rules_; }

  // Gives the follower's record an `@bound` for each of `entries` in which the sides differ.
  // If the referee cannot replay one, it excuses anything there, and this says why that allows
  // no verdict.
  std::optional<std::string> DeriveBounds(const std::vector<Entry>& entries,
                                          Both<StepRecord>& records) const;

  // JudgeStep, and a diagnosis of what it finds.
  std::optional<Finding> Judge(const std::vector<Entry>& entries, const Both<StepRecord>& records,
                               Verdict& verdict) const;

  // One side against the referee, and a diagnosis of what that finds. `checked` counts the entries.
  std::optional<Finding> Audit(int side, const std::vector<Entry>& entries,
                               const Both<StepRecord>& records, Verdict& verdict,
                               int64_t* checked = nullptr) const;

  // NaN equals NaN whatever the fault, so a step that has come to that allows no verdict.
  void RequireNumbers(const StepRecord& record, Verdict& verdict) const;

  int64_t CountNearTies(const Both<StepRecord>& records) const;

 private:
  std::optional<Tensor> BoundFor(const Entry& entry, const Both<StepRecord>& records) const;
  Finding Diagnosed(Difference difference, const Both<StepRecord>& records,
                    const Both<std::string>& names) const;

  Both<std::unique_ptr<Auditor>> auditors_;
  Both<ElisionsByMode> own_;
  ElisionsByMode either_;
  Rules rules_;
  ThreadPool* pool_;
};

}  // namespace qparity
