#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace qparity::dump {

// A kill can cut a write short, but only at a multiple of this.
inline constexpr uint64_t kPageSize = 4096;

// Stretches of memory that lie end to end in the file. Whatever is given them uses them up.
using Pieces = absl::Span<iovec>;

inline iovec PieceOf(const void* bytes, size_t size) { return {const_cast<void*>(bytes), size}; }

// Also drops the empty pieces that are then in front.
void DropFront(Pieces& pieces, uint64_t bytes);

// What is replaced through a symbolic link is its target.
std::filesystem::path ThroughLinks(const std::filesystem::path& path);

// The bytes under a dump. Writes never seem to fail, as HDF5 does not survive that. Instead the
// first failure freezes the file, which leaves it just as a kill at that moment would.
class DiskFile {
 public:
  static absl::StatusOr<std::unique_ptr<DiskFile>> OpenToRead(const std::filesystem::path& path);
  // A locked, empty file under a hidden name. It is removed again unless it is published.
  static absl::StatusOr<std::unique_ptr<DiskFile>> CreateBeside(const std::filesystem::path& path);
  // The file at `path`, if nobody is writing it and it is `ours`.
  static absl::StatusOr<std::unique_ptr<DiskFile>> LockToReplace(const std::filesystem::path& path,
                                                                 bool (*ours)(DiskFile&));
  ~DiskFile();
  DiskFile(const DiskFile&) = delete;
  DiskFile& operator=(const DiskFile&) = delete;

  // Moves the file to `path`. What is there goes only if LockToReplace allows it.
  absl::Status Publish(const std::filesystem::path& path, bool (*ours)(DiskFile&));

  uint64_t size() const;
  // Gives zeros past the end. False if the system could not read.
  bool Read(uint64_t offset, uint64_t size, char* into);
  // What is `read_back` is kept in memory once the file is frozen.
  void Write(uint64_t offset, uint64_t size, const char* from, bool read_back);
  void GrowTo(uint64_t size);
  // These two pass by the pages that are held in memory.
  bool ReadPieces(uint64_t offset, Pieces into) const;
  void WritePieces(uint64_t offset, Pieces from);

  // Between these, changes to the first page gather in memory. They then land all or none.
  void HoldFirstPage() { Held(0); }
  void ReleaseFirstPage();

  // The failure that froze the file.
  const absl::Status& status() const { return status_; }

 private:
  using Page = std::array<char, kPageSize>;

  explicit DiskFile(int descriptor);
  bool TryLock();
  bool MayWriteUpTo(uint64_t end);
  void WriteThrough(uint64_t offset, uint64_t size, const char* from);
  void Freeze(int error);
  Page& Held(uint64_t page);

  int descriptor_;
  pid_t owner_;
  std::filesystem::path hidden_path_;
  std::map<uint64_t, Page> held_;
  absl::Status status_;
};

}  // namespace qparity::dump
