#include <sched.h>

#include <atomic>
#include <csignal>
#include <optional>
#include <thread>

#include "absl/strings/str_format.h"
#include "cli/commands/commands.h"
#include "cli/commands/run_output.h"
#include "cli/commands/verdict_flags.h"
#include "compare/judge/text/terminal.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

std::atomic<bool> interrupted = false;

// The first signal ends the run after its step, with the dumps closed; a second one kills it.
void StopOnSignals() {
  for (const int number : {SIGINT, SIGTERM}) {
    std::signal(number, [](int received) {
      interrupted = true;
      std::signal(received, SIG_DFL);
    });
  }
}

// Those that this process may use, which in a container are often fewer than the machine's.
int64_t Cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1U, std::thread::hardware_concurrency());
}

absl::StatusOr<SuiteOptions> OptionsFrom(const Arguments& arguments) {
  constexpr int64_t kMostThreads = 1024;
  const int64_t threads = arguments.Count("--threads").value_or(std::min(Cores(), kMostThreads));
  if (threads < 1 || threads > kMostThreads) {
    return BadInput("--threads is ", threads, "; give a number from 1 to ", kMostThreads);
  }
  if (arguments.All("SCENARIO").size() > 1 &&
      (arguments.Text("--checkpoint") || arguments.Text("--resume"))) {
    return BadInput("--checkpoint and --resume are for one run; name a single scenario");
  }
  SuiteOptions options{.overrides = {arguments.Count("--steps"), arguments.Count("--seed"),
                                     arguments.Count("--bits")},
                       .fault = arguments.Text("--fault").value_or(""),
                       .compare = {.lockstep = arguments.Text("--mode") != "free",
                                   .keep_going = arguments.Has("--keep-going"),
                                   .out = arguments.Text("--out").value_or(""),
                                   .capture_all = arguments.Text("--capture") == "all"},
                       .baseline = arguments.Text("--baseline"),
                       .checkpoints = {arguments.Text("--checkpoint").value_or(""),
                                       arguments.Text("--resume").value_or("")},
                       .jobs = arguments.Count("--jobs").value_or(threads)};
  CompareOptions& compare = options.compare;
  compare.threads = static_cast<int>(threads);
  compare.audit_every = arguments.Count("--audit-every").value_or(compare.audit_every);
  QP_ASSIGN_OR_RETURN(compare.rules, RulesFrom(arguments));
  return options;
}

absl::StatusOr<int> RunScenarios(const Arguments& arguments) {
  const std::vector<std::string>& scenarios = arguments.All("SCENARIO");
  QP_RETURN_IF_ERROR(CheckCiFlags(arguments));
  absl::StatusOr<SuiteOptions> options = OptionsFrom(arguments);
  if (!options.ok()) return TellCiOfFailure(arguments, scenarios[0], options.status());
  ProgressBar progress(scenarios.size() == 1 ? std::filesystem::path(scenarios[0]).stem().string()
                                             : absl::StrCat(scenarios.size(), " scenarios"),
                       0);
  options->progress = [&](int64_t done, int64_t total, std::optional<float> loss) {
    progress.SetTotal(total);
    progress.Update(done, loss ? absl::StrFormat("loss %.3f", *loss) : "");
    return !interrupted;
  };
  StopOnSignals();
  const std::vector<SuiteEntry> entries = RunSuite(scenarios, *options);
  progress.Clear();
  return PrintSuite(arguments, entries);
}

}  // namespace

Command RunCommand() {
  return {
      .name = "run",
      .summary = "Train a scenario on both engines and give the verdict",
      .details =
          "Writes DIR/eager.h5 and DIR/static.h5. Exits with 0 if the engines agree, 1 if they "
          "diverge and 3 if the run allows no verdict. Several scenarios run in parallel, each in "
          "a folder of its name under --out and --baseline.",
      .parameters = WithRuleFlags(
          {{.name = "SCENARIO",
            .help = "One scenario file or more",
            .takes = Takes::kPath,
            .required = true,
            .repeated = true},
           {"--steps", "Run exactly this many steps, and no test stage", Takes::kCount, "N"},
           {"--seed", "Seed the weights, the data's order and dropout", Takes::kCount, "S"},
           {"--bits", "Set every quantizer's bit width", Takes::kCount, "B"},
           {"--mode",
            "lockstep starts every op from equal inputs; free lets the engines drift",
            Takes::kText,
            "MODE",
            {"lockstep", "free"}},
           {"--fault", "Plant one of `qparity faults`", Takes::kText, "NAME"},
           {"--capture",
            "all stores every tensor of every step",
            Takes::kText,
            "WHAT",
            {"default", "all"}},
           {"--out", "The folder for the dumps; runs/<scenario> by default", Takes::kPath, "DIR"},
           {"--keep-going", "Train on after the first divergence"},
           {"--audit-every",
            "Let the referee check every op in every Nth step (100); 0 switches it off",
            Takes::kCount, "N"},
           {"--baseline", "A saved dump or run folder that this run must reproduce", Takes::kPath,
            "PATH"},
           {"--checkpoint", "Save all state there, every 500 steps and when the run ends",
            Takes::kPath, "FILE"},
           {"--resume", "Go on from a checkpoint; --steps counts the steps before it too",
            Takes::kPath, "FILE"},
           {"--threads", "How many threads to use; one for each core by default", Takes::kCount,
            "N"},
           {"--jobs", "How many scenarios run at once; one for each thread by default",
            Takes::kCount, "N"},
           JUnitFlag(),
           JsonFlag()}),
      .examples = {{"qparity run fixtures/scenarios/lenet.toml --steps 200", "Check 200 steps"},
                   {"qparity run fixtures/scenarios/lenet.toml --fault is-test-ignored",
                    "See what a finding looks like"}},
      .run = RunScenarios};
}

}  // namespace qparity::cli
