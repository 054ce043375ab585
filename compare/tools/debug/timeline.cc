#include "compare/tools/debug/timeline.h"

#include <algorithm>

#include "compare/judge/diff/audit.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/judge/run/capture.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

GraphEdit EditOf(std::vector<AttributeChange> changes) {
  return [changes = std::move(changes)](Graph& graph) {
    // Each was checked against the model when it was made.
    for (const AttributeChange& change : changes) change.Apply(graph).IgnoreError();
  };
}

Step BatchOf(const Frame& frame) {
  Step step{frame.context()};
  for (const ModelInput& input : frame.graph()->inputs) {
    const std::string key = InputKey(input.name);
    if (const Tensor* tensor = frame.records()[kLeader].Find(key)) step.batch[key] = *tensor;
  }
  return step;
}

int64_t BatchSize(const Frame& frame) {
  const Step step = BatchOf(frame);
  if (step.batch.empty() || step.batch.begin()->second.shape().empty()) return 1;
  return step.batch.begin()->second.shape()[0];
}

// A what-if runs on from the state that the step has, so it cannot add to that state or reshape it.
absl::Status CheckFits(const AttributeChange& change, const Frame& frame) {
  Graph graph = *frame.graph();
  QP_RETURN_IF_ERROR(change.Apply(graph));
  QP_RETURN_IF_ERROR(InferShapes(graph, InputShapes(graph, BatchSize(frame))).status());
  if (OptimizerSlots(graph.optimizer).size() == OptimizerSlots(frame.graph()->optimizer).size()) {
    return absl::OkStatus();
  }
  return BadInput("that changes which tensors the optimizer keeps; change it in the scenario");
}

}  // namespace

Timeline::Timeline(std::unique_ptr<Target> target, LiveRun run)
    : target_(std::move(target)), run_(std::move(run)) {}

Timeline::Timeline(std::unique_ptr<Recording> recording, std::unique_ptr<Target> target)
    : recording_(std::move(recording)), target_(std::move(target)) {
  const OpenedDump& dump = recording_->dumps()[kLeader];
  run_ = {std::max(dump.header.planned_steps, recording_->steps().back() + 1),
          dump.reader->steps().front().seed, dump.header.lockstep, recording_->rules()};
}

absl::StatusOr<std::unique_ptr<Timeline>> Timeline::Live(std::unique_ptr<Target> target,
                                                         const LiveRun& run) {
  std::unique_ptr<Timeline> self(new Timeline(std::move(target), run));
  QP_ASSIGN_OR_RETURN(std::unique_ptr<Branch> branch, self->MakeBranch(0, std::nullopt));
  QP_ASSIGN_OR_RETURN(branch->run, self->MakeRerun(*branch, nullptr));
  branch->judge = self->JudgeFor(*branch->run);
  self->branches_.push_back(std::move(branch));
  return self;
}

int64_t Timeline::first_step() const { return recording_ ? recording_->steps().front() : 0; }

int64_t Timeline::last_step() const {
  return Computes(run_.steps - 1) ? run_.steps - 1 : recording_->steps().back();
}

std::optional<int64_t> Timeline::Neighbour(int64_t step, int direction) const {
  const int64_t next = step + direction;
  if (next < first_step() || next > last_step()) return std::nullopt;
  if (Computes(next)) return next;
  const std::vector<int64_t>& steps = recording_->steps();
  return direction > 0 ? *std::lower_bound(steps.begin(), steps.end(), next)
                       : *std::prev(std::upper_bound(steps.begin(), steps.end(), next));
}

Timeline::Branch* Timeline::BranchAt(int64_t step) const {
  for (auto branch = branches_.rbegin(); branch != branches_.rend(); ++branch) {
    if ((*branch)->run && (*branch)->from <= step) return branch->get();
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<Frame>> Timeline::At(int64_t step) {
  if (step < first_step() || step > last_step()) {
    return BadInput("the run has no step ", step, "; its steps are ", first_step(), " to ",
                    last_step());
  }
  if (Branch* branch = BranchAt(step)) {
    QP_ASSIGN_OR_RETURN(Both<StepRecord> records, branch->run->At(step));
    return MakeFrame(*branch, std::move(records), branch->judge, /*probe=*/false);
  }
  if (!std::binary_search(recording_->steps().begin(), recording_->steps().end(), step)) {
    return absl::UnavailableError(
        absl::StrCat("step ", step, " is not in both dumps; record every step on both sides"));
  }
  return recording_->Read(step, target_.get());
}

absl::StatusOr<std::shared_ptr<Frame>> Timeline::ProbeAt(const StepContext& context, bool anew) {
  if (!branches_.empty() && branches_.back()->probe && branches_.back()->from == context.step) {
    return branches_.back()->probe;
  }
  Branch* branch = BranchAt(context.step);
  std::unique_ptr<Branch> unchanged;
  if (branch == nullptr) {
    QP_ASSIGN_OR_RETURN(std::shared_ptr<Frame> stored, recording_->ReadProbe(context.step));
    if (stored || !anew) return stored;
    if (!recording_->has_graph()) return BadInput("only our own engines can be probed here");
    QP_ASSIGN_OR_RETURN(unchanged, MakeBranch(context.step, std::nullopt));
    branch = unchanged.get();
  }
  if (!branch->prober) {
    QP_ASSIGN_OR_RETURN(branch->prober, Prober::Create(branch->sides, branch->graph, run_.rules));
    if (!branch->prober) return nullptr;
  }
  Verdict verdict{.sides = {branch->sides[0].name, branch->sides[1].name}};
  const Prober::Audit audit = anew ? Prober::Audit::kOnNewInputs : Prober::Audit::kNever;
  QP_RETURN_IF_ERROR(branch->prober->Run(context, audit, verdict).status());
  const PairJudge& own = branch->prober->judge();
  return MakeFrame(
      *branch, branch->prober->records(),
      std::make_shared<PairJudge>(Both<Graph>{own.auditor(0).graph(), own.auditor(1).graph()},
                                  Both<ElisionsByMode>{}, run_.rules),
      /*probe=*/true);
}

absl::StatusOr<std::vector<Instruction>> Timeline::OpList(const Frame& frame) {
  if (frame.graph() == nullptr) return NeedsCalls("the op list");
  const Branch* branch = BranchAt(frame.step());
  QP_ASSIGN_OR_RETURN(const Graph model, target_->Model());
  return target_->OpList(frame.probe() ? ProbeGraph(model) : model,
                         branch == nullptr ? EditOf({}) : branch->leader_edit, frame.context(),
                         BatchSize(frame));
}

absl::StatusOr<std::unique_ptr<Timeline::Branch>> Timeline::MakeBranch(
    int64_t from, std::optional<WhatIf> what_if) {
  auto branch = std::make_unique<Branch>();
  branch->from = from;
  Both<std::vector<AttributeChange>> own;
  std::vector<AttributeChange> shared;
  const auto add = [&](const std::optional<WhatIf>& each) {
    if (!each) return;
    if (const auto* value = std::get_if<ValueChange>(&each->change)) {
      return branch->values.push_back(*value);
    }
    const auto& attribute = std::get<AttributeChange>(each->change);
    for (const int side : {kFollower, kLeader}) {
      if (attribute.sides[side]) own[side].push_back(attribute);
    }
    if (attribute.sides[0] && attribute.sides[1]) shared.push_back(attribute);
  };
  for (const std::unique_ptr<Branch>& earlier : branches_) add(earlier->what_if);
  add(what_if);
  branch->what_if = std::move(what_if);
  branch->leader_edit = EditOf(own[kLeader]);
  QP_ASSIGN_OR_RETURN(branch->graph, target_->Model());
  QP_ASSIGN_OR_RETURN(branch->sides, target_->Sides({EditOf(own[kFollower]), branch->leader_edit}));
  // The referee follows a change to the model, but holds a side that was changed alone to the
  // model.
  for (Side& side : branch->sides) {
    side.declare = [declare = side.declare, edit = EditOf(shared)](Graph& graph) {
      if (declare) declare(graph);
      edit(graph);
    };
  }
  return branch;
}

absl::StatusOr<std::unique_ptr<Rerun>> Timeline::MakeRerun(const Branch& branch,
                                                           const Frame* origin) {
  const bool probe = origin != nullptr && origin->probe();
  Rerun::Plan plan{.sides = branch.sides,
                   .graph = probe ? ProbeGraph(branch.graph) : branch.graph,
                   .lockstep = probe || run_.lockstep,
                   .seed = probe ? 0 : run_.seed,
                   .first_step = branch.from,
                   .changes = branch.values};
  std::erase_if(plan.changes, [&](const ValueChange& change) { return change.probe != probe; });
  std::optional<Step> first;
  if (origin != nullptr) {
    first = BatchOf(*origin);
    plan.state = {StateBefore(origin->records()[0]), StateBefore(origin->records()[1])};
  }
  plan.batch = [this, first](int64_t step) -> absl::StatusOr<Step> {
    if (first && first->context.step == step) return *first;
    std::optional<Step> stored = recording_ ? recording_->StoredBatch(step) : std::nullopt;
    if (stored) return *std::move(stored);
    return qparity::At(absl::StrCat("step ", step, " needs the run's data"), target_->Batch(step));
  };
  return Rerun::Create(std::move(plan));
}

std::shared_ptr<const PairJudge> Timeline::JudgeFor(const Rerun& rerun) const {
  return std::make_shared<PairJudge>(rerun.engines().graphs(), rerun.engines().Elided(),
                                     run_.rules);
}

std::shared_ptr<Frame> Timeline::MakeFrame(const Branch& branch, Both<StepRecord> records,
                                           std::shared_ptr<const PairJudge> judge,
                                           bool probe) const {
  Frame::Parts parts{.sides = {branch.sides[0].name, branch.sides[1].name},
                     .records = std::move(records),
                     .judge = std::move(judge),
                     .probe = probe};
  for (const ValueChange& change : branch.values) {
    if (change.step == parts.records[kLeader].context.step && change.probe == probe) {
      parts.changed.insert(change.key);
    }
  }
  return std::make_shared<Frame>(std::move(parts));
}

absl::StatusOr<std::shared_ptr<Frame>> Timeline::Change(const Frame& frame, WhatIf what_if) {
  const auto* attribute = std::get_if<AttributeChange>(&what_if.change);
  if (attribute != nullptr) QP_RETURN_IF_ERROR(CheckFits(*attribute, frame));
  const bool changes_run = attribute != nullptr || !frame.probe();
  QP_ASSIGN_OR_RETURN(std::unique_ptr<Branch> branch, MakeBranch(frame.step(), std::move(what_if)));
  QP_ASSIGN_OR_RETURN(std::unique_ptr<Rerun> rerun, MakeRerun(*branch, &frame));
  QP_ASSIGN_OR_RETURN(Both<StepRecord> records, rerun->At(frame.step()));
  std::shared_ptr<Frame> changed =
      MakeFrame(*branch, std::move(records), JudgeFor(*rerun), frame.probe());
  if (frame.probe()) branch->probe = changed;
  if (frame.probe() && changes_run) {
    QP_ASSIGN_OR_RETURN(const std::shared_ptr<Frame> step, At(frame.step()));
    QP_ASSIGN_OR_RETURN(rerun, MakeRerun(*branch, step.get()));
  }
  if (changes_run) {
    branch->judge = JudgeFor(*rerun);
    branch->run = std::move(rerun);
  }
  branches_.push_back(std::move(branch));
  return changed;
}

absl::StatusOr<bool> Timeline::Reproducible(const Frame& frame) {
  if (!branches_.empty()) return true;
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<Branch> branch, MakeBranch(frame.step(), std::nullopt));
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<Rerun> rerun, MakeRerun(*branch, &frame));
  QP_ASSIGN_OR_RETURN(const Both<StepRecord> records, rerun->At(frame.step()));
  return Reproduces(records[0], frame.records()[0]) && Reproduces(records[1], frame.records()[1]);
}

std::vector<std::string> Timeline::Changes() const {
  std::vector<std::string> texts;
  for (const std::unique_ptr<Branch>& branch : branches_) {
    if (branch->what_if) texts.push_back(branch->what_if->text);
  }
  if (recording_) {
    for (const CallChange& change : recording_->changes()) texts.push_back(change.text);
  }
  return texts;
}

void Timeline::Undo() {
  if (recording_ && !recording_->changes().empty()) recording_->Undo();
  if (!branches_.empty() && branches_.back()->what_if) branches_.pop_back();
}

}  // namespace qparity::debug
