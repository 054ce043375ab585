#include "harness/experiment.h"

#include <sys/utsname.h>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "compare/judge/diff/opened_dump.h"
#include "engine/model/graph_json.h"
#include "fixtures/faults/catalogue.h"
#include "qparity/core.h"

namespace qparity {
namespace {

std::string Machine() {
  utsname system{};
  uname(&system);
  return absl::StrCat(system.sysname, " ", system.machine, "; compiler ", __VERSION__, "; ",
                      KernelEnvironment());
}

template <typename Number>
std::optional<Number> NumberOf(const DumpProperties& properties, const char* name) {
  Number number = 0;
  if (!absl::SimpleAtoi(TextOf(properties, name), &number)) return std::nullopt;
  return number;
}

absl::Status MakeRecipes(Experiment& experiment) {
  experiment.recipes = RecipesOf(experiment.scenario);
  // Stages plant a fault one by one.
  if (experiment.fault.empty() || !experiment.scenario.stages.empty()) return absl::OkStatus();
  return Plant(experiment.fault, experiment.graph, experiment.steps(), experiment.recipes,
               &experiment.fault_layer);
}

// Makes the scenario one without stages, which runs the steps of this one.
void Narrow(Scenario& scenario, Stage stage) {
  scenario.optimizer = stage.optimizer;
  scenario.schedule = std::move(stage.schedule);
  scenario.stages.clear();
  // The workflow gives them once, not for each stage.
  scenario.notes.clear();
  scenario.fault.clear();
}

absl::StatusOr<Experiment> RecordedStage(Scenario scenario, const DumpProperties& properties,
                                         const TensorMap& start) {
  const std::string name = TextOf(properties, "stage");
  const auto stage = std::find_if(scenario.stages.begin(), scenario.stages.end(),
                                  [&](const Stage& each) { return each.name == name; });
  if (stage == scenario.stages.end()) return BadInput("its scenario has no stage ", name);
  Narrow(scenario, *stage);
  Experiment experiment{std::move(scenario), TextOf(properties, "fault")};
  experiment.stage = name;
  QP_ASSIGN_OR_RETURN(experiment.graph, GraphFromJson(TextOf(properties, "stage_graph")));
  for (Variable& variable : experiment.graph.variables) {
    const auto found = start.find(variable.key);
    if (found == start.end() || found->second.shape() != variable.shape) {
      return BadInput("it is of stage ", name, ", which only its recorded state can start; ",
                      "that lacks ", variable.key);
    }
    if (variable.initializer.kind == Initializer::Kind::kGiven) {
      variable.initializer.given = found->second;
    }
  }
  QP_RETURN_IF_ERROR(MakeRecipes(experiment));
  return experiment;
}

}  // namespace

absl::StatusOr<Experiment> Experiment::Create(Scenario scenario, const std::string& given) {
  const std::string fault = given.empty() ? scenario.fault : given;
  Experiment experiment{std::move(scenario), fault};
  QP_ASSIGN_OR_RETURN(experiment.graph,
                      At(experiment.scenario.path.string(),
                         BuildGraph(experiment.scenario.model, experiment.scenario.optimizer)));
  QP_RETURN_IF_ERROR(MakeRecipes(experiment));
  return experiment;
}

absl::StatusOr<Experiment> Experiment::FromProperties(const DumpProperties& properties,
                                                      const TensorMap& start) {
  if (!properties.contains("scenario")) return BadInput("it names no scenario to replay");
  const ScenarioOverrides overrides{.steps = NumberOf<int64_t>(properties, "steps"),
                                    .seed = NumberOf<uint64_t>(properties, "seed"),
                                    .bits = NumberOf<int64_t>(properties, "bits")};
  QP_ASSIGN_OR_RETURN(Scenario scenario,
                      ParseScenario(TextOf(properties, "scenario"),
                                    TextOf(properties, "scenario_path"), overrides));
  if (!scenario.stages.empty()) return RecordedStage(std::move(scenario), properties, start);
  return Create(std::move(scenario), TextOf(properties, "fault"));
}

absl::StatusOr<Experiment> Experiment::ForStage(Scenario scenario, size_t index, Model model,
                                                const std::string& fault) {
  std::string name = scenario.stages.at(index).name;
  const auto computes = [](const Stage& stage) {
    return stage.kind == Stage::Kind::kTrain || stage.kind == Stage::Kind::kCalibrate;
  };
  const auto own = scenario.stages.begin() + static_cast<std::ptrdiff_t>(index);
  const bool computed =
      own->kind == Stage::Kind::kCalibrate || std::any_of(scenario.stages.begin(), own, computes);
  Narrow(scenario, *own);
  scenario.model = std::move(model);
  QP_ASSIGN_OR_RETURN(Experiment experiment, Create(std::move(scenario), fault));
  experiment.stage = std::move(name);
  experiment.computed_start = computed;
  return experiment;
}

DumpProperties Experiment::Properties() const {
  std::error_code ignored;
  DumpProperties properties = {
      {"scenario", scenario.text},
      {"scenario_path", std::filesystem::absolute(scenario.path, ignored).string()},
      {"seed", absl::StrCat(scenario.seed)},
      {"machine", Machine()}};
  if (scenario.overrides.steps) properties["steps"] = absl::StrCat(*scenario.overrides.steps);
  if (scenario.overrides.bits) properties["bits"] = absl::StrCat(*scenario.overrides.bits);
  if (!fault.empty()) properties["fault"] = fault;
  if (!fault_layer.empty()) properties["fault_layer"] = fault_layer;
  if (!stage.empty()) {
    properties["stage"] = stage;
    if (computed_start) properties[kComputedStartProperty] = "true";
    properties["stage_graph"] = GraphToJson(graph);
  }
  return properties;
}

Steps Experiment::steps() const {
  return {scenario.schedule->steps(),
          [schedule = scenario.schedule](int64_t step) { return schedule->At(step); }};
}

}  // namespace qparity
