#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "compare/storage/dump/dtype.h"
#include "qparity/compare.h"
#include "qparity/model.h"

namespace qparity {

// A finding, with the entry that it was made at.
struct Difference {
  Entry entry;
  Finding finding;
};

// Completes a finding with its side and cause.
using Diagnosis = std::function<Finding(Difference)>;

// The one comparison behind every verdict, live or from dumps. It reads tensors and nothing else:
// two tensors may differ by the `@bound` that either record holds, and else not at all.
// It stops at the first difference that no rule accepts, and adds its counts and notes to
// `verdict`. A tensor in `wide` stands in for its rounded copy in `records`.
std::optional<Difference> JudgeStep(const std::vector<Entry>& entries, const Elisions& elided,
                                    const Both<StepRecord>& records, const Rules& rules,
                                    Verdict& verdict, const Diagnosis& diagnose = nullptr,
                                    const Both<ExactTensors>& wide = {});

// A side's tensor with all its digits. Empty if the side lacks it.
std::optional<ExactTensor> FindExact(const StepRecord& record, const ExactTensors& wide,
                                     absl::string_view key);
// The same for the `@bound` of `key`, from either side.
std::optional<ExactTensor> FindExactBound(const Both<StepRecord>& records,
                                          const Both<ExactTensors>& wide, absl::string_view key);

// Has the verdict name each rule, as one that has matched nothing so far.
void ListRules(const Rules& rules, Verdict& verdict);
// As Rules::ToleranceFor, and the verdict names it as one that replaced a bound.
const ToleranceOverride* UseTolerance(const Entry& entry, const Rules& rules, Verdict& verdict);
// True if a rule accepts this difference at `entry`, which the verdict then lists.
bool Accept(const Entry& entry, const Finding& finding, const Rules& rules, Verdict& verdict);

}  // namespace qparity
