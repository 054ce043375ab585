#include <iostream>

#include "cli/commands/commands.h"
#include "harness/experiment.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

absl::StatusOr<int> PrintOps(const Arguments& arguments) {
  QP_ASSIGN_OR_RETURN(Scenario scenario, LoadScenario(arguments.All("SCENARIO")[0]));
  QP_ASSIGN_OR_RETURN(Experiment experiment, Experiment::Create(std::move(scenario)));
  Recipe& recipe = experiment.recipes[kLeader];
  for (const std::string& pass : arguments.All("--no-pass")) {
    recipe.settings.disabled_passes.push_back(pass);
  }
  const int64_t batch_size = experiment.steps().at(0).batch.begin()->second.shape().at(0);
  const Mode mode = arguments.Has("--eval") ? Mode::kEval : Mode::kTrain;
  QP_ASSIGN_OR_RETURN(const compiled::Listing listing,
                      ListOps(recipe, experiment.graph, mode, batch_size));
  std::cout << listing.Text();
  return kAgree;
}

Parameter NoPassFlag() {
  Parameter flag{.name = "--no-pass",
                 .help = "Switch off a pass of the static engine's compiler",
                 .takes = Takes::kText,
                 .placeholder = "PASS",
                 .choices = compiled::PassNames(),
                 .repeated = true};
  flag.choices.emplace_back("all");
  return flag;
}

}  // namespace

Command OpsCommand() {
  return {.name = "ops",
          .summary = "Print the op list that the static engine runs",
          .parameters = {{.name = "SCENARIO",
                          .help = "A scenario file",
                          .takes = Takes::kPath,
                          .required = true},
                         {"--eval", "Show an eval step's list in place of a training step's"},
                         NoPassFlag()},
          .examples = {{"qparity ops fixtures/scenarios/lenet.toml --no-pass all",
                        "The list as lowered"}},
          .run = PrintOps};
}

}  // namespace qparity::cli
