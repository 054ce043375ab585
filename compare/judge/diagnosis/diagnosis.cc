#include "compare/judge/diagnosis/diagnosis.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "compare/judge/diagnosis/causes.h"
#include "compare/judge/verdict/mismatch.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

enum class Standing { kUnknown, kRight, kWrong };

struct RefereeCheck {
  Standing standing = Standing::kUnknown;
  // Empty if the side lacks the tensor or the referee cannot replay it.
  std::optional<referee::Expected> expected;
};

RefereeCheck CheckWithReferee(const SideRun& side_run, const Entry& entry) {
  if (side_run.name.empty() || side_run.elided->contains(entry.key)) return {};
  const Tensor* actual = side_run.record->Find(entry.key);
  if (actual == nullptr) {
    const bool captured = side_run.record->Find(side_run.auditor->graph().output) != nullptr;
    return {captured ? Standing::kWrong : Standing::kUnknown};
  }
  absl::StatusOr<referee::Expected> expected =
      side_run.auditor->Expect(*side_run.record, entry, *side_run.elided);
  if (!expected.ok()) return {};
  if (actual->shape() != expected->value.shape) return {Standing::kWrong};
  return {FindMismatch(*actual, *expected) ? Standing::kWrong : Standing::kRight,
          *std::move(expected)};
}

// The op that a side fused into the one that made `entry`, if any.
const Entry* FusedInto(const Entry& entry, const Both<SideRun>& side_runs, const Finding& finding) {
  if (entry.phase != Phase::kForward) return nullptr;
  const Auditor& auditor = *side_runs[0].auditor;
  const std::vector<std::string>& inputs = auditor.graph().nodes[entry.node].inputs;
  if (inputs.empty()) return nullptr;
  if (!side_runs[0].elided->contains(inputs[0]) && !side_runs[1].elided->contains(inputs[0])) {
    return nullptr;
  }
  const std::vector<Entry>& entries = auditor.Entries({finding.step, finding.mode});
  const auto head = std::find_if(entries.begin(), entries.end(),
                                 [&](const Entry& each) { return each.key == inputs[0]; });
  return head == entries.end() ? nullptr : &*head;
}

void NameSide(const Both<SideRun>& side_runs, const Both<RefereeCheck>& checks, Finding& finding) {
  const auto is = [&](int side, Standing standing) { return checks[side].standing == standing; };
  if (is(0, Standing::kWrong) && is(1, Standing::kWrong)) {
    finding.side = "both";
    finding.side_reason = "neither side agrees with the float64 referee";
    return;
  }
  for (const int side : {0, 1}) {
    if (!is(side, Standing::kWrong)) continue;
    finding.side = side_runs[side].name;
    if (finding.kind == Finding::Kind::kMissing) {
      finding.side_reason = "it does not report this tensor, and no pass of its accounts for that";
    } else if (is(1 - side, Standing::kRight)) {
      finding.side_reason = "the float64 referee agrees with " + side_runs[1 - side].name;
    } else {
      finding.side_reason = "the float64 referee gets another value from the same inputs";
    }
    return;
  }
  finding.side_reason = is(0, Standing::kRight) && is(1, Standing::kRight)
                            ? "each side follows its own declared formula"
                            : "the referee has no formula for this tensor, or lacks its inputs";
}

// What there is to say of numbers that nothing explains.
std::string EvidenceText(const SideRun& side_run, const Entry& entry, const RefereeCheck& check) {
  std::string text = "no hypothesis explains the numbers";
  if (!check.expected) return text;
  const Tensor& actual = *side_run.record->Find(entry.key);
  const Mismatch mismatch = FindMismatch(actual, *check.expected).value_or(Mismatch{});
  return absl::StrFormat("%s: %s is off in %d of %s; the worst is %.9g where the referee has %.9g",
                         text, side_run.name, mismatch.count, Counted(actual.size(), "element"),
                         mismatch.values[0], mismatch.values[1]);
}

// A cause must be the only one that fits, and fit each side that is wrong.
void NameCause(const Both<SideRun>& side_runs, const Both<RefereeCheck>& checks,
               const Both<const Entry*>& wrong_at, Finding& finding) {
  std::vector<Fit> fits;
  std::vector<std::string> common;
  for (const int side : {0, 1}) {
    if (checks[side].standing != Standing::kWrong) continue;
    const std::vector<Fit> own =
        FittingCauses(side_runs[side], *wrong_at[side], side_runs[side].name);
    if (own.empty()) {
      finding.explanation = EvidenceText(side_runs[side], *wrong_at[side], checks[side]);
      return;
    }
    if (fits.empty()) {
      for (const Fit& fit : own) common.emplace_back(fit.cause);
    }
    std::erase_if(common, [&](const std::string& cause) {
      return std::none_of(own.begin(), own.end(),
                          [&](const Fit& fit) { return fit.cause == cause; });
    });
    fits.insert(fits.end(), own.begin(), own.end());
  }
  if (fits.empty()) return;
  finding.fitting_causes = std::move(common);
  std::vector<std::string> texts;
  for (const Fit& fit : fits) {
    // Two sides that do the same are named together.
    const std::string other = side_runs[1].name + " ";
    const std::string twin =
        absl::StrCat(side_runs[0].name, " ", absl::StripPrefix(fit.explanation, other));
    if (const auto same = std::find(texts.begin(), texts.end(), twin); same != texts.end()) {
      *same = absl::StrCat("each side ", absl::StripPrefix(fit.explanation, other));
    } else if (std::find(texts.begin(), texts.end(), fit.explanation) == texts.end()) {
      texts.push_back(fit.explanation);
    }
  }
  finding.explanation = absl::StrJoin(texts, "; ");
  const auto is_rival = [&](const Fit& fit) { return fit.cause != fits[0].cause; };
  if (std::any_of(fits.begin(), fits.end(), is_rival)) {
    finding.explanation = "several hypotheses fit: " + finding.explanation;
    return;
  }
  finding.cause = fits[0].cause;
  if (!fits[0].layer.empty()) finding.layer = fits[0].layer;
}

}  // namespace

Finding Diagnose(Difference difference, const Both<SideRun>& side_runs) {
  Finding& finding = difference.finding;
  const Entry& entry = difference.entry;
  Both<RefereeCheck> checks = {CheckWithReferee(side_runs[0], entry),
                               CheckWithReferee(side_runs[1], entry)};
  for (const int side : {0, 1}) {
    const Tensor* actual = side_runs[side].record->Find(entry.key);
    if (finding.index >= finding.size || actual == nullptr || actual->size() != finding.size)
      continue;
    finding.values[side] = (*actual)[finding.index];
    if (checks[side].expected && !finding.expected) {
      finding.expected = checks[side].expected->value[finding.index];
    }
  }

  // A difference in a fused pair first shows after its activation, but is the first op's unless a
  // side that kept both shows otherwise.
  Both<const Entry*> wrong_at = {&entry, &entry};
  if (const Entry* head = FusedInto(entry, side_runs, finding)) {
    for (const int side : {0, 1}) {
      if (RefereeCheck inner = CheckWithReferee(side_runs[side], *head);
          inner.standing == Standing::kWrong) {
        checks[side] = std::move(inner);
        wrong_at[side] = head;
      }
      const bool hidden = side_runs[side].elided->contains(head->key);
      if (checks[side].standing == Standing::kWrong && (hidden || wrong_at[side] == head)) {
        finding.layer = head->layer;
      }
    }
  }
  NameSide(side_runs, checks, finding);

  NameCause(side_runs, checks, wrong_at, finding);
  return std::move(finding);
}

void SettleCause(const Finding& other, Finding& open) {
  const bool one_place =
      other.step == open.step && other.layer == open.layer && other.side == open.side;
  if (!one_place || !open.cause.empty()) return;
  if (std::ranges::count(open.fitting_causes, other.cause) == 0) return;
  open.cause = other.cause;
  open.explanation = other.explanation;
  open.fitting_causes = {other.cause};
}

}  // namespace qparity
