#pragma once

#include <filesystem>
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

}  // namespace qparity
