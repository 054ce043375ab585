#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "qparity/compare.h"

// A run ends its dumps with its verdict, since a comparison of the stored tensors cannot give all
// that it found: the referee's findings, those of a stage's other checks, a compiler pass.
namespace qparity {

inline constexpr char kVerdictProperty[] = "verdict";
// From Python: the verdict on this side's own calls, and what the check covered, as lines of a
// label, a tab and a text.
inline constexpr char kAuditProperty[] = "audit";
inline constexpr char kSummaryProperty[] = "summary";

// VerdictJson and what that leaves out, with no path of this machine.
std::string StoredVerdictText(const Verdict& verdict);

// `sides` stand in if the text names none, as VerdictJson does not.
absl::StatusOr<Verdict> ReadStoredVerdict(const std::string& text, const Both<std::string>& sides);

}  // namespace qparity
