#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "compare/judge/verdict/cause_ids.h"
#include "engine/core/text.h"
#include "qparity/compare.h"
#include "qparity/core.h"
#include "qparity/model.h"

namespace qparity {
namespace {

bool Covers(const std::string& pattern, const Entry& entry) {
  return MatchesPattern(pattern, BaseKey(entry.key)) || MatchesPattern(pattern, entry.layer);
}

template <typename Rule, typename Applies>
const Rule* Last(const std::vector<Rule>& rules, const Applies& applies) {
  const auto found = std::find_if(rules.rbegin(), rules.rend(), applies);
  return found == rules.rend() ? nullptr : &*found;
}

// Unlike the index in "layers[0]".
bool LooksLikeCause(absl::string_view text) {
  const auto fits = [](char each) { return each == '-' || absl::ascii_islower(each); };
  return absl::StrContains(text, '-') && std::all_of(text.begin(), text.end(), fits);
}

}  // namespace

absl::Status CheckCause(const std::string& cause) {
  const std::vector<std::string> known(cause::kAll.begin(), cause::kAll.end());
  if (std::find(known.begin(), known.end(), cause) != known.end()) return absl::OkStatus();
  return BadInput("there is no cause \"", cause, "\"; ", Suggestion(cause, known));
}

absl::StatusOr<AcceptedDifference> ParseAccepted(const std::string& match, std::string reason) {
  const size_t open = match.rfind('[');
  if (open != std::string::npos && open > 0 && match.ends_with(']')) {
    const std::string cause = match.substr(open + 1, match.size() - open - 2);
    if (LooksLikeCause(cause)) {
      QP_RETURN_IF_ERROR(CheckCause(cause));
      return AcceptedDifference{match.substr(0, open), std::move(reason), cause};
    }
  }
  return AcceptedDifference{match, std::move(reason)};
}

std::string RuleText(const ToleranceOverride& rule) {
  return absl::StrCat("tolerance ", rule.pattern, " (rtol ", rule.rtol, ", atol ", rule.atol, ")");
}

std::string RuleText(const AcceptedDifference& rule) {
  const std::string cause = rule.cause.empty() ? "" : absl::StrCat("[", rule.cause, "]");
  return absl::StrCat("accept ", rule.pattern, cause, " (", rule.reason, ")");
}

const ToleranceOverride* Rules::ToleranceFor(const Entry& entry) const {
  return Last(tolerances, [&](const auto& rule) { return Covers(rule.pattern, entry); });
}

const AcceptedDifference* Rules::AcceptedFor(const Entry& entry) const {
  return AcceptedFor(entry, {});
}

const AcceptedDifference* Rules::AcceptedFor(const Entry& entry, const Finding& finding) const {
  return Last(accepted, [&](const AcceptedDifference& rule) {
    if (rule.cause.empty()) return Covers(rule.pattern, entry);
    const std::vector<std::string>& fitting = finding.fitting_causes;
    const bool fits = rule.cause_checked || rule.cause == finding.cause ||
                      std::find(fitting.begin(), fitting.end(), rule.cause) != fitting.end();
    // A diagnosis may lay the difference to another layer, and that is the one that users see.
    return fits && (Covers(rule.pattern, entry) || MatchesPattern(rule.pattern, finding.layer));
  });
}

const AcceptedDifference* Rules::MayAccept(const Entry& entry) const {
  return Last(accepted, [&](const auto& rule) { return Covers(rule.pattern, entry); });
}

void Rules::Append(const Rules& more) {
  tolerances.insert(tolerances.end(), more.tolerances.begin(), more.tolerances.end());
  accepted.insert(accepted.end(), more.accepted.begin(), more.accepted.end());
}

}  // namespace qparity
