#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace qparity {

struct FileBytes {
  std::filesystem::path path;
  absl::string_view bytes;
};

// Replaces no file until all are written whole, so a full disk leaves the earlier ones and no
// draft. Links are followed, and a pipe or a device is written as it is.
absl::Status WriteFiles(const std::vector<FileBytes>& files);

// The same for one file that `write` makes at the path that it is given, where there is none yet.
using FileWriter = std::function<absl::Status(const std::filesystem::path&)>;
absl::Status WriteFileWith(const std::filesystem::path& path, const FileWriter& write);

}  // namespace qparity
