#pragma once

#include <optional>
#include <set>
#include <string>

#include "compare/judge/diff/opened_dump.h"
#include "compare/judge/pair/pair_judge.h"

namespace qparity {

// The first attribute in which two graphs of one structure differ, in words; empty if none does.
std::string SettingsThatDiffer(const Graph& a, const Graph& b);

// Judges steps of two runs that did not follow each other, so that one rounding flip sends them
// apart for good. A difference is a finding only where the records show that drift cannot be why.
class SeparateRuns {
 public:
  // `settings` is SettingsThatDiffer of the runs' graphs.
  SeparateRuns(const PairJudge& judge, std::string settings, StartState start);

  // Sets the verdict's `reason` at the first difference that it can neither excuse nor blame.
  std::optional<Finding> Judge(std::vector<Entry> entries, Both<StepRecord>& records,
                               Verdict& verdict);

 private:
  void DropDriftedStart(std::vector<Entry>& entries, const Both<StepRecord>& records,
                        Verdict& verdict) const;
  std::optional<Finding> JudgePartlyStored(const std::vector<Entry>& entries,
                                           const Both<StepRecord>& records, Verdict& verdict);

  const PairJudge& judge_;
  std::string settings_;
  StartState start_;
  // Found on first need: the tensors that count steps, which no drift reaches.
  std::optional<std::set<std::string>> counters_;
};

}  // namespace qparity
