#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/verdict/verdict.h"
#include "engine/model/outline.h"

namespace qparity {

// In both kinds of rule, `pattern` is matched against a tensor's key and against its layer.

// Replaces the derived bound by atol + rtol * |value|, with the larger of the two values.
struct ToleranceOverride {
  std::string pattern = "*";
  double rtol = 0;
  double atol = 0;

  bool operator==(const ToleranceOverride&) const = default;
};

// A known difference: it is noted, and is no finding.
struct AcceptedDifference {
  std::string pattern;
  std::string reason;
  // If given, any difference with another cause stays a finding.
  std::string cause;
  // For a run's own dumps, which seldom show a cause: the run has checked it.
  bool cause_checked = false;

  bool operator==(const AcceptedDifference&) const = default;
};

// From "PATTERN" or "PATTERN[CAUSE]".
absl::StatusOr<AcceptedDifference> ParseAccepted(const std::string& match, std::string reason);
// Fails unless a finding can have this cause.
absl::Status CheckCause(const std::string& cause);

// How a verdict names a rule.
std::string RuleText(const ToleranceOverride& rule);
std::string RuleText(const AcceptedDifference& rule);

// What a user may change about a verdict. The last rule that matches counts.
struct Rules {
  std::vector<ToleranceOverride> tolerances;
  std::vector<AcceptedDifference> accepted;

  // Null if no rule matches.
  const ToleranceOverride* ToleranceFor(const Entry& entry) const;
  // Of the rules that name no cause.
  const AcceptedDifference* AcceptedFor(const Entry& entry) const;
  // For a difference at `entry`, as far as it has been diagnosed.
  const AcceptedDifference* AcceptedFor(const Entry& entry, const Finding& finding) const;
  // Whatever cause the rule names.
  const AcceptedDifference* MayAccept(const Entry& entry) const;

  // Adds rules that win over these.
  void Append(const Rules& more);
};

}  // namespace qparity
