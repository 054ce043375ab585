#include <iostream>

#include "cli/commands/commands.h"
#include "compare/judge/text/terminal.h"
#include "engine/core/text.h"
#include "harness/experiment.h"
#include "harness/stages.h"
#include "qparity/core.h"
#include "qparity/onnx.h"

namespace qparity::cli {
namespace {

// The state after `steps` steps on the static engine.
absl::StatusOr<TensorMap> Train(const Experiment& experiment, int64_t steps) {
  const Scenario& scenario = experiment.scenario;
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                      MakeSide(experiment.recipes[kLeader]).make(experiment.graph, scenario.seed));
  ProgressBar progress(scenario.name, steps);
  for (int64_t step = 0; step < steps; ++step) {
    QP_RETURN_IF_ERROR(
        At(absl::StrCat("step ", step), engine->RunStep(scenario.schedule->At(step), nullptr)));
    progress.Update(step + 1, "");
  }
  progress.Clear();
  return engine->ExportState();
}

absl::StatusOr<onnx::File> ExportTrained(Scenario scenario) {
  QP_ASSIGN_OR_RETURN(const Experiment experiment, Experiment::Create(std::move(scenario)));
  // Observers that move in eval steps must not learn from the test data.
  const int64_t steps = experiment.scenario.schedule->test_begin();
  QP_ASSIGN_OR_RETURN(const TensorMap state, Train(experiment, steps));
  return At(experiment.scenario.path.string(), onnx::Export(experiment.graph, state, steps));
}

absl::StatusOr<onnx::File> ExportStages(const Scenario& scenario) {
  QP_ASSIGN_OR_RETURN(const TrainedModel trained, TrainThroughStages(scenario));
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(trained.model));
  return At(scenario.path.string(),
            onnx::Export(graph, InitialState(graph, scenario.seed), trained.next_step));
}

absl::StatusOr<int> ExportScenario(const Arguments& arguments) {
  const std::string path = arguments.All("SCENARIO")[0];
  const std::string out = arguments.All("--out")[0];
  QP_RETURN_IF_ERROR(onnx::CheckWritable(out));
  const ScenarioOverrides overrides{arguments.Count("--steps"), arguments.Count("--seed"),
                                    arguments.Count("--bits")};
  QP_ASSIGN_OR_RETURN(Scenario scenario, LoadScenario(path, overrides));
  QP_RETURN_IF_ERROR(scenario.CheckNotRead(out));
  for (const std::string& note : scenario.notes) std::cout << "note: " << Printable(note) << "\n";
  const bool staged = !scenario.stages.empty();
  const std::string work = staged ? Counted(std::ssize(scenario.stages), "stage")
                                  : Counted(scenario.schedule->test_begin(), "step");
  QP_ASSIGN_OR_RETURN(const onnx::File file,
                      staged ? ExportStages(scenario) : ExportTrained(std::move(scenario)));
  QP_RETURN_IF_ERROR(onnx::Write(file, out));
  std::cout << "Wrote " << Printable(out) << " after " << work << " (opset " << file.opset << ", "
            << Counted(std::ssize(file.nodes), "node") << ")\n";
  return kAgree;
}

}  // namespace

Command ExportCommand() {
  return {
      .name = "export",
      .summary = "Train a scenario, then save the quantized inference model as ONNX",
      .details =
          "Trains on the static engine, without the test stage. The file has integer weights, "
          "QuantizeLinear and DequantizeLinear with frozen scales, and a free batch size. It "
          "appears whole or not at all, and replaces only an earlier export that the scenario "
          "does not read.",
      .parameters =
          {{.name = "SCENARIO", .help = "A scenario file", .takes = Takes::kPath, .required = true},
           {"--steps", "Run exactly this many steps", Takes::kCount, "N"},
           {"--seed", "Seed the weights, the data's order and dropout", Takes::kCount, "S"},
           {"--bits", "Set every quantizer's bit width", Takes::kCount, "B"},
           {.name = "--out",
            .help = "The ONNX file to write",
            .takes = Takes::kPath,
            .placeholder = "FILE",
            .required = true,
            .short_name = "-o"}},
      .examples = {{"qparity export fixtures/scenarios/lenet.toml -o lenet.onnx",
                    "Train for one epoch and save"}},
      .run = ExportScenario};
}

}  // namespace qparity::cli
