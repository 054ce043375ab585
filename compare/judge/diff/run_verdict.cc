#include "compare/judge/diff/run_verdict.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "compare/judge/diff/by_graph.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/judge/run/capture.h"
#include "compare/judge/run/stored_verdict.h"
#include "compare/judge/verdict/mismatch.h"
#include "qparity/core.h"

namespace qparity {
namespace {

// A run stores the step of its finding whole: the only such step, or else its last.
absl::StatusOr<std::vector<int64_t>> StepsWithEvidence(const OpenedDump& dump) {
  std::vector<int64_t> whole;
  for (const StepContext& context : dump.reader->steps()) {
    QP_ASSIGN_OR_RETURN(const auto stored, dump.reader->List(context.step));
    const auto is_batch = [](const auto& each) { return LayerOf(each.key) == kDataLayer; };
    if (std::any_of(stored.begin(), stored.end(), is_batch)) whole.push_back(context.step);
  }
  if (whole.size() > 2) whole.erase(whole.begin() + 1, whole.end() - 1);
  return whole;
}

absl::StatusOr<std::optional<Finding>> AuditStep(const Both<OpenedDump>& dumps, const Rules& rules,
                                                 int64_t step, Verdict& verdict) {
  Both<StepRecord> records;
  Both<StepRecord> probes;
  for (const int side : {kFollower, kLeader}) {
    QP_ASSIGN_OR_RETURN(records[side], dumps[side].reader->Read(step));
    probes[side] = ExtractProbe(records[side]);
  }
  const bool probed = !probes[kLeader].tensors.empty();
  Both<Graph> graphs = {*dumps[0].header.graph, *dumps[1].header.graph};
  Both<ElisionsByMode> elided = {dumps[0].header.elided, dumps[1].header.elided};
  if (probed) {
    graphs = {ProbeGraph(graphs[0]), ProbeGraph(graphs[1])};
    elided = {};
  }
  const PairJudge judge(graphs, elided, rules);
  const std::vector<Entry> entries =
      probed ? ProbeEntries(graphs[kLeader], probes[kLeader].context.mode)
             : judge.auditor(kLeader).Entries(records[kLeader].context);
  std::optional<Finding> finding =
      judge.Audit(kLeader, entries, probed ? probes : records, verdict);
  if (finding) finding->probe = probed;
  return finding;
}

absl::Status FindSharedFault(const Both<OpenedDump>& dumps, const Rules& rules, Verdict& verdict) {
  if (verdict.first || !ShareGraph(dumps)) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, StepsWithEvidence(dumps[kLeader]));
  for (const int64_t step : steps) {
    // A resumed run does not start with step 0.
    const int64_t earlier = step - dumps[kLeader].reader->steps().front().step;
    if (earlier >= verdict.steps) break;
    QP_ASSIGN_OR_RETURN(verdict.first, AuditStep(dumps, rules, step, verdict));
    if (!verdict.first) continue;
    verdict.steps = earlier + 1;
    break;
  }
  return absl::OkStatus();
}

// A check from Python whose dumps do not end with its verdict has left that beside them.
std::optional<Verdict> VerdictBeside(const Both<OpenedDump>& dumps, const Verdict& compared) {
  const std::filesystem::path path = dumps[0].path.parent_path() / "verdict.json";
  std::error_code ignored;
  if (ShareGraph(dumps) || !is_regular_file(path, ignored)) return std::nullopt;
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  absl::StatusOr<Verdict> verdict = ReadStoredVerdict(text.str(), compared.sides);
  // The file may be anybody's. A check stops at its finding, so any other step is another run's.
  if (!verdict.ok() || !verdict->first || verdict->first->step + 1 != compared.steps) return {};
  return *std::move(verdict);
}

// False for a run's verdict on a baseline, or on another check of a stage.
bool SameSides(const Verdict& a, const Verdict& b) {
  return std::is_permutation(a.sides.begin(), a.sides.end(), b.sides.begin());
}

void TakeFinding(const Verdict& run, Verdict& verdict) {
  const bool same_sides = SameSides(run, verdict);
  const bool seen = same_sides && verdict.first && verdict.first->step == run.first->step;
  if (!seen) {
    verdict.steps = run.steps - run.steps_after;
    verdict.compared = run.compared;
    verdict.elided = run.elided;
  }
  verdict.first = run.first;
  if (!same_sides) verdict.sides = run.sides;
  if (verdict.sides != run.sides) std::swap(verdict.first->values[0], verdict.first->values[1]);
}

}  // namespace

bool Excuses(const Rules& rules, const Finding& finding, Verdict& verdict) {
  const Entry entry{finding.tensor, finding.layer};
  if (Accept(entry, finding, rules, verdict)) return true;
  const ToleranceOverride* tolerance = UseTolerance(entry, rules, verdict);
  if (tolerance == nullptr || !finding.detail.empty()) return false;
  const bool audited = finding.kind == Finding::Kind::kAudit && finding.expected;
  const double value = finding.values[kLeader];
  const double other = audited ? *finding.expected : finding.values[kFollower];
  return Within(value, other, Allowance(*tolerance, value, other) + (audited ? finding.bound : 0));
}

absl::Status AddRunVerdict(const Both<OpenedDump>& dumps, const Rules& added, Verdict& verdict) {
  const Rules rules = MergedRules(dumps, added);
  std::optional<Verdict> run;
  for (const OpenedDump& dump : dumps) {
    if (!dump.HasVerdict()) continue;
    QP_ASSIGN_OR_RETURN(run, dump.StoredVerdict(verdict.sides));
  }
  if (!run) run = VerdictBeside(dumps, verdict);
  if (!run) return FindSharedFault(dumps, rules, verdict);

  // Another check counts only where the engines agree.
  if (verdict.first && !SameSides(*run, verdict)) return absl::OkStatus();

  verdict.layers = run->layers;
  verdict.outputs = run->outputs;
  for (const std::string& note : run->notes) verdict.Note(note);
  // The run saw every tensor and every cause, so it knows best what its own rules did.
  for (RuleUse& use : run->rules) verdict.UseOf(use.rule) = std::move(use);
  if (!run->reason.empty()) verdict.reason = run->reason;
  if (!run->first || (verdict.first && verdict.first->step < run->first->step)) {
    return absl::OkStatus();
  }
  if (!Excuses(added, *run->first, verdict)) {
    TakeFinding(*run, verdict);
    return absl::OkStatus();
  }
  // A check from Python does not say how many steps it had left, and judged nothing further.
  if (!SameSides(*run, verdict) || !ShareGraph(dumps)) {
    verdict.reason =
        absl::StrCat("the check of ", run->sides[0], " and ", run->sides[1],
                     " ended at the finding that is now excused; run it again with the same rules");
  }
  // The same step may hold a further fault.
  return FindSharedFault(dumps, rules, verdict);
}

}  // namespace qparity
