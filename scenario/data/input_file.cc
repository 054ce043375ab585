#include "scenario/data/input_file.h"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "absl/strings/match.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

constexpr int64_t kChunk = 1 << 20;

std::string FixForMissing(const std::filesystem::path& path) {
  std::vector<std::string> siblings;
  std::error_code error;
  std::filesystem::directory_iterator entry(path.has_parent_path() ? path.parent_path() : ".",
                                            error);
  for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    if (entry->path().filename() != path.filename()) siblings.push_back(entry->path().filename());
  }
  std::sort(siblings.begin(), siblings.end());
  const std::string suggestion = Suggestion(path.filename().string(), siblings);
  if (absl::EndsWith(suggestion, "?")) return suggestion;
  if (absl::StartsWith(path.string(), "/usr/share/datasets/fashion-mnist/")) {
    return "install Fashion-MNIST with `sudo apt-get install dataset-fashion-mnist`";
  }
  return "check the path";
}

using GzFile = std::shared_ptr<gzFile_s>;

absl::StatusOr<GzFile> OpenGz(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return BadInput("it is a folder; name a file");
  gzFile file = gzopen(path.c_str(), "rb");
  if (file == nullptr) {
    const int cause = errno;
    if (cause == ENOENT) return BadInput("no such file; ", FixForMissing(path));
    return BadInput("cannot open it (", std::strerror(cause), "); check the path and permissions");
  }
  gzbuffer(file, kChunk / 8);
  return GzFile(file, gzclose);
}

InputFile::Source SourceOf(const GzFile& file) {
  return [file](char* into, int64_t count) -> absl::StatusOr<int64_t> {
    const int got = gzread(file.get(), into, static_cast<unsigned>(count));
    int code = Z_OK;
    gzerror(file.get(), &code);
    if (code == Z_OK && got >= 0) return got;
    if (code == Z_ERRNO) return BadInput("cannot read it (", std::strerror(errno), ")");
    return BadInput("its gzip stream is ", code == Z_BUF_ERROR ? "cut off" : "damaged",
                    "; get a fresh copy");
  };
}

// A gzipped file is counted, up to `most`. It is 0 for a pipe, which can be read only once.
absl::StatusOr<int64_t> UnpackedSize(const std::filesystem::path& path, int64_t most) {
  std::error_code error;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
  if (error) return 0;
  QP_ASSIGN_OR_RETURN(const GzFile file, OpenGz(path));
  if (gzdirect(file.get()) != 0) return size;
  int64_t count = 0;
  QP_RETURN_IF_ERROR(InputFile(SourceOf(file), 0).ReadPieces(most, [&](const std::string& piece) {
    count += std::ssize(piece);
  }));
  return count;
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::filesystem::path& path) {
  QP_ASSIGN_OR_RETURN(const GzFile file, OpenGz(path));
  std::error_code error;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, error));
  if (error) return InputFile(SourceOf(file), 0);
  return InputFile(SourceOf(file), gzdirect(file.get()) != 0 ? size : size * kBestDeflateRatio);
}

absl::Status InputFile::ReadPieces(int64_t count,
                                   const std::function<void(const std::string&)>& take) {
  for (std::string piece; count > 0; count -= std::ssize(piece)) {
    const int64_t wanted = std::min(count, kChunk);
    piece.resize(wanted);
    QP_ASSIGN_OR_RETURN(const int64_t got, source_(piece.data(), wanted));
    piece.resize(got);
    take(piece);
    if (got < wanted) break;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadUpTo(int64_t count) {
  std::string bytes;
  bytes.reserve(std::min(count, most_bytes_));
  QP_RETURN_IF_ERROR(ReadPieces(count, [&](const std::string& piece) { bytes += piece; }));
  return bytes;
}

absl::StatusOr<std::string> InputFile::Read(int64_t count) {
  QP_ASSIGN_OR_RETURN(std::string bytes, ReadUpTo(count));
  if (std::ssize(bytes) == count) return bytes;
  return BadInput("it is cut off, at least ", Counted(count - std::ssize(bytes), "byte"),
                  " short; get a fresh copy");
}

absl::StatusOr<std::string> ReadFiles(const std::vector<std::filesystem::path>& paths,
                                      int64_t most_bytes) {
  const auto too_large = [&](const std::filesystem::path& path) {
    return BadInput(path.string(), ": ", &path == paths.data() ? "" : "with the files before it, ",
                    "it is over the limit of ", most_bytes, " bytes; use a smaller file");
  };
  int64_t total = 0;
  for (const std::filesystem::path& path : paths) {
    QP_ASSIGN_OR_RETURN(const int64_t size,
                        At(path.string(), UnpackedSize(path, most_bytes + 1 - total)));
    total += size;
    if (total > most_bytes) return too_large(path);
  }
  std::string bytes;
  bytes.reserve(total);
  const auto append = [&](const std::string& piece) { bytes += piece; };
  for (const std::filesystem::path& path : paths) {
    QP_ASSIGN_OR_RETURN(InputFile file, At(path.string(), InputFile::Open(path)));
    QP_RETURN_IF_ERROR(
        At(path.string(), file.ReadPieces(most_bytes + 1 - std::ssize(bytes), append)));
    if (std::ssize(bytes) > most_bytes) return too_large(path);
  }
  return bytes;
}

}  // namespace qparity
