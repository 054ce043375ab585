#include "cli/frame/dispatch.h"

#include <algorithm>
#include <exception>
#include <iostream>
#include <new>
#include <nlohmann/json.hpp>

#include "absl/strings/str_split.h"
#include "cli/frame/help.h"
#include "cli/frame/parse.h"
#include "compare/judge/text/terminal.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

bool HasFlag(const std::vector<std::string>& words, const std::string& flag) {
  const auto end = std::find(words.begin(), words.end(), "--");
  return std::find(words.begin(), end, flag) != end;
}

absl::StatusOr<const Command*> Find(const std::vector<Command>& commands, const std::string& name) {
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (command.name == name) return &command;
    names.push_back(command.name);
  }
  return BadInput("unknown command \"", name, "\"; ", Suggestion(name, names));
}

int Show(const std::string& text) {
  std::cout << text;
  return kAgree;
}

absl::StatusOr<int> Run(const std::vector<Command>& commands, std::vector<std::string> words,
                        const BadUsage& on_bad_usage) {
  const int width = Terminal::Output().width;
  if (words.empty()) {
    std::cerr << ProgramHelp(commands, Terminal::Errors().width);
    return kBadInput;
  }
  if (words.front() == "--version") return Show("qparity " QPARITY_VERSION "\n");
  if (words.front() == "help" || words.front() == "--help" || words.front() == "-h") {
    if (words.size() == 1) return Show(ProgramHelp(commands, width));
    words = {words[1], "--help"};
  }
  const absl::StatusOr<const Command*> found = Find(commands, words.front());
  if (!found.ok()) return on_bad_usage(words, found.status());
  const Command* command = *found;
  words.erase(words.begin());
  if (HasFlag(words, "--help") || HasFlag(words, "-h")) return Show(CommandHelp(*command, width));

  const absl::StatusOr<Arguments> arguments = Parse(*command, words);
  if (!arguments.ok()) {
    return on_bad_usage(words, BadInput(arguments.status().message(), "\nUsage: ", Usage(*command),
                                        "\nSee qparity ", command->name, " --help."));
  }
  return command->run(*arguments);
}

absl::StatusOr<int> RunCaught(const std::vector<Command>& commands,
                              const std::vector<std::string>& words, const BadUsage& on_bad_usage) {
  try {
    return Run(commands, words, on_bad_usage);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory; use a smaller model or batch");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

void PrintError(const absl::Status& status, bool as_json) {
  std::cerr << Terminal::Errors().Paint(Style::kBad, "error:") << " ";
  for (const absl::string_view line : absl::StrSplit(status.message(), '\n')) {
    std::cerr << Printable(line) << "\n";
  }
  if (!as_json) return;
  const nlohmann::json error = {{"error", std::string(status.message())}};
  std::cout << error.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << "\n";
}

}  // namespace

int Dispatch(const std::vector<Command>& commands, const std::vector<std::string>& words,
             const BadUsage& on_bad_usage) {
  absl::StatusOr<int> code = RunCaught(commands, words, on_bad_usage);
  if (code.ok() && !std::cout.flush()) code = BadInput("cannot write to standard output");
  if (code.ok()) return *code;
  PrintError(code.status(), HasFlag(words, "--json"));
  return kBadInput;
}

}  // namespace qparity::cli
