#include "compare/judge/diff/audit.h"

#include <algorithm>

#include "compare/judge/diff/run_verdict.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/judge/run/capture.h"
#include "compare/judge/run/stored_verdict.h"
#include "compare/judge/verdict/mismatch.h"
#include "qparity/core.h"

namespace qparity {
namespace {

absl::StatusOr<StepRecord> WholeStep(StepRecord stored, const Graph& graph,
                                     const AuditOptions& options) {
  if (IsCaptured(stored, graph)) return stored;
  if (!options.replay) return BadInput("it names no scenario to replay");
  QP_ASSIGN_OR_RETURN(StepRecord replayed, options.replay(stored.context.step));
  if (!Reproduces(replayed, stored)) return BadInput("a replay here gives other bits");
  return replayed;
}

std::optional<Finding> AuditProbe(const RunHeader& header, StepRecord probe, Verdict& verdict) {
  if (probe.tensors.empty()) return std::nullopt;
  const Graph graph = ProbeGraph(*header.graph);
  const std::vector<Entry> entries = ProbeEntries(graph, probe.context.mode);
  std::optional<Finding> finding =
      PairJudge({graph, graph}, {}, header.rules)
          .Audit(0, entries, {std::move(probe), {}}, verdict, &verdict.compared);
  if (finding) finding->probe = true;
  return finding;
}

// The referee passes over what is not there, as it does in a step that is stored in part.
std::optional<Finding> FirstMissing(const PairJudge& judge, const StepRecord& whole,
                                    Verdict& verdict) {
  for (const Entry& entry : judge.auditor(0).Entries(whole.context)) {
    if (whole.Find(entry.key) != nullptr || judge.Elided(0, whole.context.mode).contains(entry.key))
      continue;
    Finding finding = FindingAt(whole.context, entry);
    finding.kind = Finding::Kind::kMissing;
    finding.detail = absl::StrCat(verdict.sides[0], " did not compute it");
    finding.call = judge.auditor(0).CallOf(entry);
    finding.side = verdict.sides[0];
    finding.side_reason = "its graph has this tensor";
    if (!Accept(entry, finding, judge.rules(), verdict)) return finding;
  }
  return std::nullopt;
}

// The oracles of a framework's ops need that framework, so the check has asked them.
absl::StatusOr<Verdict> StoredAudit(const OpenedDump& dump) {
  const std::string& side = dump.header.side;
  Verdict verdict{.sides = {side, ""}};
  QP_ASSIGN_OR_RETURN(const std::string incomplete, dump.WhyIncomplete());
  const std::string text = TextOf(dump.reader->properties(), kAuditProperty);
  if (text.empty()) {
    verdict.reason = absl::StrCat(dump.path.string(),
                                  " carries no graph and no calls; audit a dump that `qparity run` "
                                  "or qparity.check wrote");
    if (!incomplete.empty()) verdict.reason = incomplete;
    return verdict;
  }
  QP_ASSIGN_OR_RETURN(verdict, At(dump.path.string(), ReadStoredVerdict(text, verdict.sides)));
  if (verdict.first && Excuses(dump.header.rules, *verdict.first, verdict)) {
    verdict.first.reset();
    verdict.reason =
        "the check ended at the finding that is now excused; run it again with the same rules";
  }
  if (!verdict.first && !dump.header.rules.tolerances.empty()) {
    verdict.Note("the calls were judged during the check, so a tolerance cannot tighten that now");
  }
  if (!verdict.first) verdict.sides = {side, "float64"};
  verdict.Conclude();
  return verdict;
}

}  // namespace

bool Reproduces(const StepRecord& replayed, const StepRecord& stored) {
  return std::all_of(stored.tensors.begin(), stored.tensors.end(), [&](const auto& each) {
    if (BaseKey(each.first) != each.first) return true;
    const Tensor* again = replayed.Find(each.first);
    return again != nullptr && Identical(again->view(), each.second.view());
  });
}

absl::StatusOr<Verdict> Audit(const OpenedDump& dump, const AuditOptions& options) {
  const RunHeader& header = dump.header;
  if (!header.graph) return StoredAudit(dump);
  Verdict verdict{.sides = {header.side, ""}};
  const PairJudge judge({*header.graph, *header.graph}, {header.elided, {}}, header.rules);
  AuditOptions available = options;
  for (const StepContext& context : dump.reader->steps()) {
    QP_ASSIGN_OR_RETURN(StepRecord stored, dump.reader->Read(context.step));
    StepRecord probe = ExtractProbe(stored);
    absl::StatusOr<StepRecord> whole = WholeStep(std::move(stored), *header.graph, available);
    if (whole.ok()) {
      ++verdict.steps;
      judge.RequireNumbers(*whole, verdict);
      verdict.first = FirstMissing(judge, *whole, verdict);
      if (!verdict.first) {
        verdict.first = judge.Audit(0, judge.auditor(0).Entries(context), {*std::move(whole), {}},
                                    verdict, &verdict.compared);
      }
    } else if (verdict.reason.empty()) {
      verdict.reason = absl::StrCat("the dump lacks the ops' inputs of step ", context.step, " (",
                                    whole.status().message(), "); record it with --capture all");
      available.replay = nullptr;
    }
    if (!verdict.first) verdict.first = AuditProbe(header, std::move(probe), verdict);
    if (verdict.first) break;
    if (options.on_step) options.on_step(context.step + 1);
  }
  if (!verdict.first && verdict.reason.empty()) {
    QP_ASSIGN_OR_RETURN(verdict.reason, dump.WhyIncomplete());
  }
  verdict.Conclude();
  return verdict;
}

}  // namespace qparity
