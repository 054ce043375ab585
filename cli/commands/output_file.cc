#include "cli/commands/output_file.h"

#include <fstream>

#include "absl/strings/match.h"
#include "qparity/core.h"

namespace qparity::cli {

namespace fs = std::filesystem;

absl::Status CheckReplaceable(const fs::path& path, absl::string_view mark) {
  constexpr std::streamsize kStart = 512;
  std::error_code error;
  if (!path.has_filename()) return BadInput("-o needs a file's name, not \"", path.string(), "\"");
  if (!fs::exists(path, error)) return absl::OkStatus();
  if (!fs::is_regular_file(path, error)) {
    return BadInput(path.string(), " is not a file; name one");
  }
  std::string start(kStart, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), kStart);
  if (fs::is_empty(path, error) || absl::StrContains(start, mark)) return absl::OkStatus();
  return BadInput(path.string(),
                  " exists, and this command did not write it; remove it, or name another file");
}

absl::Status WriteOutputs(const std::vector<FileBytes>& files) {
  // If a folder cannot be made, writing says why.
  std::error_code ignored;
  for (const FileBytes& file : files) fs::create_directories(file.path.parent_path(), ignored);
  return WriteFiles(files);
}

absl::Status WriteOutput(const fs::path& path, absl::string_view text) {
  return WriteOutputs({{path, text}});
}

}  // namespace qparity::cli
