#include <iostream>

#include "cli/commands/commands.h"
#include "engine/core/text.h"
#include "harness/stages.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

absl::StatusOr<int> PrintPlan(const Arguments& arguments) {
  QP_ASSIGN_OR_RETURN(const Scenario scenario, LoadScenario(arguments.All("SCENARIO")[0]));
  QP_ASSIGN_OR_RETURN(const std::string text, PlanText(scenario));
  std::cout << (text.empty() ? "no stage fuses or quantizes a layer\n" : text);
  for (const std::string& note : scenario.notes) std::cout << "note: " << Printable(note) << "\n";
  return kAgree;
}

}  // namespace

Command PlanCommand() {
  return {
      .name = "plan",
      .summary = "Print what a scenario fuses and quantizes, what it does not, and why",
      .parameters = {{.name = "SCENARIO",
                      .help = "A scenario file",
                      .takes = Takes::kPath,
                      .required = true}},
      .examples = {{"qparity plan fixtures/scenarios/workflow.toml", "One list for each stage"}},
      .run = PrintPlan};
}

}  // namespace qparity::cli
