#pragma once

#include <vector>

#include "cli/frame/command.h"
#include "harness/suite.h"

namespace qparity::cli {

// Prints what `run` found in the forms asked for, and returns the exit code.
absl::StatusOr<int> PrintSuite(const Arguments& arguments, const std::vector<SuiteEntry>& entries);

}  // namespace qparity::cli
