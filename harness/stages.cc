#include "harness/stages.h"

#include <utility>

#include "qparity/compare.h"
#include "qparity/core.h"
#include "qparity/rewrite.h"
#include "qparity/scenario.h"

namespace qparity {
namespace {

using Kind = Stage::Kind;
using stages::PlainFactory;
using stages::Progress;

absl::StatusOr<PreparedModel> Quantize(const Scenario& scenario, const Stage& stage,
                                       const Progress& progress) {
  if (stage.kind == Kind::kPrepare) return scenario.prepare(progress.model);
  if (stage.kind == Kind::kConvert) return Convert(progress.model, progress.age);
  if (stage.kind == Kind::kDynamic) return QuantizeDynamically(progress.model, stage.selection);
  return QuantizeStatically(
      progress.model, stage.selection, stage.method, PlainFactory(scenario, kLeader),
      {stage.examples->steps(), [&](int64_t index) { return stage.examples->At(index).batch; }});
}

// On the static engine alone.
absl::Status Train(const Scenario& scenario, const Stage& stage, const Steps& steps,
                   Progress& progress) {
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(progress.model, stage.optimizer));
  QP_ASSIGN_OR_RETURN(const auto engine, PlainFactory(scenario, kLeader)(graph, scenario.seed));
  for (int64_t index = 0; index < steps.count; ++index) {
    QP_RETURN_IF_ERROR(At(stage.place, engine->RunStep(steps.at(index), nullptr)));
  }
  progress.age = stage.schedule->steps();
  QP_ASSIGN_OR_RETURN(progress.model, WithState(std::move(progress.model), engine->ExportState()));
  return absl::OkStatus();
}

}  // namespace

namespace stages {

EngineFactory PlainFactory(const Scenario& scenario, int side) {
  return MakeSide(RecipesOf(scenario)[side]).make;
}

absl::StatusOr<Progress> Start(const Scenario& scenario) {
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(scenario.model));
  QP_ASSIGN_OR_RETURN(Model model, WithState(scenario.model, InitialState(graph, scenario.seed)));
  return Progress{std::move(model)};
}

absl::Status Rewrite(const Scenario& scenario, const Stage& stage, Progress& progress) {
  progress.decisions.clear();
  if (stage.kind == Kind::kFuse) {
    QP_ASSIGN_OR_RETURN(FusedModel fused, At(stage.place, Fuse(progress.model, stage.purpose)));
    progress.model = std::move(fused.model);
    progress.decisions =
        fused.decisions.empty() ? "nothing to fuse\n" : FusionsText(fused.decisions);
  } else if (stage.kind != Kind::kTrain && stage.kind != Kind::kExport) {
    QP_ASSIGN_OR_RETURN(PreparedModel prepared,
                        At(stage.place, Quantize(scenario, stage, progress)));
    progress.model = std::move(prepared.model);
    progress.decisions = DecisionsText(prepared.decisions);
  }
  return absl::OkStatus();
}

absl::Status Rehearse(const Scenario& scenario, Stage stage, Progress& progress) {
  stage.method = Calibration::kMinMax;
  QP_RETURN_IF_ERROR(Rewrite(scenario, stage, progress));
  if (stage.kind != Kind::kTrain) return absl::OkStatus();
  Step last = stage.examples->At(0);
  last.context.step = stage.schedule->steps() - 1;
  return Train(scenario, stage, {1, [&](int64_t /*index*/) { return last; }}, progress);
}

}  // namespace stages

absl::StatusOr<TrainedModel> TrainThroughStages(const Scenario& scenario) {
  QP_ASSIGN_OR_RETURN(Progress progress, stages::Start(scenario));
  for (const Stage& stage : scenario.stages) {
    QP_RETURN_IF_ERROR(stages::Rewrite(scenario, stage, progress));
    if (stage.kind != Kind::kTrain) continue;
    const Steps steps = {stage.schedule->steps(), [&](int64_t i) { return stage.schedule->At(i); }};
    QP_RETURN_IF_ERROR(Train(scenario, stage, steps, progress));
  }
  return TrainedModel{std::move(progress.model), progress.age};
}

absl::StatusOr<std::string> PlanText(const Scenario& scenario) {
  std::string text = FusionsText(scenario.fusions) + DecisionsText(scenario.decisions);
  if (scenario.stages.empty()) return text;
  QP_ASSIGN_OR_RETURN(Progress progress, stages::Start(scenario));
  for (const Stage& stage : scenario.stages) {
    QP_RETURN_IF_ERROR(stages::Rehearse(scenario, stage, progress));
    if (progress.decisions.empty()) continue;
    absl::StrAppend(&text, text.empty() ? "" : "\n", "stage ", stage.name, "\n",
                    progress.decisions);
  }
  return text;
}

}  // namespace qparity
