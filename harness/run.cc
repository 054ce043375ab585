#include "harness/run.h"

#include <algorithm>
#include <numeric>

#include "harness/accuracy.h"
#include "harness/faulty_pass.h"
#include "harness/portable_paths.h"
#include "harness/workflow.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity {
namespace {

constexpr int64_t kSaveEvery = 500;

// Follows the loss and the test stage's accuracy.
class Scores {
 public:
  Scores(const Experiment& experiment, int64_t first_step)
      : experiment_(experiment), first_step_(first_step) {}

  void Add(const Both<StepRecord>& records) {
    const StepContext& context = records[kLeader].context;
    const Graph& graph = experiment_.get().graph;
    if (context.step == first_step_) *this = Scores(experiment_, first_step_);
    const Tensor* loss = records[kLeader].Find(graph.loss);
    if (context.training() && loss != nullptr) losses_.push_back((*loss)[0]);
    if (context.step < schedule().test_begin()) return;
    for (const int side : {kFollower, kLeader}) accuracy_[side].Add(graph, records[side]);
    tested_ = context.step + 1 == schedule().steps() && first_step_ <= schedule().test_begin();
  }

  std::optional<Both<double>> Loss() const {
    if (losses_.empty()) return std::nullopt;
    const int64_t count = std::max<int64_t>(1, std::ssize(losses_) / 10);
    return Both<double>{std::accumulate(losses_.begin(), losses_.begin() + count, 0.0) / count,
                        std::accumulate(losses_.end() - count, losses_.end(), 0.0) / count};
  }

  std::optional<Both<double>> Shares() const {
    const Both<std::optional<double>> shares = {accuracy_[0].share(), accuracy_[1].share()};
    if (!tested_ || !shares[0] || !shares[1]) return std::nullopt;
    return Both<double>{*shares[0], *shares[1]};
  }

 private:
  const Schedule& schedule() const { return *experiment_.get().scenario.schedule; }

  std::reference_wrapper<const Experiment> experiment_;
  int64_t first_step_;
  std::vector<float> losses_;
  Both<Accuracy> accuracy_;
  bool tested_ = false;
};

TensorMap StateAfter(const StepRecord& record) {
  TensorMap state;
  for (const auto& [key, tensor] : record.tensors) {
    if (key.ends_with(kAfterSuffix)) state[std::string(BaseKey(key))] = tensor;
  }
  return state;
}

absl::Status CheckOfRun(const Checkpoint& checkpoint, const Experiment& experiment) {
  if (!checkpoint.stage.empty()) {
    return BadInput("it is of stage ", checkpoint.stage, ", and this scenario has no stages; ",
                    "resume with the one that made it");
  }
  return checkpoint.CheckFits(experiment.graph, experiment.scenario.seed);
}

absl::StatusOr<RunPoint> PointIn(const std::filesystem::path& file, const Experiment& experiment) {
  QP_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Load(file));
  QP_RETURN_IF_ERROR(At(file.string(), CheckOfRun(checkpoint, experiment)));
  QP_RETURN_IF_ERROR(At(file.string(), checkpoint.CheckAgreed()));
  return std::move(checkpoint.point);
}

// Saves the state after steps that agreed, and after no others.
class Saver {
 public:
  Saver(const Experiment& experiment, const CheckpointFiles& files)
      : experiment_(experiment), path_(files.save), held_(files.saved_step) {}

  // For a stage, the workflow has seen to this.
  absl::Status CheckTarget() {
    if (path_.empty() || !experiment_.stage.empty()) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(const std::optional<Checkpoint> old, Checkpoint::Existing(path_));
    if (!old) return absl::OkStatus();
    held_ = old->point.step;
    QP_RETURN_IF_ERROR(KeptBecause(path_, CheckOfRun(*old, experiment_)));
    return KeptBecause(path_, old->CheckReached(experiment_.steps().count));
  }

  void Agreed(const Both<StepRecord>& records) { reached_ = records[kLeader].context.step + 1; }

  // False if it could not be saved.
  bool After(const Both<StepRecord>& records, bool ends) {
    const int64_t next = records[kLeader].context.step + 1;
    const bool due = ends || next % kSaveEvery == 0;
    if (path_.empty() || !due || next != reached_ || next < held_) return true;
    const RunPoint point{next, {StateAfter(records[kFollower]), StateAfter(records[kLeader])}};
    status_ =
        Checkpoint{experiment_.graph, experiment_.scenario.seed, experiment_.stage, point}.Save(
            path_);
    held_ = saved_ = next;
    return status_.ok();
  }

  // The referee may lay a fault to a step before the one that was saved.
  absl::Status Finish(const Verdict& verdict) {
    QP_RETURN_IF_ERROR(status_);
    if (!verdict.first || verdict.first->step >= saved_) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Load(path_));
    checkpoint.finding = Headline(verdict);
    return checkpoint.Save(path_);
  }

 private:
  const Experiment& experiment_;
  std::filesystem::path path_;
  // The next step of the state in the file, of that which this run saved, and of the last agreed.
  int64_t held_;
  int64_t saved_ = 0;
  int64_t reached_ = 0;
  absl::Status status_;
};

void NamePass(const Experiment& experiment, const Rules& rules, Verdict& verdict) {
  if (!verdict.first || verdict.first->side != kStaticSide) return;
  const absl::StatusOr<std::string> pass = FaultyPass(experiment, rules, *verdict.first);
  if (!pass.ok()) verdict.Note(absl::StrCat("no pass could be tried: ", pass.status().message()));
  verdict.first->pass = pass.value_or("");
}

}  // namespace

const Verdict& StageResult::verdict() const {
  const auto found = std::find_if(checks.begin(), checks.end(), [](const Verdict& check) {
    return check.outcome != Outcome::kAgree;
  });
  return found == checks.end() ? checks.front() : *found;
}

absl::StatusOr<RunResult> RunExperiment(const Experiment& experiment, CompareOptions options,
                                        const CheckpointFiles& files) {
  if (!experiment.scenario.stages.empty()) return RunStages(experiment, options, files);
  if (!files.resume.empty()) {
    QP_ASSIGN_OR_RETURN(options.resume, PointIn(files.resume, experiment));
  }
  Saver saver(experiment, files);
  QP_RETURN_IF_ERROR(saver.CheckTarget());
  Rules rules = experiment.scenario.rules;
  rules.Append(options.rules);
  options.rules = std::move(rules);
  options.properties.merge(experiment.Properties());
  if (!options.out.empty()) QP_RETURN_IF_ERROR(MakePortable(options.properties, options.out));

  Scores scores(experiment, options.resume ? options.resume->step : 0);
  TensorMap state;
  options.on_agreed = [&](const Both<StepRecord>& records) { saver.Agreed(records); };
  options.before_close = [&, then = options.before_close](Verdict& verdict, DumpProperties& last) {
    for (const std::string& note : experiment.scenario.notes) verdict.Note(note);
    if (options.resume) verdict.Note(absl::StrCat("resumed at step ", options.resume->step));
    NamePass(experiment, options.rules, verdict);
    if (then) then(verdict, last);
  };
  options.on_step = [&, on_step = options.on_step](const Both<StepRecord>& records) {
    scores.Add(records);
    const bool goes_on = !on_step || on_step(records);
    const bool last = records[kLeader].context.step + 1 == experiment.steps().count;
    if (last) state = StateAfter(records[kLeader]);
    return saver.After(records, last || !goes_on) && goes_on;
  };
  std::vector<Convention> conventions;
  options.on_conventions = [&](std::vector<Convention> found) { conventions = std::move(found); };
  QP_ASSIGN_OR_RETURN(Verdict verdict, Compare(experiment.graph, MakeSides(experiment.recipes),
                                               experiment.steps(), options));
  QP_RETURN_IF_ERROR(saver.Finish(verdict));
  return RunResult{.verdict = std::move(verdict),
                   .loss = scores.Loss(),
                   .accuracy = scores.Shares(),
                   .state = std::move(state),
                   .conventions = std::move(conventions)};
}

absl::StatusOr<RunResult> RunScenario(const std::filesystem::path& path,
                                      const ScenarioOverrides& overrides,
                                      const std::string& fault) {
  QP_ASSIGN_OR_RETURN(Scenario scenario, LoadScenario(path, overrides));
  QP_ASSIGN_OR_RETURN(const Experiment experiment, Experiment::Create(std::move(scenario), fault));
  return RunExperiment(experiment);
}

}  // namespace qparity
