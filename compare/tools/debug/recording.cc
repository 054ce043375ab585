#include "compare/tools/debug/recording.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "compare/judge/diff/audit.h"
#include "compare/judge/diff/by_graph.h"
#include "compare/judge/diff/default_tolerance.h"
#include "compare/judge/diff/run_folder.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/judge/run/capture.h"
#include "compare/judge/run/stored_verdict.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity::debug {

namespace fs = std::filesystem;
namespace {

std::string WithoutStep(const Verdict& verdict) {
  if (verdict.outcome == Outcome::kAgree) return "The dumps show no divergence.";
  if (!verdict.first) return absl::StrCat(Headline(verdict), ": ", verdict.reason, ".");
  return absl::StrCat(Headline(verdict), ", between ", verdict.sides[0], " and ", verdict.sides[1],
                      ". The dumps hold only the engines, which agree.");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Recording>> Recording::Open(const fs::path& folder,
                                                           const Rules& rules) {
  QP_ASSIGN_OR_RETURN(const Both<fs::path> paths, FindDumps(folder));
  std::unique_ptr<Recording> self(new Recording);
  Both<OpenedDump>& dumps = self->dumps_;
  Both<std::vector<int64_t>> steps;
  for (const int side : {kFollower, kLeader}) {
    QP_ASSIGN_OR_RETURN(dumps[side], OpenedDump::Open(paths[side]));
    for (const StepContext& at : dumps[side].reader->steps()) steps[side].push_back(at.step);
  }
  self->rules_ = MergedRules(dumps, rules);
  self->added_ = rules;
  std::set_intersection(steps[0].begin(), steps[0].end(), steps[1].begin(), steps[1].end(),
                        std::back_inserter(self->steps_));
  if (self->steps_.empty()) {
    return absl::UnavailableError(absl::StrCat(
        "the dumps in ", folder.string(), " share no step; record the same steps on both sides"));
  }
  if (ShareGraph(dumps)) {
    self->judge_ = std::make_shared<PairJudge>(
        Both<Graph>{*dumps[0].header.graph, *dumps[1].header.graph},
        Both<ElisionsByMode>{dumps[0].header.elided, dumps[1].header.elided}, self->rules_);
  }
  return self;
}

Both<std::string> Recording::sides() const {
  if (dumps_[0].header.side == dumps_[1].header.side) {
    return {dumps_[0].path.stem().string(), dumps_[1].path.stem().string()};
  }
  return {dumps_[0].header.side, dumps_[1].header.side};
}

absl::StatusOr<Both<StepRecord>> Recording::ReadBoth(int64_t step) {
  Both<StepRecord> records;
  for (const int side : {kFollower, kLeader}) {
    QP_ASSIGN_OR_RETURN(records[side], dumps_[side].reader->Read(step));
  }
  return records;
}

// Those that `diff` compares: no bounds and no markers, and the starting state only once, or
// where the finding is in it.
std::vector<std::string> Recording::KeysAsWritten(const StoredStep& stored, int64_t step) const {
  std::vector<std::string> keys = stored.keys();
  const bool with_state =
      step == steps_[0] || (finding_ && finding_->step == step && finding_->phase == Phase::kStart);
  std::erase_if(keys, [&](const std::string& key) {
    const auto plain = [&](int side) {
      return dumps_[side].reader->plain() && !stored.StoredKey(side, key).empty();
    };
    return !(plain(kFollower) || plain(kLeader) || BaseKey(key) == key ||
             key.ends_with(kAfterSuffix) || (key.ends_with(kBeforeSuffix) && with_state));
  });
  return keys;
}

// Whether a check from Python wrote both dumps to their end, under the rules that hold now.
bool Recording::AsChecked() const {
  const auto ended = [](const OpenedDump& dump) {
    return dump.reader->properties().contains(kAuditProperty);
  };
  return FromOneRun(dumps_) && dumps_[0].header.side != dumps_[1].header.side && ended(dumps_[0]) &&
         ended(dumps_[1]) && added_.tolerances.empty() && added_.accepted.empty();
}

absl::StatusOr<std::shared_ptr<Frame>> Recording::ReadWithoutGraph(int64_t step) {
  Frame::Parts parts{.sides = sides()};
  const std::vector<StepContext>& steps = dumps_[kLeader].reader->steps();
  const auto context = absl::c_find_if(steps, [&](const auto& each) { return each.step == step; });
  QP_ASSIGN_OR_RETURN(parts.stored, StoredStep::Open(dumps_, *context));
  QP_ASSIGN_OR_RETURN(parts.listing, calls::ReadListing(dumps_, step));
  if (DivergingStep().ok()) parts.recalled = finding_;
  parts.order = KeysAsWritten(*parts.stored, step);
  parts.as_checked = parts.listing != nullptr && AsChecked();
  if (!FromOneRun(dumps_)) {
    QP_ASSIGN_OR_RETURN(parts.rules.tolerances,
                        DefaultTolerances({dumps_[0].reader.get(), dumps_[1].reader.get()}, step));
  }
  parts.rules.Append(rules_);
  for (const OpenedDump& dump : dumps_) {
    const Elisions& own = dump.header.elided.In(context->mode);
    parts.elided.insert(own.begin(), own.end());
  }
  if (!changed_.empty() && step == changed_step_) {
    for (const int side : {kFollower, kLeader}) {
      for (const auto& [key, tensor] : changed_.back().tensors[side]) {
        parts.stored->Replace(side, key, tensor);
      }
    }
    parts.fixed = changed_.back().fixed;
    parts.outcome = changed_.back().outcome;
  }
  auto frame = std::make_shared<Frame>(std::move(parts));
  if (!frame->stops().empty()) return frame;
  return absl::UnavailableError(absl::StrCat("step ", step, " holds no tensor"));
}

absl::Status Recording::Change(int64_t step, CallChange change) {
  if (!runner_) {
    return BadInput(
        "a what-if makes calls again, which needs their framework; open the debugger from Python, "
        "with result.debug()");
  }
  std::vector<CallChange> all = changes_;
  all.push_back(std::move(change));
  QP_ASSIGN_OR_RETURN(ChangedCalls changed, runner_(step, all));
  changed_step_ = step;
  changes_ = std::move(all);
  changed_.push_back(std::move(changed));
  return absl::OkStatus();
}

void Recording::Undo() {
  changes_.pop_back();
  changed_.pop_back();
}

absl::StatusOr<std::shared_ptr<Frame>> Recording::Read(int64_t step, Target* target) {
  if (!has_graph()) return ReadWithoutGraph(step);
  Frame::Parts parts{.sides = sides(), .judge = judge_};
  if (step == steps_.back() && FromOneRun(dumps_) && dumps_[kLeader].HasVerdict()) {
    QP_ASSIGN_OR_RETURN(const Verdict verdict, dumps_[kLeader].StoredVerdict(sides()));
    parts.recalled = verdict.first;
  }
  QP_ASSIGN_OR_RETURN(parts.records, ReadBoth(step));
  Both<StepRecord>& stored = parts.records;
  for (StepRecord& record : stored) ExtractProbe(record);
  const Graph& graph = *dumps_[0].header.graph;
  if (!IsCaptured(stored[0], graph) || !IsCaptured(stored[1], graph)) {
    absl::StatusOr<Both<StepRecord>> replayed = target->Replay(step);
    if (!replayed.ok()) {
      return absl::UnavailableError(absl::StrCat(
          "the dumps hold only part of step ", step, ", and it cannot be replayed here (",
          replayed.status().message(), "); record the run with --capture all"));
    }
    if (!Reproduces((*replayed)[0], stored[0]) || !Reproduces((*replayed)[1], stored[1])) {
      parts.note =
          "this step was replayed, and the replay differs from the dumps (another CPU, build or "
          "data); record with --capture all to see the run's own numbers";
    }
    parts.records = *std::move(replayed);
  }
  return std::make_shared<Frame>(std::move(parts));
}

absl::StatusOr<std::shared_ptr<Frame>> Recording::ReadProbe(int64_t step) {
  if (!has_graph()) return nullptr;
  QP_ASSIGN_OR_RETURN(Both<StepRecord> stored, ReadBoth(step));
  Both<StepRecord> probes = {ExtractProbe(stored[0]), ExtractProbe(stored[1])};
  if (probes[0].tensors.empty() || probes[1].tensors.empty()) return nullptr;
  const Both<Graph> graphs = {ProbeGraph(*dumps_[0].header.graph),
                              ProbeGraph(*dumps_[1].header.graph)};
  if (graphs[kLeader].nodes.empty()) return nullptr;
  return std::make_shared<Frame>(
      Frame::Parts{.sides = sides(),
                   .records = std::move(probes),
                   .judge = std::make_shared<PairJudge>(graphs, Both<ElisionsByMode>{}, rules_),
                   .probe = true});
}

std::optional<Step> Recording::StoredBatch(int64_t step) {
  DumpReader& reader = *dumps_[kLeader].reader;
  const auto at = std::find_if(reader.steps().begin(), reader.steps().end(),
                               [&](const StepContext& each) { return each.step == step; });
  if (!has_graph() || at == reader.steps().end()) return std::nullopt;
  Step stored{*at};
  for (const ModelInput& input : dumps_[kLeader].header.graph->inputs) {
    absl::StatusOr<Tensor> tensor = reader.Read(step, InputKey(input.name));
    if (!tensor.ok()) return std::nullopt;
    stored.batch[InputKey(input.name)] = *std::move(tensor);
  }
  return stored;
}

absl::StatusOr<std::optional<int64_t>> Recording::DivergingStep() {
  if (!diverging_step_) diverging_step_ = FindDivergingStep();
  return *diverging_step_;
}

absl::StatusOr<std::optional<int64_t>> Recording::FindDivergingStep() {
  // A run that stopped at its finding says so, which saves reading every step.
  if (has_graph() && dumps_[kLeader].reader->Read(steps_.back(), kStoppedKey).ok()) {
    return steps_.back();
  }
  if (AsChecked()) {
    QP_ASSIGN_OR_RETURN(const Verdict verdict, dumps_[kLeader].StoredVerdict(sides()));
    finding_ = verdict.first;
    if (finding_ && absl::c_binary_search(steps_, finding_->step)) return finding_->step;
    if (!finding_) {
      verdict_text_ = WithoutStep(verdict);
      return std::nullopt;
    }
  }
  QP_ASSIGN_OR_RETURN(const RunFolder run, RunFolder::Open(dumps_[0].path.parent_path(), added_));
  if (run.StoredFinding() == nullptr) {
    verdict_text_ = WithoutStep(run.verdict);
    return std::nullopt;
  }
  finding_ = run.verdict.first;
  const auto shared = std::lower_bound(steps_.begin(), steps_.end(), finding_->step);
  return shared == steps_.end() ? steps_.back() : *shared;
}

}  // namespace qparity::debug
