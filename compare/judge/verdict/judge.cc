#include "compare/judge/verdict/judge.h"

#include <algorithm>

#include "compare/judge/verdict/mismatch.h"

namespace qparity {
namespace {

std::optional<Mismatch> CompareValues(const Entry& entry, const Both<StepRecord>& records,
                                      const Tensor& a, const Tensor& b,
                                      const ToleranceOverride* tolerance) {
  if (Identical(a.view(), b.view())) return std::nullopt;
  if (tolerance != nullptr) {
    return FindMismatch(a, b, [&](int64_t i) { return Allowance(*tolerance, a[i], b[i]); });
  }
  const Tensor* bound = records[0].Find(BoundKey(entry.key));
  if (bound == nullptr) bound = records[1].Find(BoundKey(entry.key));
  if (bound != nullptr && bound->size() == a.size()) {
    return FindMismatch(a, b, [&](int64_t i) { return (*bound)[i]; });
  }
  const float largest = bound != nullptr && bound->size() == 1 ? (*bound)[0] : 0;
  return FindMismatch(a, b, [&](int64_t /*i*/) { return largest; });
}

bool AnyWide(const Both<ExactTensors>& wide, const std::string& key) {
  return std::any_of(wide.begin(), wide.end(), [&](const ExactTensors& own) {
    return !own.empty() && (own.contains(key) || own.contains(BoundKey(key)));
  });
}

// As CompareValues.
std::optional<Finding> CompareExactly(const Entry& entry, const Both<StepRecord>& records,
                                      const Both<ExactTensors>& wide,
                                      const Both<std::string>& sides,
                                      const ToleranceOverride* tolerance) {
  const ExactTensor a = FindExact(records[0], wide[0], entry.key).value_or(ExactTensor());
  const ExactTensor b = FindExact(records[1], wide[1], entry.key).value_or(ExactTensor());
  const std::vector<double> bounds =
      FindExactBound(records, wide, entry.key).value_or(ExactTensor()).values;
  return ExactFinding(records[0].context, entry, sides, a, b, [&](int64_t i) {
    if (tolerance != nullptr) return Allowance(*tolerance, a.values[i], b.values[i]);
    if (bounds.size() == a.values.size()) return bounds[i];
    return bounds.size() == 1 ? bounds[0] : 0;
  });
}

}  // namespace

std::optional<Difference> JudgeStep(const std::vector<Entry>& entries, const Elisions& elided,
                                    const Both<StepRecord>& records, const Rules& rules,
                                    Verdict& verdict, const Diagnosis& diagnose,
                                    const Both<ExactTensors>& wide) {
  ListRules(rules, verdict);
  const StepContext& context = records[0].context;
  for (const Entry& entry : entries) {
    if (elided.contains(entry.key)) {
      ++verdict.elided;
      continue;
    }
    const Tensor* a = records[0].Find(entry.key);
    const Tensor* b = records[1].Find(entry.key);
    std::optional<Finding> finding = LayoutFinding(
        context, entry, verdict.sides, {a ? &a->shape() : nullptr, b ? &b->shape() : nullptr});
    if (!finding) {
      const ToleranceOverride* tolerance = UseTolerance(entry, rules, verdict);
      if (AnyWide(wide, entry.key)) {
        finding = CompareExactly(entry, records, wide, verdict.sides, tolerance);
      } else if (const auto mismatch = CompareValues(entry, records, *a, *b, tolerance)) {
        finding = ValueFinding(context, entry, a->shape(), *mismatch);
      }
    }
    if (finding && diagnose) finding = diagnose({entry, *std::move(finding)});
    if (finding && Accept(entry, *finding, rules, verdict)) continue;
    ++verdict.compared;
    if (finding) return Difference{entry, *std::move(finding)};
  }
  return std::nullopt;
}

std::optional<ExactTensor> FindExact(const StepRecord& record, const ExactTensors& wide,
                                     absl::string_view key) {
  if (const auto found = wide.find(key); found != wide.end()) return found->second;
  const Tensor* tensor = record.Find(key);
  if (tensor == nullptr) return std::nullopt;
  return ToExact(tensor->view());
}

std::optional<ExactTensor> FindExactBound(const Both<StepRecord>& records,
                                          const Both<ExactTensors>& wide, absl::string_view key) {
  std::optional<ExactTensor> bound = FindExact(records[0], wide[0], BoundKey(key));
  if (!bound) bound = FindExact(records[1], wide[1], BoundKey(key));
  return bound;
}

void ListRules(const Rules& rules, Verdict& verdict) {
  for (const ToleranceOverride& rule : rules.tolerances) verdict.UseOf(RuleText(rule));
  for (const AcceptedDifference& rule : rules.accepted) verdict.UseOf(RuleText(rule));
}

const ToleranceOverride* UseTolerance(const Entry& entry, const Rules& rules, Verdict& verdict) {
  const ToleranceOverride* tolerance = rules.ToleranceFor(entry);
  if (tolerance != nullptr) verdict.UseOf(RuleText(*tolerance)).matched = true;
  return tolerance;
}

bool Accept(const Entry& entry, const Finding& finding, const Rules& rules, Verdict& verdict) {
  const AcceptedDifference* rule = rules.AcceptedFor(entry, finding);
  if (rule == nullptr) return false;
  RuleUse& use = verdict.UseOf(RuleText(*rule));
  if (!std::exchange(use.matched, true)) {
    verdict.Note(absl::StrCat("accepted a difference in ", rule->pattern, ": ", rule->reason));
  }
  const std::string& cause = rule->cause.empty() ? finding.cause : rule->cause;
  use.let_through.try_emplace({cause, finding.tensor}, finding.step);
  if (cause != rule->cause) use.narrower.insert(absl::StrCat(rule->pattern, "[", cause, "]"));
  return true;
}

}  // namespace qparity
