#include "compare/storage/dump/copy.h"

#include <algorithm>
#include <vector>

#include "compare/storage/dump/readers.h"
#include "engine/core/text.h"
#include "engine/core/write_files.h"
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

absl::Status CopySteps(DumpReader& reader, DumpWriter& writer) {
  for (const StepContext& context : reader.steps()) {
    QP_ASSIGN_OR_RETURN(const std::vector<DumpReader::Stored> listed, reader.List(context.step));
    QP_ASSIGN_OR_RETURN(const StepRecord record, reader.Read(context.step));
    std::vector<KeyedView> tensors;
    tensors.reserve(listed.size());
    for (const DumpReader::Stored& each : listed) {
      if (each.type != DType::kFloat32) return BadInput(Printable(each.key), " is not float32");
      tensors.push_back({each.key, record.tensors.at(each.key).view(), each.epsilon});
    }
    QP_RETURN_IF_ERROR(writer.Append(context, tensors));
  }
  return writer.Close();
}

}  // namespace

absl::Status CopyDump(const std::filesystem::path& from, const std::filesystem::path& to) {
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<DiskFile> source,
                      At(Printable(from.string()), DiskFile::OpenToRead(from)));
  return At(Printable(to.string()), CopyTo(*source, dump::ThroughLinks(to)));
}

absl::Status AmendDump(const std::filesystem::path& path, const DumpProperties& changes) {
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<DumpReader> reader, DumpReader::Open(path));
  DumpProperties properties = changes;
  properties.insert(reader->properties().begin(), reader->properties().end());
  return WriteFileWith(path, [&](const std::filesystem::path& to) -> absl::Status {
    QP_ASSIGN_OR_RETURN(const std::unique_ptr<DumpWriter> writer,
                        DumpWriter::Create(to, properties));
    return CopySteps(*reader, *writer);
  });
}

}  // namespace qparity
