#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "qparity/compare.h"

// Dumps and reports travel, and must not tell where they were made.
namespace qparity {

// Makes each absolute path in `text` relative to the working folder, or else cuts it down to its
// last name. A layer such as "/conv1/Conv" stays, since there is no such folder.
std::string WithoutLocalPaths(absl::string_view text);
Verdict WithoutLocalPaths(Verdict verdict);

}  // namespace qparity
