#include "engine/core/write_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "qparity/core.h"

namespace qparity {
namespace {

namespace fs = std::filesystem;

absl::Status CannotWrite(const fs::path& path, int error) {
  return BadInput("cannot write ", path.string(), " (", std::generic_category().message(error),
                  "); name another place");
}

absl::Status Put(const fs::path& path, absl::string_view bytes) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (file == nullptr) return CannotWrite(path, errno);
  const bool whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  const int cause = errno;
  const bool closed = std::fclose(file) == 0;
  return whole && closed ? absl::OkStatus() : CannotWrite(path, whole ? errno : cause);
}

// Else a power cut could leave the new name on a file whose bytes never reached the disk.
absl::Status Sync(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return CannotWrite(path, errno);
  const absl::Cleanup closer = [&] { close(file); };
  return fsync(file) == 0 ? absl::OkStatus() : CannotWrite(path, errno);
}

// Files that are written under hidden names beside their targets, and removed unless published.
class Drafts {
 public:
  ~Drafts() {
    std::error_code renamed;
    for (const Draft& draft : drafts_) fs::remove(draft.path, renamed);
  }

  absl::Status Add(const fs::path& path, const FileWriter& write) {
    static std::atomic<int> count = 0;
    std::error_code error;
    const fs::file_status earlier = fs::status(path, error);
    if (fs::exists(earlier) && !fs::is_regular_file(earlier)) return write(path);
    if (error == std::errc::too_many_symbolic_link_levels) return CannotWrite(path, error.value());
    // One by one, since the last may lead to a file that is yet to be made.
    fs::path target = fs::absolute(path, error);
    while (fs::is_symlink(target, error))
      target = target.parent_path() / fs::read_symlink(target, error);
    const fs::path draft =
        target.parent_path() / absl::StrCat(".qparity-draft-", getpid(), "-", count++);
    drafts_.push_back({draft, target});
    absl::Status status = write(draft);
    if (status.ok()) status = Sync(draft);
    // Some file systems keep no permissions.
    if (fs::exists(earlier)) fs::permissions(draft, earlier.permissions(), error);
    return {status.code(),
            absl::StrReplaceAll(status.message(), {{draft.string(), path.string()}})};
  }

  absl::Status Publish() const {
    for (const Draft& draft : drafts_) {
      if (std::rename(draft.path.c_str(), draft.target.c_str()) != 0) {
        return CannotWrite(draft.target, errno);
      }
      // Where a folder cannot be synced, a power cut may bring back the old file.
      Sync(draft.target.parent_path()).IgnoreError();
    }
    return absl::OkStatus();
  }

 private:
  struct Draft {
    fs::path path;
    fs::path target;
  };

  std::vector<Draft> drafts_;
};

}  // namespace

absl::Status WriteFiles(const std::vector<FileBytes>& files) {
  Drafts drafts;
  for (const FileBytes& file : files) {
    QP_RETURN_IF_ERROR(
        drafts.Add(file.path, [&](const fs::path& to) { return Put(to, file.bytes); }));
  }
  return drafts.Publish();
}

absl::Status WriteFileWith(const fs::path& path, const FileWriter& write) {
  Drafts drafts;
  QP_RETURN_IF_ERROR(drafts.Add(path, write));
  return drafts.Publish();
}

}  // namespace qparity
