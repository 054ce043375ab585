#include "engine/core/write_files.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "engine/core/status.h"

namespace qparity {
namespace {

namespace fs = std::filesystem;

struct Draft {
  fs::path path;
  fs::path target;
};

std::error_code Put(const fs::path& path, absl::string_view bytes, bool is_draft) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (file == nullptr) return {errno, std::generic_category()};
  const bool whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() &&
                     std::fflush(file) == 0 && (!is_draft || fsync(fileno(file)) == 0);
  const int cause = whole ? 0 : errno;
  const bool closed = std::fclose(file) == 0;
  return {whole && !closed ? errno : cause, std::generic_category()};
}

std::error_code Prepare(const FileBytes& file, std::vector<Draft>& drafts) {
  static std::atomic<int> count = 0;
  std::error_code error;
  const fs::file_status earlier = fs::status(file.path, error);
  if (fs::exists(earlier) && !fs::is_regular_file(earlier)) {
    return Put(file.path, file.bytes, /*is_draft=*/false);
  }
  const fs::path target = fs::weakly_canonical(file.path, error);
  if (error) return error;
  const fs::path draft = target.parent_path() / absl::StrCat(".qparity-", getpid(), "-", count++);
  drafts.push_back({draft, target});
  error = Put(draft, file.bytes, /*is_draft=*/true);
  // Some file systems keep no permissions.
  std::error_code ignored;
  if (fs::exists(earlier)) fs::permissions(draft, earlier.permissions(), ignored);
  return error;
}

absl::Status CannotWrite(const fs::path& path, const std::error_code& error) {
  return BadInput("cannot write ", path.string(), " (", error.message(), "); name another place");
}

}  // namespace

absl::Status WriteFiles(const std::vector<FileBytes>& files) {
  std::vector<Draft> drafts;
  const absl::Cleanup remove_drafts = [&] {
    std::error_code renamed;
    for (const Draft& draft : drafts) fs::remove(draft.path, renamed);
  };
  for (const FileBytes& file : files) {
    if (const std::error_code error = Prepare(file, drafts)) return CannotWrite(file.path, error);
  }
  for (const Draft& draft : drafts) {
    std::error_code error;
    fs::rename(draft.path, draft.target, error);
    if (error) return CannotWrite(draft.target, error);
  }
  return absl::OkStatus();
}

}  // namespace qparity
