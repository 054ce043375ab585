#include "harness/workflow.h"

#include <algorithm>
#include <set>
#include <utility>

#include "compare/judge/diff/opened_dump.h"
#include "compare/judge/run/out_folder.h"
#include "compare/judge/run/stored_verdict.h"
#include "compare/judge/text/local_paths.h"
#include "compare/storage/dump/copy.h"
#include "harness/accuracy.h"
#include "harness/export_check.h"
#include "harness/portable_paths.h"
#include "harness/stages.h"
#include "qparity/compare.h"
#include "qparity/core.h"
#include "qparity/onnx.h"
#include "qparity/rewrite.h"

namespace qparity {
namespace {

using Kind = Stage::Kind;
using stages::PlainFactory;
using stages::Progress;

// A schedule's batches as eval steps at one step number.
Steps EvalSteps(const std::shared_ptr<const Schedule>& schedule, int64_t number) {
  return {schedule == nullptr ? 0 : schedule->steps(), [schedule, number](int64_t index) {
            Step step = schedule->At(index);
            step.context = {number, Mode::kEval, step.context.seed};
            return step;
          }};
}

// Adds one check's verdict to that of the run.
void Absorb(const std::string& stage, const Verdict& part, Verdict& whole) {
  if (whole.first || !whole.reason.empty()) return;
  whole.compared += part.compared;
  whole.elided += part.elided;
  whole.near_ties += part.near_ties;
  for (const std::string& note : part.notes) whole.Note(absl::StrCat(stage, ": ", note));
  whole.AddRuleUses(part);
  if (part.drift) whole.drift = part.drift;
  if (part.coverage) {
    whole.steps += part.steps;
    whole.steps_after += part.steps_after;
    Coverage& sum = *whole.coverage;
    sum.eval_steps += part.coverage->eval_steps;
    sum.audited_steps += part.coverage->audited_steps;
    sum.ties += part.coverage->ties;
    sum.clipped += part.coverage->clipped;
    for (const QuantizerUse& each : part.quantizers) whole.Count(each);
    sum.probed_quantizers = std::max(sum.probed_quantizers, part.coverage->probed_quantizers);
  }
  if (!part.reason.empty()) whole.reason = absl::StrCat(stage, ": ", part.reason);
  if (part.first) whole.sides = part.sides;
  whole.first = part.first;
}

// The dumps hold only the check of the engines, so they must tell of another that did not pass.
void TellOfFailure(const std::string& stage, const absl::Status& ran,
                   const std::vector<Verdict>& checks, DumpProperties& last) {
  for (Verdict check : checks) {
    if (check.outcome == Outcome::kAgree) continue;
    const std::string sides = absl::StrCat(check.sides[0], " and ", check.sides[1]);
    last[kFailedCheckProperty] =
        sides + (check.first ? " diverge in " + check.first->tensor : ": " + check.reason);
    if (!check.first) return;
    check.Note(
        absl::StrCat("the engines agree; this is the check of ", sides, " in stage ", stage));
    last[kVerdictProperty] = StoredVerdictText(check);
    return;
  }
  if (!ran.ok()) last[kFailedCheckProperty] = WithoutLocalPaths(ran.message());
}

class Workflow {
 public:
  Workflow(const Experiment& experiment, const CompareOptions& options,
           const CheckpointFiles& files)
      : experiment_(experiment), scenario_(experiment.scenario), options_(options), files_(files) {}

  absl::StatusOr<RunResult> Run() && {
    QP_ASSIGN_OR_RETURN(progress_, stages::Start(scenario_));
    if (!experiment_.fault.empty()) QP_RETURN_IF_ERROR(CheckFault());
    if (!files_.save.empty()) QP_RETURN_IF_ERROR(CheckSaveTarget());
    size_t index = 0;
    if (!files_.resume.empty()) {
      QP_ASSIGN_OR_RETURN(index, Resume());
    }
    QP_RETURN_IF_ERROR(ClaimFiles(index));
    Verdict& verdict = result_.verdict;
    verdict = {.sides = {kEagerSide, kStaticSide}, .coverage = Coverage{}};
    verdict.notes = scenario_.notes;
    if (!files_.resume.empty() && !resume_) {
      verdict.Note("resumed at stage " + scenario_.stages[index].name);
    }
    for (; index < scenario_.stages.size() && !verdict.first && verdict.reason.empty(); ++index) {
      QP_ASSIGN_OR_RETURN(const StageResult stage,
                          At("stage " + scenario_.stages[index].name, RunStage(index)));
      for (const Verdict& check : stage.checks) Absorb(stage.name, check, verdict);
      result_.stages.push_back(stage);
    }
    verdict.Conclude();
    QP_RETURN_IF_ERROR(FillTopDumps());
    return std::move(result_);
  }

 private:
  // A fault goes into each stage that has a place for it, and one must.
  absl::Status CheckFault() const {
    Progress progress = progress_;
    absl::Status planted;
    for (size_t index = 0; index < scenario_.stages.size(); ++index) {
      QP_RETURN_IF_ERROR(stages::Rehearse(scenario_, scenario_.stages[index], progress));
      planted = Experiment::ForStage(scenario_, index, progress.model, experiment_.fault).status();
      if (planted.ok()) break;
    }
    return planted;
  }

  absl::Status CheckSaveTarget() {
    const auto trains = [](const Stage& stage) { return stage.kind == Kind::kTrain; };
    if (std::none_of(scenario_.stages.begin(), scenario_.stages.end(), trains)) {
      return BadInput(scenario_.path.string(), ": no stage trains, so leave out --checkpoint");
    }
    QP_ASSIGN_OR_RETURN(const std::optional<Checkpoint> old, Checkpoint::Existing(files_.save));
    if (!old) return absl::OkStatus();
    Progress progress = progress_;
    const absl::StatusOr<size_t> index = StageOf(*old, progress);
    QP_RETURN_IF_ERROR(KeptBecause(files_.save, index.status()));
    saved_stage_ = old->finding.empty() ? *index : 0;
    saved_step_ = old->point.step;
    return KeptBecause(files_.save, old->CheckReached(scenario_.stages[*index].schedule->steps()));
  }

  // Takes `progress` to the stage that made the checkpoint.
  absl::StatusOr<size_t> StageOf(const Checkpoint& checkpoint, Progress& progress) const {
    for (size_t index = 0; index < scenario_.stages.size(); ++index) {
      const Stage& stage = scenario_.stages[index];
      QP_RETURN_IF_ERROR(stages::Rehearse(scenario_, stage, progress));
      if (stage.name != checkpoint.stage) continue;
      QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(progress.model, stage.optimizer));
      QP_RETURN_IF_ERROR(checkpoint.CheckFits(graph, scenario_.seed));
      return index;
    }
    return BadInput("no stage of this scenario made it; resume with the one that did");
  }

  // Gives the stage to go on with.
  absl::StatusOr<size_t> Resume() {
    const std::string file = files_.resume.string();
    QP_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Load(files_.resume));
    QP_ASSIGN_OR_RETURN(const size_t index, At(file, StageOf(checkpoint, progress_)));
    QP_RETURN_IF_ERROR(At(file, checkpoint.CheckAgreed()));
    QP_ASSIGN_OR_RETURN(progress_.model,
                        WithState(std::move(progress_.model), checkpoint.point.state[kLeader]));
    const int64_t steps = scenario_.stages[index].schedule->steps();
    if (checkpoint.point.step == steps && index + 1 < scenario_.stages.size()) return index + 1;
    QP_RETURN_IF_ERROR(CheckStepsLeft(checkpoint.point.step, steps));
    resume_ = std::move(checkpoint.point);
    return index;
  }

  absl::StatusOr<StageResult> RunStage(size_t index) {
    const Stage& stage = scenario_.stages[index];
    const Model before = progress_.model;
    QP_RETURN_IF_ERROR(stages::Rewrite(scenario_, stage, progress_));
    StageResult result{.name = stage.name, .decisions = progress_.decisions};
    absl::Status ran;
    CompareOptions options = options_;
    options.before_close = [&](const Verdict& engines, DumpProperties& last) {
      if (engines.outcome != Outcome::kAgree) return;
      ran =
          stage.kind == Kind::kExport ? Export(stage, result) : CheckRewrite(stage, before, result);
      TellOfFailure(stage.name, ran, result.checks, last);
    };
    QP_RETURN_IF_ERROR(CompareEngines(index, std::move(options), result));
    QP_RETURN_IF_ERROR(ran);
    if (result.checks[0].outcome != Outcome::kAgree || stage.kind == Kind::kExport) return result;
    QP_ASSIGN_OR_RETURN(result.accuracy, TestAccuracy(progress_.model));
    return result;
  }

  absl::StatusOr<std::optional<double>> TestAccuracy(const Model& model) const {
    QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(model));
    QP_ASSIGN_OR_RETURN(const auto engine, PlainFactory(scenario_, kLeader)(graph, scenario_.seed));
    return MeasureAccuracy(graph, *engine, Test());
  }

  Steps Test() const { return EvalSteps(scenario_.test, progress_.age); }

  absl::Status CompareEngines(size_t index, CompareOptions options, StageResult& result) {
    const Stage& stage = scenario_.stages[index];
    absl::StatusOr<Experiment> experiment =
        Experiment::ForStage(scenario_, index, progress_.model, experiment_.fault);
    // CheckFault has seen to it that some stage takes the fault.
    if (!experiment.ok()) experiment = Experiment::ForStage(scenario_, index, progress_.model);
    QP_RETURN_IF_ERROR(experiment.status());
    if (!options.out.empty()) result.out = options.out /= stage.name;
    options.resume = std::exchange(resume_, std::nullopt);
    const bool trains = stage.kind == Kind::kTrain;
    const CheckpointFiles files{.save = trains && index >= saved_stage_ ? files_.save : "",
                                .saved_step = index == saved_stage_ ? saved_step_ : 0};
    QP_ASSIGN_OR_RETURN(RunResult run, RunExperiment(*experiment, options, files));
    result.loss = run.loss;
    result.checks.insert(result.checks.begin(), std::move(run.verdict));
    // The eval steps of other stages must leave no trace of the test data in the observers.
    if (!trains || result.checks[0].outcome != Outcome::kAgree) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(progress_.model, WithState(std::move(progress_.model), run.state));
    progress_.age = stage.schedule->steps();
    return absl::OkStatus();
  }

  absl::Status CheckRewrite(const Stage& stage, const Model& before, StageResult& result) const {
    if (stage.kind != Kind::kFuse && stage.kind != Kind::kConvert) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(progress_.model));
    QP_ASSIGN_OR_RETURN(Verdict meaning, CheckMeaning(stage, before, graph));
    result.checks.push_back(std::move(meaning));
    return stage.kind == Kind::kConvert ? CheckInt8(stage, graph, result) : absl::OkStatus();
  }

  absl::StatusOr<Verdict> CheckMeaning(const Stage& stage, const Model& before,
                                       const Graph& after) const {
    Steps steps = EvalSteps(stage.schedule, progress_.age);
    if (stage.kind == Kind::kFuse && stage.purpose == FuseFor::kTraining) {
      // Only a training step shows a batch norm's momentum.
      steps = {steps.count + 1, [eval = steps, &stage](int64_t index) {
                 return index < eval.count ? eval.at(index) : stage.examples->At(0);
               }};
    }
    QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(before));
    return CompareRewrite(graph, after, PlainFactory(scenario_, kFollower), steps);
  }

  absl::Status CheckInt8(const Stage& stage, const Graph& graph, StageResult& result) const {
    const EngineFactory factory = PlainFactory(scenario_, kLeader);
    const TensorMap state = InitialState(graph, scenario_.seed);
    QP_ASSIGN_OR_RETURN(const auto fake, factory(graph, scenario_.seed));
    QP_ASSIGN_OR_RETURN(auto int8, MakeInt8Engine(graph, state, factory));
    QP_ASSIGN_OR_RETURN(Verdict verdict,
                        CompareInt8(graph, *fake, *int8, EvalSteps(stage.schedule, progress_.age)));
    result.checks.push_back(std::move(verdict));
    if (result.checks.back().outcome != Outcome::kAgree) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(int8, MakeInt8Engine(graph, state, factory));
    QP_ASSIGN_OR_RETURN(result.int8_accuracy, MeasureAccuracy(graph, *int8, Test()));
    return absl::OkStatus();
  }

  absl::Status Export(const Stage& stage, StageResult& result) const {
    QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(progress_.model));
    QP_ASSIGN_OR_RETURN(onnx::File file,
                        onnx::Export(graph, InitialState(graph, scenario_.seed), progress_.age));
    if (!options_.out.empty()) {
      result.exported = options_.out / stage.file;
      QP_RETURN_IF_ERROR(onnx::Write(file, result.exported));
      QP_ASSIGN_OR_RETURN(file, onnx::Read(result.exported));
    }
    QP_ASSIGN_OR_RETURN(Verdict check, CheckExport(graph, file, PlainFactory(scenario_, kFollower),
                                                   EvalSteps(stage.schedule, progress_.age)));
    result.checks.push_back(std::move(check));
    if (result.checks.back().outcome != Outcome::kAgree) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(const std::optional<double> classifies, TestAccuracy(progress_.model));
    if (!classifies) return absl::OkStatus();
    absl::StatusOr<std::optional<double>> accuracy = ImportedAccuracy(std::move(file));
    if (accuracy.ok()) {
      result.accuracy = *accuracy;
    } else {
      result.checks.back().Note(
          absl::StrCat("the file was not scored: ", accuracy.status().message()));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<double>> ImportedAccuracy(onnx::File file) const {
    QP_ASSIGN_OR_RETURN(Model model, onnx::Import(std::move(file), {.trains = false}));
    model.inputs.push_back(scenario_.model.inputs.back());
    model.loss = scenario_.model.loss;
    model.layers.push_back(
        {model.loss, ops::CrossEntropy{}, {model.output, model.inputs.back().name}});
    return TestAccuracy(model);
  }

  // Refuses files that are not ours, keeps other runs out of the folder, and leaves no earlier
  // run's verdict behind if this one fails. `first` is the stage that runs first.
  absl::Status ClaimFiles(size_t first) {
    const std::filesystem::path& out = options_.out;
    if (out.empty()) return absl::OkStatus();
    const Both<std::string> sides = EngineNames();
    std::error_code ignored;
    create_directories(out, ignored);
    QP_RETURN_IF_ERROR(CheckDumpPaths(out, sides));
    std::set<std::string> resumed;
    for (size_t index = 0; index < scenario_.stages.size(); ++index) {
      const Stage& stage = scenario_.stages[index];
      if (index < first || (index == first && resume_)) resumed.insert(stage.name);
      if (index >= first) QP_RETURN_IF_ERROR(CheckDumpPaths(out / stage.name, sides));
      if (stage.kind != Kind::kExport) continue;
      QP_RETURN_IF_ERROR(scenario_.CheckNotRead(out / stage.file));
      QP_RETURN_IF_ERROR(onnx::CheckWritable(out / stage.file));
    }
    for (const int side : {kFollower, kLeader}) {
      QP_ASSIGN_OR_RETURN(claims_[side],
                          DumpWriter::Create(DumpIn(out, sides[side]), options_.properties));
    }
    RemoveStaleFiles(out, sides, [&](const std::string& name) { return resumed.contains(name); });
    // The copies of the last stage's dumps must find the scenario's files from here.
    DumpProperties properties = experiment_.Properties();
    return MakePortable(properties, out);
  }

  absl::Status FillTopDumps() {
    if (options_.out.empty()) return absl::OkStatus();
    // Another run would take the follower's first, so that is let go last.
    for (const int side : {kLeader, kFollower}) {
      claims_[side].reset();
      const std::string name = EngineNames()[side];
      QP_RETURN_IF_ERROR(
          CopyDump(DumpIn(result_.stages.back().out, name), DumpIn(options_.out, name)));
    }
    return absl::OkStatus();
  }

  const Experiment& experiment_;
  const Scenario& scenario_;
  const CompareOptions& options_;
  const CheckpointFiles& files_;
  Progress progress_;
  std::optional<RunPoint> resume_;
  // The stage and the step that the checkpoint to be replaced has got to.
  size_t saved_stage_ = 0;
  int64_t saved_step_ = 0;
  Both<std::unique_ptr<DumpWriter>> claims_;
  RunResult result_;
};

}  // namespace

absl::StatusOr<RunResult> RunStages(const Experiment& experiment, const CompareOptions& options,
                                    const CheckpointFiles& files) {
  return Workflow(experiment, options, files).Run();
}

}  // namespace qparity
