#include "compare/judge/pair/pair_judge.h"

#include <algorithm>

#include "compare/judge/diagnosis/diagnosis.h"
#include "compare/judge/verdict/mismatch.h"
#include "engine/core/thread_pool.h"

namespace qparity {
namespace {

bool SameFormula(const Graph& a, const Graph& b, const Entry& entry) {
  if (entry.phase == Phase::kOptimizer) {
    return OptimizerSettings(a.optimizer) == OptimizerSettings(b.optimizer);
  }
  return entry.node < 0 || OpSettings(a.nodes[entry.node].op) == OpSettings(b.nodes[entry.node].op);
}

// Past this size an op's inner squares and cubes leave float32's range, and what comes out depends
// on the algorithm. A quantizer has one declared formula, so it is judged all the same.
bool BlownUp(const Auditor& auditor, const StepRecord& record, const Entry& entry,
             const Elisions& elided) {
  constexpr float kHuge = 1e12F;
  if (entry.phase == Phase::kStart || entry.phase == Phase::kEnd) return false;
  if (entry.node >= 0 &&
      std::holds_alternative<ops::Quantize>(auditor.graph().nodes[entry.node].op)) {
    return false;
  }
  const auto is_huge = [](float value) { return !(std::abs(value) < kHuge); };
  const std::vector<std::string> keys = auditor.referee().Inputs(entry, elided);
  return std::any_of(keys.begin(), keys.end(), [&](const std::string& key) {
    const Tensor* input = record.Used(key);
    return input != nullptr && std::any_of(input->begin(), input->end(), is_huge);
  });
}

void NoteBlownUp(const Finding& finding, Verdict& verdict) {
  if (!verdict.reason.empty()) return;
  verdict.reason =
      absl::StrCat("training has blown up: at step ", finding.step, ", layer ", finding.layer,
                   " is given values so large, or not finite, that two correct engines may "
                   "differ; lower the learning rate");
}

float RoundedUp(double bound) {
  const auto nearest = static_cast<float>(bound);
  return nearest >= bound ? nearest : std::nextafter(nearest, INFINITY);
}

}  // namespace

PairJudge::PairJudge(Both<Graph> graphs, const Both<ElisionsByMode>& elided, Rules rules,
                     ThreadPool* pool)
    : rules_(std::move(rules)), pool_(pool) {
  for (const int side : {kFollower, kLeader}) {
    auditors_[side] = std::make_unique<Auditor>(std::move(graphs[side]));
    own_[side] = {auditor(side).Permitted(Mode::kTrain, elided[side].train),
                  auditor(side).Permitted(Mode::kEval, elided[side].eval)};
    either_.train.insert(own_[side].train.begin(), own_[side].train.end());
    either_.eval.insert(own_[side].eval.begin(), own_[side].eval.end());
  }
}

// Where each side is right for its own inputs, they may be as far apart as that puts them. In
// lockstep the inputs are equal and this is twice the op's bound. Where a side is wrong, nothing
// but the op's bound excuses it.
std::optional<Tensor> PairJudge::BoundFor(const Entry& entry,
                                          const Both<StepRecord>& records) const {
  const Elisions& elided = Elided(records[0].context.mode);
  const Tensor& a = *records[0].Find(entry.key);
  const Tensor& b = *records[1].Find(entry.key);
  // A side that never made a hook's input ran the hook on another value, which nothing excuses.
  const Node* node = entry.node < 0 ? nullptr : &auditor(0).graph().nodes[entry.node];
  if (node != nullptr && std::holds_alternative<ops::Hook>(node->op) &&
      elided.contains(node->inputs[0])) {
    return Tensor::Scalar(0);
  }
  const bool twins = auditor(0).SameInputs(records, entry, elided) &&
                     SameFormula(auditor(0).graph(), auditor(1).graph(), entry);
  const absl::StatusOr<referee::Expected> first = auditor(0).Expect(records[0], entry, elided);
  // With no formula, equal inputs must give equal bits.
  if (!first.ok()) return twins ? std::optional(Tensor::Scalar(0)) : std::nullopt;
  absl::StatusOr<referee::Expected> other;
  if (!twins) other = auditor(1).Expect(records[1], entry, elided);
  const absl::StatusOr<referee::Expected>& second = twins ? first : other;
  if (!second.ok()) return std::nullopt;
  if (first->value.shape != a.shape() || second->value.shape != a.shape()) return Tensor::Scalar(0);

  Tensor bound = Tensor::Uninitialized(a.shape());
  for (int64_t i = 0; i < bound.size(); ++i) {
    const double own = std::max(first->bound[i], second->bound[i]);
    const double explained = std::abs(first->value[i] - second->value[i]) + 2 * own;
    const bool right = Meets(a[i], *first, i) && Meets(b[i], *second, i);
    const double apart = std::abs(static_cast<double>(a[i]) - b[i]);
    bound[i] = RoundedUp(right ? std::fmax(explained, apart) : own);
  }
  return bound;
}

std::optional<std::string> PairJudge::DeriveBounds(const std::vector<Entry>& entries,
                                                   Both<StepRecord>& records) const {
  std::vector<const Entry*> differing;
  for (const Entry& entry : entries) {
    const Tensor* a = records[0].Find(entry.key);
    const Tensor* b = records[1].Find(entry.key);
    if (a == nullptr || b == nullptr || a->shape() != b->shape()) continue;
    if (!Identical(a->view(), b->view())) differing.push_back(&entry);
  }
  std::vector<std::optional<Tensor>> bounds(differing.size());
  ThreadPool::ForEach(pool_, bounds.size(),
                      [&](size_t i) { bounds[i] = BoundFor(*differing[i], records); });

  std::optional<std::string> reason;
  for (size_t i = 0; i < bounds.size(); ++i) {
    const std::string& key = differing[i]->key;
    if (!bounds[i] && !reason) {
      reason = absl::StrCat("the referee has no formula for ", key,
                            ", so drift cannot be told from a fault; run in lockstep");
    }
    records[kFollower].tensors[BoundKey(key)] =
        std::move(bounds[i]).value_or(Tensor::Scalar(INFINITY));
  }
  return reason;
}

std::optional<Finding> PairJudge::Judge(const std::vector<Entry>& entries,
                                        const Both<StepRecord>& records, Verdict& verdict) const {
  const Elisions& elided = Elided(records[0].context.mode);
  bool blown_up = false;
  const auto diagnose = [&](Difference difference) {
    blown_up = difference.finding.kind == Finding::Kind::kValue &&
               BlownUp(auditor(kLeader), records[kLeader], difference.entry, elided);
    return blown_up ? difference.finding : Diagnosed(std::move(difference), records, verdict.sides);
  };
  std::optional<Difference> difference =
      JudgeStep(entries, elided, records, rules_, verdict, diagnose);
  if (!difference) return std::nullopt;
  if (!blown_up) return std::move(difference->finding);
  NoteBlownUp(difference->finding, verdict);
  return std::nullopt;
}

std::optional<Finding> PairJudge::Audit(int side, const std::vector<Entry>& entries,
                                        const Both<StepRecord>& records, Verdict& verdict,
                                        int64_t* checked) const {
  const StepRecord& record = records[side];
  const Elisions& elided = Elided(side, record.context.mode);
  std::vector<Auditor::Audited> results(entries.size());
  ThreadPool::ForEach(pool_, entries.size(), [&](size_t i) {
    results[i] = auditor(side).Audit(record, entries[i], elided, rules_);
  });
  ListRules(rules_, verdict);
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (!results[i].checked) continue;
    UseTolerance(entry, rules_, verdict);
    std::optional<Finding>& finding = results[i].finding;
    const bool blown_up = finding && BlownUp(auditor(side), record, entry, elided);
    if (finding && !blown_up) finding = Diagnosed({entry, *finding}, records, verdict.sides);
    if (finding && Accept(entry, *finding, rules_, verdict)) continue;
    if (checked != nullptr) ++*checked;
    if (blown_up) {
      NoteBlownUp(*finding, verdict);
    } else if (finding) {
      return std::move(finding);
    }
  }
  return std::nullopt;
}

void PairJudge::RequireNumbers(const StepRecord& record, Verdict& verdict) const {
  if (!verdict.reason.empty()) return;
  const auto is_nan = [](float value) { return std::isnan(value); };
  for (const Entry& entry : auditor(kLeader).Essentials(record.context.mode)) {
    const Tensor* tensor = record.Find(entry.key);
    if (entry.phase == Phase::kObserve || tensor == nullptr || tensor->size() == 0) continue;
    const bool is_loss = entry.key == auditor(kLeader).graph().loss;
    // A quantizer can turn NaN into a level, and so keep the loss finite.
    if (is_loss ? std::isfinite((*tensor)[0])
                : !std::all_of(tensor->begin(), tensor->end(), is_nan)) {
      continue;
    }
    verdict.reason = absl::StrCat(
        "training has blown up: at step ", record.context.step, ", ",
        is_loss ? "the loss is not finite" : entry.key + " is all NaN",
        ", and such a step tests nothing; ",
        record.context.step == 0 ? "fix the data or the weights" : "lower the learning rate");
    return;
  }
}

int64_t PairJudge::CountNearTies(const Both<StepRecord>& records) const {
  const Auditor& follower = auditor(kFollower);
  int64_t count = 0;
  for (int node = 0; node < std::ssize(follower.graph().nodes); ++node) {
    count += follower.referee().CountNearTies(records[kFollower], node);
  }
  return count;
}

Finding PairJudge::Diagnosed(Difference difference, const Both<StepRecord>& records,
                             const Both<std::string>& names) const {
  Both<SideRun> side_runs;
  for (const int side : {kFollower, kLeader}) {
    side_runs[side] = {names[side], auditors_[side].get(), &records[side],
                       &Elided(side, difference.finding.mode)};
  }
  CallSite call = auditor(kLeader).CallOf(difference.entry);
  Finding finding = Diagnose(std::move(difference), side_runs);
  finding.call = std::move(call);
  return finding;
}

}  // namespace qparity
