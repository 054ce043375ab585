#include "compare/judge/diff/by_graph.h"

#include <algorithm>
#include <iterator>

#include "compare/judge/diff/separate_runs.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/judge/probe/prober.h"
#include "compare/judge/run/capture.h"
#include "qparity/core.h"

namespace qparity {
namespace {

std::optional<Finding> JudgeStoredProbe(const Both<OpenedDump>& dumps, Both<StepRecord>& probes,
                                        const Rules& rules, Verdict& verdict) {
  if (probes[0].tensors.empty() || probes[1].tensors.empty()) return std::nullopt;
  const PairJudge judge({ProbeGraph(*dumps[0].header.graph), ProbeGraph(*dumps[1].header.graph)},
                        {}, rules);
  return JudgeProbe(judge, ProbeEntries(judge.auditor(0).graph(), probes[0].context.mode), probes,
                    verdict);
}

Finding ModeFinding(const Both<StepRecord>& records, const Both<std::string>& sides) {
  Finding finding{.kind = Finding::Kind::kMissing,
                  .step = records[0].context.step,
                  .mode = records[0].context.mode,
                  .phase = Phase::kStart,
                  .layer = kDataLayer,
                  .tensor = InputKey("mode")};
  finding.detail = absl::StrCat(sides[0], " ", ModeName(records[0].context.mode), "   ", sides[1],
                                " ", ModeName(records[1].context.mode));
  return finding;
}

}  // namespace

std::vector<Entry> StoredEntries(const Auditor& auditor, const Both<StepRecord>& records) {
  const StepContext& context = records[0].context;
  const std::vector<Entry>& all = auditor.Entries(context);
  if (IsCaptured(records[0], auditor.graph()) && IsCaptured(records[1], auditor.graph())) {
    return all;
  }
  std::vector<Entry> entries;
  std::copy_if(all.begin(), all.end(), std::back_inserter(entries),
               [](const Entry& entry) { return entry.key.ends_with(kBeforeSuffix); });
  const std::vector<Entry>& essentials = auditor.Essentials(context.mode);
  entries.insert(entries.end(), essentials.begin(), essentials.end());
  return entries;
}

bool ShareGraph(const Both<OpenedDump>& dumps) {
  const std::optional<Graph>& a = dumps[0].header.graph;
  const std::optional<Graph>& b = dumps[1].header.graph;
  if (!a || !b) return false;
  const auto same_node = [](const Node& x, const Node& y) {
    return x.name == y.name && x.op.index() == y.op.index() && x.inputs == y.inputs &&
           x.buffers == y.buffers;
  };
  const auto same_key = [](const Entry& x, const Entry& y) { return x.key == y.key; };
  const Both<std::vector<Entry>> outlines = {Outline(*a, Mode::kTrain), Outline(*b, Mode::kTrain)};
  return std::equal(a->nodes.begin(), a->nodes.end(), b->nodes.begin(), b->nodes.end(),
                    same_node) &&
         std::equal(outlines[0].begin(), outlines[0].end(), outlines[1].begin(), outlines[1].end(),
                    same_key);
}

absl::Status DiffByGraph(const Both<OpenedDump>& dumps, const Rules& rules, StartState start,
                         Verdict& verdict) {
  const Both<const RunHeader*> headers = {&dumps[0].header, &dumps[1].header};
  const bool one_run = FromOneRun(dumps);
  const std::string settings =
      one_run ? "" : SettingsThatDiffer(*headers[0]->graph, *headers[1]->graph);
  // Differences that another setting explains are still differences.
  const PairJudge judge({*headers[0]->graph, *headers[settings.empty() ? 1 : 0]->graph},
                        {headers[0]->elided, headers[1]->elided}, rules);
  const auto computed = [](const OpenedDump& dump) {
    return dump.reader->properties().contains(kComputedStartProperty);
  };
  const bool may_drift = std::any_of(dumps.begin(), dumps.end(), computed);
  SeparateRuns separate(judge, settings, may_drift ? start : StartState::kEqual);

  const std::vector<StepContext>& others = dumps[1].reader->steps();
  auto other = others.begin();
  for (const StepContext& context : dumps[0].reader->steps()) {
    while (other != others.end() && other->step < context.step) ++other;
    if (other == others.end() || other->step != context.step) continue;
    Both<StepRecord> records;
    Both<StepRecord> probes;
    for (const int side : {0, 1}) {
      QP_ASSIGN_OR_RETURN(records[side], dumps[side].reader->Read(context.step));
      probes[side] = ExtractProbe(records[side]);
    }
    ++verdict.steps;
    const std::vector<Entry> entries = StoredEntries(judge.auditor(0), records);
    if (other->mode != context.mode) {
      verdict.first = ModeFinding(records, verdict.sides);
    } else if (one_run) {
      verdict.first = judge.Judge(entries, records, verdict);
    } else {
      verdict.first = separate.Judge(entries, records, verdict);
    }
    if (!verdict.first) verdict.first = JudgeStoredProbe(dumps, probes, rules, verdict);
    if (verdict.first) break;
    judge.RequireNumbers(records[kLeader], verdict);
  }
  return absl::OkStatus();
}

}  // namespace qparity
