#include "compare/storage/dump/copy.h"

#include <algorithm>
#include <vector>

#include "compare/storage/dump/readers.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using dump::DiskFile;

absl::Status CopyTo(DiskFile& source, const std::filesystem::path& path) {
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<DiskFile> copy, DiskFile::CreateBeside(path));
  std::vector<char> bytes(1 << 20);
  for (uint64_t done = 0, size = source.size(); done < size; done += bytes.size()) {
    const uint64_t count = std::min<uint64_t>(bytes.size(), size - done);
    if (!source.Read(done, count, bytes.data())) return BadInput("cannot read the dump to copy");
    copy->Write(done, count, bytes.data(), /*read_back=*/false);
    QP_RETURN_IF_ERROR(copy->status());
  }
  return copy->Publish(path, dump::IsDump);
}

}  // namespace

absl::Status CopyDump(const std::filesystem::path& from, const std::filesystem::path& to) {
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<DiskFile> source,
                      At(Printable(from.string()), DiskFile::OpenToRead(from)));
  return At(Printable(to.string()), CopyTo(*source, dump::ThroughLinks(to)));
}

}  // namespace qparity
