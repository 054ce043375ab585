// An input is lines of commands, for a live run or, after a first line "# recorded", for its dumps.
#include <sstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "compare/tools/debug/session.h"
#include "harness/debug_target.h"
#include "qparity/core.h"
#include "tests/fuzz/target.h"
#include "tests/support/status.h"

namespace qparity::fuzz {
namespace {

namespace fs = std::filesystem;
using testing::Must;

constexpr char kRecorded[] = "# recorded\n";
constexpr size_t kMostLines = 40;

// `save` and `source` take paths, and only those below the current folder may pass.
bool LeavesTheFolder(std::string line) {
  std::erase_if(line, [](char letter) { return letter == '"' || letter == '\''; });
  for (size_t at = 0; at < line.size(); ++at) {
    if (line[at] == '/' && (at == 0 || !absl::ascii_isalnum(line[at - 1]))) return true;
  }
  return absl::StrContains(line, "..");
}

std::unique_ptr<debug::Timeline> OpenTimeline(bool recorded) {
  if (recorded) {
    auto recording = Must(debug::Recording::Open(TinyRun(), {}));
    std::unique_ptr<debug::Target> target = RecordedTarget(recording->dumps());
    return std::make_unique<debug::Timeline>(std::move(recording), std::move(target));
  }
  static const Experiment experiment =
      Must(Experiment::Create(Must(ParseScenario(TinyScenario(), "tiny.toml"))));
  return Must(debug::Timeline::Live(LiveTarget(experiment), {.steps = experiment.steps().count}));
}

absl::Status RunCommands(const std::string& input) {
  const testing::ScratchFolder folder;
  const absl::Cleanup go_back = [before = fs::current_path()] { fs::current_path(before); };
  fs::current_path(folder.path());
  std::ostringstream out;
  std::ostringstream errors;
  debug::Session session(OpenTimeline(input.starts_with(kRecorded)), {}, out, errors);
  Must(session.Open("tiny", std::nullopt, std::nullopt));
  Inputs lines = absl::StrSplit(input, '\n');
  lines.resize(std::min(lines.size(), kMostLines));
  for (const std::string& line : lines) {
    if (LeavesTheFolder(line)) continue;
    session.Complete(line);
    session.Execute(line, /*repeat=*/true);
    // What was saved must not be read as commands, which would escape the check above.
    for (const fs::path& saved : fs::directory_iterator(".")) fs::remove(saved);
  }
  return errors.str().empty() ? absl::OkStatus() : BadInput(errors.str());
}

// The examples in the debugger's own help, a command at a time.
Inputs Examples() {
  Inputs examples;
  for (const auto commands : {debug::MoveCommands, debug::BreakCommands, debug::LookCommands,
                              debug::SurveyCommands, debug::ChangeCommands}) {
    for (const debug::Command& command : commands()) {
      std::string& lines = examples.emplace_back();
      for (const auto& example : command.examples) {
        lines += absl::StrReplaceAll(example.first, {{"conv1", "fc1"}, {"fc3", "fc1"}}) + "\n";
      }
    }
  }
  return examples;
}

Inputs CommandSeeds() {
  Inputs seeds = {"help\nhelp watch\necho 'a b' # c\nsource absent\nquit\n", kRecorded};
  for (const std::string& lines : Examples()) {
    seeds.push_back("layer fc1\n" + lines);
    if (seeds.size() % 3 == 0) seeds.push_back(kRecorded + lines + "continue\n");
  }
  for (const char* change :
       {"pool/kernel = 1", "static pool/stride = 2", "optimizer/momentum = 0.9",
        "eager fc1.input_quant/bits = 2", "data/target[0] = 1"}) {
    seeds.push_back(absl::StrCat("set ", change, "\nnext 3\nwhy\ngoto probe\nundo\n"));
  }
  return seeds;
}

const Inputs& CommandWords() {
  static const Inputs words = [] {
    Inputs all = {"pool",
                  "fc1.input_quant/state",
                  "pool/padding",
                  "flat/axis",
                  "fc1/out_features",
                  "fc1/bias",
                  "fc1/weight.momentum",
                  "fc1.weight_quant",
                  "loss",
                  "level",
                  "[::2]",
                  "[-1]"};
    for (const std::string& lines : Examples()) {
      for (const absl::string_view word :
           absl::StrSplit(lines, absl::ByAnyChar(" \n"), absl::SkipEmpty())) {
        all.emplace_back(word);
      }
    }
    return all;
  }();
  return words;
}

// Adds an example, or changes what is there.
std::string MutateCommands(const std::string& input, std::mt19937& random) {
  static const Inputs examples = Examples();
  return random() % 4 == 0 ? input + Pick(examples, random)
                           : MutateText(input, CommandWords(), random);
}

}  // namespace

Target DebuggerTarget() { return {RunCommands, CommandSeeds, CommandWords(), MutateCommands}; }

}  // namespace qparity::fuzz
