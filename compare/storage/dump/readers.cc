#include "compare/storage/dump/readers.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "compare/storage/dump/driver.h"
#include "compare/storage/dump/format.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace dump {
namespace {

// From version 3 of the superblock on, a file's structures have checksums. HDF5 can then be trusted
// to open it in this process.
bool HasChecksums(DiskFile& disk) {
  constexpr absl::string_view kStart = "\x89HDF\r\n\x1A\n\x03";
  std::string start(kStart.size(), '\0');
  return disk.Read(0, start.size(), start.data()) && start == kStart;
}

// Null if the file is plain HDF5, or none.
absl::StatusOr<std::unique_ptr<DumpReader>> TryJournal(const std::string& name,
                                                       std::unique_ptr<DiskFile>& disk) {
  const h5::Lock lock;
  absl::StatusOr<h5::Handle> file = OpenHdf5(*disk);
  if (!file.ok()) return nullptr;
  const absl::StatusOr<bool> ours = HasJournal(*file);
  if (!ours.ok()) return ExplainRefusal(ours.status());
  if (!*ours) return nullptr;
  return OpenJournal(name, std::move(disk), *std::move(file));
}

absl::StatusOr<std::unique_ptr<DumpReader>> OpenEither(const std::filesystem::path& path,
                                                       const std::string& name) {
  QP_ASSIGN_OR_RETURN(std::unique_ptr<DiskFile> disk, DiskFile::OpenToRead(path));
  absl::StatusOr<std::unique_ptr<DumpReader>> reader = nullptr;
  if (HasChecksums(*disk)) reader = TryJournal(name, disk);
  if (!reader.ok() || *reader != nullptr) return reader;
  reader = OpenPlain(name, path);
  if (!absl::IsAlreadyExists(reader.status())) return reader;
  // A copy that another tool made of a dump may have an older superblock.
  reader = TryJournal(name, disk);
  if (!reader.ok() || *reader != nullptr) return reader;
  return absl::UnavailableError("it changed while it was being opened; try again");
}

}  // namespace

bool IsDump(DiskFile& disk) {
  if (!HasChecksums(disk)) return false;
  const h5::Lock lock;
  const absl::StatusOr<h5::Handle> file = OpenHdf5(disk);
  return file.ok() && HasJournal(*file).value_or(false);
}

absl::Status ExplainVersion(const absl::Status& status) {
  if (!absl::StrContains(status.message(), "version")) return status;
  return {status.code(),
          absl::StrCat("it is damaged, or in a newer HDF5 format: ", status.message(),
                       "; write it without libver='latest', or ", kHowToConvert)};
}

absl::Status ExplainRefusal(const absl::Status& status) {
  struct Cause {
    const char* sign;
    const char* meaning;
  };
  constexpr std::array<Cause, 4> kCauses = {{
      {"signature not found", "it is not an HDF5 file"},
      {"truncated file", "it is cut short; copy or write it again"},
      {"unable to lock", "another program has it open for writing; close it there"},
      {"already open for write", "its writer has not closed it; if that is gone, run h5clear -s"},
  }};
  for (const Cause& cause : kCauses) {
    if (absl::StrContains(status.message(), cause.sign)) return At(cause.meaning, status);
  }
  const absl::Status explained = ExplainVersion(status);
  return explained != status ? explained : At("it is damaged", status);
}

absl::StatusOr<size_t> FindStep(const std::vector<StepContext>& steps, int64_t step) {
  const auto found = std::partition_point(steps.begin(), steps.end(),
                                          [&](const StepContext& at) { return at.step < step; });
  if (found != steps.end() && found->step == step) return found - steps.begin();
  if (steps.empty()) return absl::NotFoundError("the dump has no steps");
  return absl::NotFoundError(absl::StrCat("there is no such step; the first is ", steps[0].step,
                                          " and the last ", steps.back().step));
}

std::string StepPlace(absl::string_view name, int64_t step) {
  return absl::StrCat(name, ": step ", step);
}

absl::Status NoSuchTensor(absl::string_view key) {
  return absl::NotFoundError(absl::StrCat("there is no tensor ", Printable(key)));
}

}  // namespace dump

absl::StatusOr<std::unique_ptr<DumpReader>> DumpReader::Open(const std::filesystem::path& path) {
  const std::string name = Printable(path.string());
  return At(name, dump::OpenEither(path, name));
}

}  // namespace qparity
