#include "compare/storage/dump/disk_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "qparity/core.h"

namespace qparity::dump {
namespace {

std::string Reason(int error) { return std::generic_category().message(error); }

// Not flock, which HDF5 takes for itself: readers such as h5py would be shut out.
bool SetLock(int descriptor, short type) {
  struct flock lock = {.l_type = type, .l_whence = SEEK_SET};
  return fcntl(descriptor, F_OFD_SETLK, &lock) == 0;
}

bool RenameUnlessTaken(const char* from, const char* to) {
  if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0) return true;
  // Network file systems lack that call, but have hard links.
  if (errno == EEXIST || link(from, to) != 0) return false;
  unlink(from);
  return true;
}

bool IsAt(int descriptor, const char* path) {
  struct stat opened = {};
  struct stat named = {};
  return fstat(descriptor, &opened) == 0 && stat(path, &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

int CountForOneCall(Pieces pieces) { return std::min<size_t>(pieces.size(), IOV_MAX); }

}  // namespace

void DropFront(Pieces& pieces, uint64_t bytes) {
  for (; !pieces.empty() && pieces[0].iov_len <= bytes; pieces.remove_prefix(1)) {
    bytes -= pieces[0].iov_len;
  }
  if (pieces.empty()) return;
  pieces[0] = {static_cast<char*>(pieces[0].iov_base) + bytes, pieces[0].iov_len - bytes};
}

std::filesystem::path ThroughLinks(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path target = std::filesystem::weakly_canonical(path, error);
  return error ? path : target;
}

DiskFile::DiskFile(int descriptor) : descriptor_(descriptor), owner_(getpid()) {}

DiskFile::~DiskFile() {
  if (getpid() == owner_) {
    if (!hidden_path_.empty()) unlink(hidden_path_.c_str());
    // A forked child would keep the lock alive.
    SetLock(descriptor_, F_UNLCK);
  }
  close(descriptor_);
}

absl::StatusOr<std::unique_ptr<DiskFile>> DiskFile::OpenToRead(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const int error = errno;
    return absl::Status(
        error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
        absl::StrCat("cannot open it: ", Reason(error)));
  }
  std::unique_ptr<DiskFile> file(new DiskFile(descriptor));
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) {
    return BadInput("it is not a file; name a dump, such as eager.h5 in a run's folder");
  }
  return file;
}

absl::StatusOr<std::unique_ptr<DiskFile>> DiskFile::CreateBeside(
    const std::filesystem::path& path) {
  static std::atomic<int> serial = 0;
  while (true) {
    const std::filesystem::path hidden =
        path.parent_path() / absl::StrCat(".qparity-", getpid(), "-", serial++);
    const int descriptor = open(hidden.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0 && errno == EEXIST) continue;
    if (descriptor < 0) return BadInput("cannot create a file in its folder: ", Reason(errno));
    std::unique_ptr<DiskFile> file(new DiskFile(descriptor));
    file->hidden_path_ = hidden;
    file->TryLock();
    return file;
  }
}

// A file system without locks does not stop us: a second writer then takes the name, and the
// first goes on in a file of its own.
bool DiskFile::TryLock() {
  return SetLock(descriptor_, F_WRLCK) || (errno != EAGAIN && errno != EACCES);
}

absl::StatusOr<std::unique_ptr<DiskFile>> DiskFile::LockToReplace(const std::filesystem::path& path,
                                                                  bool (*ours)(DiskFile&)) {
  const absl::Status foreign = absl::AlreadyExistsError(
      "it exists and is not a readable qparity dump, so it is kept; remove it or choose another "
      "path");
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return foreign;
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return BadInput("cannot replace it: ", Reason(errno));
  std::unique_ptr<DiskFile> old(new DiskFile(descriptor));
  if (!old->TryLock() || !IsAt(descriptor, path.c_str())) {
    return absl::FailedPreconditionError(
        "another run is writing this dump; wait for it or choose another path");
  }
  if (!ours(*old)) return foreign;
  return old;
}

absl::Status DiskFile::Publish(const std::filesystem::path& path, bool (*ours)(DiskFile&)) {
  if (!RenameUnlessTaken(hidden_path_.c_str(), path.c_str())) {
    if (errno != EEXIST) return BadInput("cannot create it: ", Reason(errno));
    QP_ASSIGN_OR_RETURN(const std::unique_ptr<DiskFile> old, LockToReplace(path, ours));
    if (rename(hidden_path_.c_str(), path.c_str()) != 0) {
      return BadInput("cannot replace it: ", Reason(errno));
    }
  }
  hidden_path_.clear();
  return absl::OkStatus();
}

uint64_t DiskFile::size() const {
  struct stat info = {};
  return fstat(descriptor_, &info) == 0 ? info.st_size : 0;
}

bool DiskFile::Read(uint64_t offset, uint64_t size, char* into) {
  iovec piece = {into, size};
  if (!ReadPieces(offset, {&piece, 1})) return false;
  for (auto page = held_.lower_bound(offset / kPageSize);
       page != held_.end() && page->first * kPageSize < offset + size; ++page) {
    const uint64_t begin = std::max(offset, page->first * kPageSize);
    const uint64_t end = std::min(offset + size, (page->first + 1) * kPageSize);
    std::copy_n(page->second.data() + begin % kPageSize, end - begin, into + (begin - offset));
  }
  return true;
}

void DiskFile::Write(uint64_t offset, uint64_t size, const char* from, bool read_back) {
  const uint64_t held = held_.contains(0) && offset < kPageSize ? kPageSize - offset : 0;
  if (size > held) WriteThrough(offset + held, size - held, from + held);
  const uint64_t kept = !status_.ok() && read_back ? size : std::min(held, size);
  for (uint64_t done = 0; done < kept;) {
    const uint64_t within = (offset + done) % kPageSize;
    const uint64_t count = std::min(kept - done, kPageSize - within);
    std::copy_n(from + done, count, Held((offset + done) / kPageSize).data() + within);
    done += count;
  }
}

void DiskFile::GrowTo(uint64_t size) {
  if (size <= this->size() || !MayWriteUpTo(size)) return;
  while (ftruncate(descriptor_, size) != 0) {
    if (errno != EINTR) return Freeze(errno);
  }
}

bool DiskFile::ReadPieces(uint64_t offset, Pieces into) const {
  for (DropFront(into, 0); !into.empty();) {
    const ssize_t got = preadv(descriptor_, into.data(), CountForOneCall(into), offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return false;
    if (got == 0) break;
    DropFront(into, got);
    offset += got;
  }
  for (const iovec& piece : into) std::memset(piece.iov_base, 0, piece.iov_len);
  return true;
}

void DiskFile::WritePieces(uint64_t offset, Pieces from) {
  uint64_t end = offset;
  for (const iovec& piece : from) end += piece.iov_len;
  while (offset < end && MayWriteUpTo(end)) {
    const ssize_t put = pwritev(descriptor_, from.data(), CountForOneCall(from), offset);
    if (put > 0) {
      DropFront(from, put);
      offset += put;
    } else if (put == 0 || errno != EINTR) {
      Freeze(put == 0 ? ENOSPC : errno);
    }
  }
}

void DiskFile::ReleaseFirstPage() {
  WriteThrough(0, kPageSize, Held(0).data());
  if (status_.ok()) held_.erase(0);
}

bool DiskFile::MayWriteUpTo(uint64_t end) {
  if (!status_.ok()) return false;
  rlimit limit = {};
  if (getpid() != owner_) {
    status_ = absl::FailedPreconditionError("only the process that created a dump can write it");
  } else if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && end > limit.rlim_cur) {
    // Trying would raise SIGXFSZ, which ends the process.
    Freeze(EFBIG);
  }
  return status_.ok();
}

void DiskFile::WriteThrough(uint64_t offset, uint64_t size, const char* from) {
  iovec piece = PieceOf(from, size);
  WritePieces(offset, {&piece, 1});
}

void DiskFile::Freeze(int error) {
  status_ = absl::ResourceExhaustedError(absl::StrCat("cannot write: ", Reason(error)));
}

DiskFile::Page& DiskFile::Held(uint64_t page) {
  if (!held_.contains(page)) {
    Page bytes = {};
    if (!Read(page * kPageSize, kPageSize, bytes.data()) && status_.ok()) Freeze(errno);
    held_[page] = bytes;
  }
  return held_[page];
}

}  // namespace qparity::dump
