#include "compare/judge/probe/prober.h"

#include <algorithm>

#include "compare/judge/probe/built_input.h"
#include "compare/judge/probe/probe_graph.h"
#include "qparity/core.h"

namespace qparity {

absl::StatusOr<std::unique_ptr<Prober>> Prober::Create(const Both<Side>& sides, const Graph& model,
                                                       const Rules& rules) {
  const Graph probe = ProbeGraph(model);
  if (probe.nodes.empty()) return nullptr;
  QP_ASSIGN_OR_RETURN(EnginePair engines,
                      EnginePair::Create(sides, probe, /*seed=*/0, /*lockstep=*/true));
  return std::unique_ptr<Prober>(new Prober(std::move(engines), rules));
}

Prober::Prober(EnginePair engines, const Rules& rules)
    : engines_(std::move(engines)),
      judge_(engines_.graphs(), engines_.Elided(), rules),
      start_(engines_.engine(kLeader).ExportState()) {
  for (const Mode mode : {Mode::kTrain, Mode::kEval}) {
    entries_[mode] = ProbeEntries(engines_.graphs()[kLeader], mode);
  }
}

absl::StatusOr<std::optional<Finding>> Prober::Run(const StepContext& context, Audit audit,
                                                   Verdict& verdict) {
  const Graph& graph = engines_.graphs()[kLeader];
  // A quantizer may switch on or off at some step, so the inputs are built anew now and then.
  TensorMap& state = built_[context.mode];
  if (state.empty() || audit == Audit::kOnNewInputs) state = BuildProbeState(graph, context);
  for (const int side : {kFollower, kLeader}) {
    QP_RETURN_IF_ERROR(engines_.engine(side).ImportState(state));
  }
  if (!records_[kLeader].tensors.empty() && records_[kLeader].context.mode != context.mode) {
    other_mode_ = std::move(records_[kLeader]);
  }
  QP_ASSIGN_OR_RETURN(records_, engines_.Run(ProbeStep(graph, context)));

  const std::vector<Entry>& entries = entries_.at(context.mode);
  std::optional<Finding> finding = JudgeProbe(judge_, entries, records_, verdict);
  if (finding || audit == Audit::kNever) return finding;
  if (!TakeIfChanged() && audit == Audit::kIfChanged) return finding;
  finding = judge_.Audit(kLeader, entries, records_, verdict);
  if (finding) finding->probe = true;
  return finding;
}

bool Prober::TakeIfChanged() {
  const StepRecord& record = records_[kLeader];
  TensorMap& audited = audited_[record.context.mode];
  bool changed = false;
  for (const Entry& entry : entries_.at(record.context.mode)) {
    const Tensor* result = record.Find(entry.key);
    if (result == nullptr || Identical(result->view(), audited[entry.key].view())) continue;
    audited[entry.key] = result->Share();
    changed = true;
  }
  return changed;
}

int64_t Prober::quantizers() const {
  const std::vector<Entry>& entries = entries_.at(Mode::kEval);
  return std::count_if(entries.begin(), entries.end(),
                       [](const Entry& entry) { return entry.phase == Phase::kForward; });
}

std::vector<Convention> Prober::Conventions() const {
  if (!other_mode_) return {};
  const StepRecord& last = records_[kLeader];
  const bool trained = last.context.training();
  return MeasureConventions(engines_.graphs()[kLeader], start_, trained ? last : *other_mode_,
                            trained ? *other_mode_ : last);
}

std::optional<Finding> JudgeProbe(const PairJudge& judge, const std::vector<Entry>& entries,
                                  Both<StepRecord>& records, Verdict& verdict) {
  judge.DeriveBounds(entries, records);
  Verdict own{.sides = verdict.sides};
  std::optional<Finding> finding = judge.Judge(entries, records, own);
  for (const std::string& note : own.notes) verdict.Note(note);
  verdict.AddRuleUses(own);
  if (finding) finding->probe = true;
  return finding;
}

}  // namespace qparity
