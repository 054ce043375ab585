#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "engine/core/write_files.h"

// Files that a command makes. It may replace one that it made before, and no other.
namespace qparity::cli {

// Fails if `path` holds anything without `mark` near its start. Call it before any long work.
absl::Status CheckReplaceable(const std::filesystem::path& path, absl::string_view mark);

// Makes the files' folders if need be. A failure leaves every earlier file as it was.
absl::Status WriteOutputs(const std::vector<FileBytes>& files);
absl::Status WriteOutput(const std::filesystem::path& path, absl::string_view text);

}  // namespace qparity::cli
