#include "cli/frame/parse.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

void Declare(const Parameter& parameter, CLI::App& app) {
  const std::string names =
      parameter.short_name.empty() ? parameter.name : parameter.short_name + "," + parameter.name;
  if (parameter.takes == Takes::kNothing) {
    app.add_flag(names)->disable_flag_override();
    return;
  }
  CLI::Option* option = app.add_option(names);
  if (!parameter.repeated) {
    option->take_last();
  } else if (parameter.positional()) {
    option->expected(1, -1)->allow_extra_args();
  } else {
    option->take_all();
  }
}

absl::Status RefuseExtra(const Command& command, const std::string& word) {
  if (!absl::StartsWith(word, "-")) {
    return BadInput("\"", word, "\" is one argument too many; remove it");
  }
  std::vector<std::string> flags = {"--help"};
  for (const Parameter& parameter : command.parameters) {
    if (!parameter.positional()) flags.push_back(parameter.name);
  }
  const std::string flag = word.substr(0, word.find('='));
  return BadInput("unknown option ", flag, "; ", Suggestion(flag, flags));
}

// Also respells a choice as it was declared.
absl::Status Check(const Parameter& parameter, std::string& value) {
  const auto refuse = [&](absl::string_view wanted) {
    return BadInput(parameter.name, " takes ", wanted, ", not \"", value, "\"");
  };
  int64_t count = 0;
  double number = 0;
  if (parameter.takes == Takes::kCount && !(absl::SimpleAtoi(value, &count) && count >= 0)) {
    return refuse("a whole number, 0 or more");
  }
  if (parameter.takes == Takes::kNumber &&
      !(absl::SimpleAtod(value, &number) && std::isfinite(number) && number >= 0)) {
    return refuse("a number, 0 or more");
  }
  if (parameter.takes == Takes::kPath && value.empty()) return refuse("a path");
  if (parameter.choices.empty()) return absl::OkStatus();
  for (const std::string& choice : parameter.choices) {
    if (!SameKeyword(choice, value)) continue;
    value = choice;
    return absl::OkStatus();
  }
  return BadInput(parameter.name, " cannot be \"", value, "\"; ",
                  Suggestion(value, parameter.choices));
}

}  // namespace

absl::StatusOr<Arguments> Parse(const Command& command, std::vector<std::string> words) {
  CLI::App app;
  app.set_help_flag();
  app.allow_extras();
  for (const Parameter& parameter : command.parameters) Declare(parameter, app);
  std::reverse(words.begin(), words.end());
  try {
    app.parse(words);
  } catch (const CLI::ParseError& error) {
    return BadInput(error.what());
  }
  for (const std::string& word : app.remaining()) {
    if (word != "--") return RefuseExtra(command, word);
  }

  Arguments::Values values;
  for (const Parameter& parameter : command.parameters) {
    std::vector<std::string>& given = values[parameter.name];
    given = app.get_option(parameter.name)->results();
    if (given.empty() && parameter.required) {
      return BadInput(parameter.name, " is missing: ", parameter.help);
    }
    for (std::string& value : given) QP_RETURN_IF_ERROR(Check(parameter, value));
  }
  return Arguments(std::move(values));
}

}  // namespace qparity::cli
