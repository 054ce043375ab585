#include <algorithm>

#include "qparity/compare.h"

namespace qparity {

const char* OutcomeName(Outcome outcome) {
  if (outcome == Outcome::kAgree) return "agree";
  return outcome == Outcome::kDiverge ? "diverge" : "inconclusive";
}

int ExitCode(Outcome outcome) {
  if (outcome == Outcome::kAgree) return 0;
  return outcome == Outcome::kDiverge ? 1 : 3;
}

void Verdict::Note(const std::string& note) {
  if (std::find(notes.begin(), notes.end(), note) == notes.end()) notes.push_back(note);
}

RuleUse& Verdict::UseOf(const std::string& rule) {
  const auto found = std::find_if(rules.begin(), rules.end(),
                                  [&](const RuleUse& use) { return use.rule == rule; });
  return found != rules.end() ? *found : rules.emplace_back(RuleUse{rule});
}

void Verdict::AddRuleUses(const Verdict& part) {
  for (const RuleUse& theirs : part.rules) {
    RuleUse& use = UseOf(theirs.rule);
    use.matched |= theirs.matched;
    use.let_through.insert(theirs.let_through.begin(), theirs.let_through.end());
    use.narrower.insert(theirs.narrower.begin(), theirs.narrower.end());
  }
}

void Verdict::Count(const QuantizerUse& use) {
  const auto known = std::ranges::find(quantizers, use.layer, &QuantizerUse::layer);
  if (known == quantizers.end()) return quantizers.push_back(use);
  known->format = use.format;
  known->values += use.values;
  known->overflowed += use.overflowed;
  known->flushed += use.flushed;
}

void Verdict::Conclude() {
  if (first) {
    outcome = Outcome::kDiverge;
    if (!reason.empty()) Note(std::exchange(reason, ""));
    return;
  }
  if (compared == 0 && reason.empty()) reason = "nothing was compared; record at least one step";
  outcome = reason.empty() ? Outcome::kAgree : Outcome::kInconclusive;
}

}  // namespace qparity
