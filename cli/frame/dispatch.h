#pragma once

#include <string>
#include <vector>

#include "cli/frame/command.h"

namespace qparity::cli {

// Is given the words that no command could take, and why. Returns the error to print.
using BadUsage = std::function<absl::Status(const std::vector<std::string>&, const absl::Status&)>;

// Runs the command that `words` name, prints any error, and returns the exit code.
int Dispatch(const std::vector<Command>& commands, const std::vector<std::string>& words,
             const BadUsage& on_bad_usage);

}  // namespace qparity::cli
