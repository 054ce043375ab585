#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "compare/judge/text/terminal.h"
#include "compare/tools/debug/cursor.h"
#include "compare/tools/debug/selection.h"
#include "compare/tools/debug/values.h"

namespace qparity::debug {

using Words = std::vector<std::string>;

inline std::string First(const Words& words) { return words.empty() ? "" : words[0]; }

// What commands work on.
struct Workspace {
  Timeline& timeline;
  Terminal terminal;
  Cursor cursor{timeline};
  Triggers triggers = DefaultTriggers();
  int last_trigger = 0;
  // The last Frame::note that was shown.
  std::string noted;

  Frame& frame() const { return *cursor.frame(); }
};

// What a command says about itself. Dispatch, help and completion all follow from it.
struct Command {
  // What its words may be, besides `keywords`.
  enum class Names { kNone, kLayers, kTensors, kCommands };

  std::string name;
  Words aliases;
  // "[TENSOR] [N]"
  std::string arguments;
  size_t most_words = 0;
  std::string summary;
  std::string details;
  // Each a line and what it does.
  std::vector<std::pair<std::string, std::string>> examples;
  Names names = Names::kNone;
  Words keywords;
  // An empty line at a terminal runs it again.
  bool repeats = false;
  // Returns the text to print.
  std::function<absl::StatusOr<std::string>(Workspace&, const Words&)> run;
};

inline constexpr size_t kManyWords = 100;

// Each is defined in commands_<its kind>.cc.
std::vector<Command> MoveCommands();
std::vector<Command> BreakCommands();
std::vector<Command> LookCommands();
std::vector<Command> SurveyCommands();
std::vector<Command> ChangeCommands();

// The current stop, with its line of the op list.
std::string Here(Workspace& workspace);

// A tensor as a command names it: "fc1/weight[0, :4]". Empty stands for the current one.
struct Operand {
  Values values;
  Selection selection;
  bool sliced = false;
};
absl::StatusOr<Operand> ReadOperand(const Workspace& workspace, const std::string& word);

absl::StatusOr<int64_t> ReadCount(const std::string& word);

}  // namespace qparity::debug
