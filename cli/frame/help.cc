#include "cli/frame/help.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "compare/judge/text/terminal.h"

namespace qparity::cli {
namespace {

using Rows = std::vector<std::pair<std::string, std::string>>;

std::string Section(absl::string_view title, const Rows& rows, int width) {
  if (rows.empty()) return "";
  size_t widest = 0;
  for (const auto& row : rows) widest = std::max(widest, row.first.size());
  std::string text = absl::StrCat("\n", title, ":\n");
  for (const auto& [term, meaning] : rows) {
    const std::string gap(widest - term.size() + 2, ' ');
    absl::StrAppend(&text, "  ", term, gap, Wrap(meaning, width, static_cast<int>(widest) + 4),
                    "\n");
  }
  return text;
}

std::string Examples(const std::vector<Example>& examples) {
  std::string text = examples.empty() ? "" : "\nExamples:\n";
  for (const Example& example : examples) {
    absl::StrAppend(&text, "  # ", example.purpose, "\n  ", example.line, "\n");
  }
  return text;
}

std::string Spelling(const Parameter& parameter) {
  if (parameter.positional()) return parameter.name + (parameter.repeated ? "..." : "");
  if (parameter.takes == Takes::kNothing) return parameter.name;
  std::string value = parameter.placeholder;
  if (value.empty()) value = absl::StrJoin(parameter.choices, "|");
  return absl::StrCat(parameter.name, " ", value.empty() ? "VALUE" : value);
}

}  // namespace

std::string Usage(const Command& command) {
  std::string usage = "qparity " + command.name;
  bool has_options = false;
  for (const Parameter& parameter : command.parameters) {
    if (parameter.required) {
      absl::StrAppend(&usage, " ", Spelling(parameter));
    } else if (parameter.positional()) {
      absl::StrAppend(&usage, " [", Spelling(parameter), "]");
    } else {
      has_options = true;
    }
  }
  return has_options ? usage + " [options]" : usage;
}

std::string CommandHelp(const Command& command, int width) {
  Rows positionals;
  Rows flags;
  for (const Parameter& parameter : command.parameters) {
    const std::string brief = parameter.short_name.empty() ? "" : parameter.short_name + ", ";
    (parameter.positional() ? positionals : flags)
        .emplace_back(brief + Spelling(parameter), parameter.help);
  }
  flags.emplace_back("-h, --help", "Show this help");
  const std::string details = command.details.empty() ? "" : "\n\n" + command.details;
  return absl::StrCat(Wrap(command.summary + "." + details, width), "\n\nUsage: ", Usage(command),
                      "\n", Section("Arguments", positionals, width),
                      Section("Options", flags, width), Examples(command.examples));
}

std::string ProgramHelp(const std::vector<Command>& commands, int width) {
  Rows rows;
  for (const Command& command : commands) rows.emplace_back(command.name, command.summary);
  return absl::StrCat(
      Wrap("Trains one quantized model on an eager and a static-graph engine, and says whether "
           "they agree; if not, at which step, in which layer, which side is wrong and why.",
           width),
      "\n\nUsage: qparity COMMAND [options]\n", Section("Commands", rows, width),
      Section("Options",
              {{"-h, --help", "Show this help, or after a command, that command's"},
               {"--version", "Show the version"}},
              width),
      Examples({{"qparity init first.toml", "Write a starter scenario"},
                {"qparity run first.toml", "Train it on both engines and get the verdict"}}),
      "\nExit codes: 0 agree, 1 diverge, 2 bad usage or input, 3 inconclusive.\n");
}

}  // namespace qparity::cli
