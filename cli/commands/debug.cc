#include <unistd.h>

#include <csignal>
#include <iostream>

#include "cli/commands/commands.h"
#include "cli/commands/verdict_flags.h"
#include "cli/frame/line_editor.h"
#include "compare/tools/debug/session.h"
#include "engine/core/text.h"
#include "harness/debug_target.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

using TimelinePtr = std::unique_ptr<debug::Timeline>;

absl::StatusOr<TimelinePtr> OpenScenario(const Arguments& arguments, const std::string& path,
                                         const Rules& rules) {
  if (path.ends_with(".h5")) {
    return BadInput(path, " is one dump; name the folder that holds both of the run's");
  }
  const ScenarioOverrides overrides{arguments.Count("--steps"), arguments.Count("--seed"),
                                    arguments.Count("--bits")};
  QP_ASSIGN_OR_RETURN(Scenario scenario, LoadScenario(path, overrides));
  if (!scenario.stages.empty()) {
    return BadInput(path, " has stages; run it, then debug the folder of a stage");
  }
  QP_ASSIGN_OR_RETURN(
      Experiment experiment,
      Experiment::Create(std::move(scenario), arguments.Text("--fault").value_or("")));
  debug::Timeline::LiveRun run{experiment.steps().count, experiment.scenario.seed,
                               arguments.Text("--mode") != "free", experiment.scenario.rules};
  run.rules.Append(rules);
  return debug::Timeline::Live(LiveTarget(std::move(experiment)), run);
}

absl::StatusOr<TimelinePtr> OpenFolder(const Arguments& arguments, const std::string& path,
                                       const Rules& rules) {
  for (const char* flag : {"--fault", "--seed", "--bits", "--steps", "--mode"}) {
    if (arguments.Has(flag)) return BadInput(flag, " is for a scenario; a folder holds a past run");
  }
  QP_ASSIGN_OR_RETURN(std::unique_ptr<debug::Recording> recording,
                      debug::Recording::Open(path, rules));
  std::unique_ptr<debug::Target> target = RecordedTarget(recording->dumps());
  return std::make_unique<debug::Timeline>(std::move(recording), std::move(target));
}

void Converse(debug::Session& session) {
  if (isatty(STDOUT_FILENO) == 0) {
    for (std::string line; !session.ended() && std::getline(std::cin, line);) session.Execute(line);
    return;
  }
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { debug::interrupted = true; };
  sigaction(SIGINT, &action, nullptr);
  LineEditor editor("(qparity) ", [&](const std::string& line) { return session.Complete(line); });
  while (!session.ended()) {
    const std::optional<std::string> line = editor.Read();
    if (!line) return;
    session.Resize(Terminal::Output().width);
    session.Execute(*line, /*repeat=*/true);
  }
}

absl::StatusOr<int> RunSession(const Arguments& arguments) {
  const std::string& path = arguments.All("RUN")[0];
  QP_ASSIGN_OR_RETURN(const Rules rules, RulesFrom(arguments));
  std::error_code ignored;
  QP_ASSIGN_OR_RETURN(TimelinePtr timeline, std::filesystem::is_directory(path, ignored)
                                                ? OpenFolder(arguments, path, rules)
                                                : OpenScenario(arguments, path, rules));
  debug::Session session(std::move(timeline), Terminal::Output(), std::cout, std::cerr);
  QP_RETURN_IF_ERROR(session.Open(path, arguments.Count("--step"), arguments.Text("--layer")));
  for (const std::string& file : arguments.All("--commands"))
    QP_RETURN_IF_ERROR(session.Source(file));
  if (isatty(STDIN_FILENO) != 0) {
    Converse(session);
  } else {
    QP_RETURN_IF_ERROR(session.RunScript(std::cin, "<stdin>"));
  }
  return session.script_failed() ? kBadInput : kAgree;
}

absl::StatusOr<int> Debug(const Arguments& arguments) {
  absl::StatusOr<int> code = RunSession(arguments);
  if (!absl::IsUnavailable(code.status())) return code;
  std::cerr << "INCONCLUSIVE: " << Printable(code.status().message()) << "\n";
  return kInconclusive;
}

}  // namespace

Command DebugCommand() {
  return {
      .name = "debug",
      .summary = "Step through a layer on both sides, next to the referee",
      .details =
          "A folder opens at its first divergence, and a scenario at step 0. Commands come from "
          "the terminal or from standard input; `help` lists them. Exits with 2 if a command "
          "in a script failed, and with 3 if the step to open can be neither read nor replayed.",
      .parameters = WithRuleFlags(
          {{.name = "RUN",
            .help = "A run's folder, or a scenario file to run live",
            .takes = Takes::kPath,
            .required = true},
           {"--layer", "Open at this layer, and step within it and its quantizers", Takes::kText,
            "L"},
           {"--step", "Open at this step", Takes::kCount, "N"},
           {.name = "--commands",
            .help = "Run the commands in this file first",
            .takes = Takes::kPath,
            .placeholder = "FILE",
            .repeated = true,
            .short_name = "-x"},
           {"--fault", "Live: plant one of `qparity faults`", Takes::kText, "NAME"},
           {"--seed", "Live: seed the weights, the data's order and dropout", Takes::kCount, "S"},
           {"--bits", "Live: set every quantizer's bit width", Takes::kCount, "B"},
           {"--steps", "Live: end the run after this many steps", Takes::kCount, "N"},
           {"--mode",
            "Live: lockstep, or free to let the engines drift",
            Takes::kText,
            "MODE",
            {"lockstep", "free"}}}),
      .examples = {{"qparity debug runs/lenet", "Open a failed run at its first divergence"},
                   {"qparity debug fixtures/scenarios/lenet.toml --layer fc1 --step 3",
                    "Step through one layer, live"},
                   {"echo why | qparity debug runs/lenet", "Ask one question"}},
      .run = Debug};
}

}  // namespace qparity::cli
