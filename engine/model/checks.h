#pragma once

#include <string>

#include "absl/status/status.h"
#include "qparity/model.h"

// What a graph's parts must meet, whether it is built from a model or read from a dump.
namespace qparity {

absl::Status CheckNameLength(const std::string& name);
// Of a layer or an input.
absl::Status CheckName(const std::string& name);
absl::Status CheckInput(const ModelInput& input);

}  // namespace qparity
