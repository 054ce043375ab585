#include "compare/storage/dump/format.h"

#include <xxhash.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "compare/storage/dump/hdf5_types.h"
#include "qparity/core.h"

// The same hash with the widest instructions that the CPU has. Not every build of xxHash offers it.
extern "C" [[gnu::weak]] XXH64_hash_t XXH3_64bits_withSeed_dispatch(const void*, size_t,
                                                                    XXH64_hash_t);

namespace qparity::dump {
namespace {

using h5::Check;
using h5::Handle;
using h5::Own;

constexpr char kVersionAttribute[] = "qparity_format";

Handle CommitType() {
  Handle type(H5Tcreate(H5T_COMPOUND, sizeof(Commit)));
  H5Tinsert(type, "kind", offsetof(Commit, kind), H5T_STD_U64LE);
  H5Tinsert(type, "step", offsetof(Commit, step), H5T_STD_I64LE);
  H5Tinsert(type, "seed", offsetof(Commit, seed), H5T_STD_U64LE);
  H5Tinsert(type, "index_end", offsetof(Commit, index_end), H5T_STD_U64LE);
  H5Tinsert(type, "index_hash", offsetof(Commit, index_hash), H5T_STD_U64LE);
  H5Tinsert(type, "texts_end", offsetof(Commit, texts_end), H5T_STD_U64LE);
  H5Tinsert(type, "texts_hash", offsetof(Commit, texts_hash), H5T_STD_U64LE);
  H5Tinsert(type, "hash", offsetof(Commit, hash), H5T_STD_U64LE);
  return type;
}

Handle IndexRowType(int64_t version) {
  const hsize_t axes = kMaxRank;
  const Handle sizes(H5Tarray_create2(H5T_STD_U32LE, 1, &axes));
  Handle type(H5Tcreate(H5T_COMPOUND, sizeof(IndexRow)));
  H5Tinsert(type, "key", offsetof(IndexRow, key), H5T_STD_U64LE);
  H5Tinsert(type, "offset", offsetof(IndexRow, offset), H5T_STD_U64LE);
  H5Tinsert(type, "hash", offsetof(IndexRow, hash), H5T_STD_U64LE);
  H5Tinsert(type, "epsilon", offsetof(IndexRow, epsilon), H5T_IEEE_F32LE);
  if (version == kFirstFormatVersion) {
    H5Tinsert(type, "rank", offsetof(IndexRow, rank), H5T_STD_U32LE);
  } else {
    H5Tinsert(type, "rank", offsetof(IndexRow, rank), H5T_STD_U16LE);
    H5Tinsert(type, "type", offsetof(IndexRow, type), H5T_STD_U16LE);
  }
  H5Tinsert(type, "sizes", offsetof(IndexRow, sizes), sizes);
  return type;
}

template <typename Get>
absl::Status GetStreams(Journal& journal, const Get& get) {
  using Growth = Stream::Growth;
  // Commits first: what they vouch for is then there, even under a running writer.
  QP_ASSIGN_OR_RETURN(journal.commits, get("commits", CommitType(), Growth::kExact));
  QP_ASSIGN_OR_RETURN(journal.index, get("index", IndexRowType(journal.version), Growth::kExact));
  QP_ASSIGN_OR_RETURN(journal.texts, get("texts", Handle(H5Tcopy(H5T_STD_U8LE)), Growth::kExact));
  constexpr DType kUsual = DType::kFloat32;
  QP_ASSIGN_OR_RETURN(journal.values[kUsual],
                      get(StreamName(kUsual), Hdf5TypeOf(kUsual), Growth::kByChunks));
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ReadVersion(hid_t group) {
  constexpr char kAction[] = "read the format version";
  QP_ASSIGN_OR_RETURN(const Handle attribute,
                      Own(H5Aopen(group, kVersionAttribute, H5P_DEFAULT), kAction));
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Aget_space(attribute), kAction));
  int64_t version = 0;
  if (H5Sget_simple_extent_npoints(space) == 1) {
    QP_RETURN_IF_ERROR(Check(H5Aread(attribute, H5T_NATIVE_INT64, &version), kAction));
  }
  if (version < 1) return absl::DataLossError("it has no valid format version");
  if (version > kFormatVersion) {
    return absl::UnimplementedError(absl::StrCat("it has dump format ", version,
                                                 ", and this qparity reads up to format ",
                                                 kFormatVersion, "; use a newer qparity"));
  }
  return version;
}

}  // namespace

absl::StatusOr<Journal> Journal::Create(DiskFile& disk, hid_t file, int64_t version,
                                        DumpTypes types) {
  constexpr char kAction[] = "create the journal";
  const h5::Lock lock;
  Journal journal = {.version = version};
  QP_ASSIGN_OR_RETURN(
      journal.group,
      Own(H5Gcreate2(file, kJournalGroup, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), kAction));
  QP_ASSIGN_OR_RETURN(const Handle scalar, Own(H5Screate(H5S_SCALAR), kAction));
  QP_ASSIGN_OR_RETURN(const Handle attribute,
                      Own(H5Acreate2(journal.group, kVersionAttribute, H5T_STD_I64LE, scalar,
                                     H5P_DEFAULT, H5P_DEFAULT),
                          kAction));
  QP_RETURN_IF_ERROR(Check(H5Awrite(attribute, H5T_NATIVE_INT64, &version), kAction));
  const auto create = [&](const char* name, Handle type, Stream::Growth growth) {
    return Stream::Create(disk, journal.group, name, std::move(type), growth);
  };
  QP_RETURN_IF_ERROR(GetStreams(journal, create));
  if (types == DumpTypes::kFloat32 || version == kFirstFormatVersion) return journal;
  for (size_t number = 0; number < kDTypeCount; ++number) {
    const DType type = CarrierOf(static_cast<DType>(number));
    if (journal.values.contains(type)) continue;
    QP_ASSIGN_OR_RETURN(journal.values[type],
                        create(StreamName(type), Hdf5TypeOf(type), Stream::Growth::kByChunks));
  }
  return journal;
}

absl::StatusOr<Journal> Journal::Open(DiskFile& disk, hid_t file) {
  const h5::Lock lock;
  Journal journal;
  QP_ASSIGN_OR_RETURN(journal.group, At(kJournalGroup, h5::OpenMember(file, kJournalGroup)));
  QP_ASSIGN_OR_RETURN(journal.version, ReadVersion(journal.group));
  const auto open = [&](const char* name, Handle type, Stream::Growth /*growth*/) {
    return Stream::Open(disk, journal.group, name, std::move(type));
  };
  QP_RETURN_IF_ERROR(At(kJournalGroup, GetStreams(journal, open)));
  return journal;
}

absl::StatusOr<Stream*> Journal::Values(DiskFile& disk, DType type) {
  if (const auto open = values.find(CarrierOf(type)); open != values.end()) return &open->second;
  QP_ASSIGN_OR_RETURN(Stream stream, At(kJournalGroup, Stream::Open(disk, group, StreamName(type),
                                                                    Hdf5TypeOf(type))));
  return &(values[CarrierOf(type)] = std::move(stream));
}

const char* StreamName(DType type) {
  return type == DType::kFloat32 ? "values" : DTypeName(CarrierOf(type));
}

absl::StatusOr<bool> HasJournal(hid_t file) {
  const h5::Lock lock;
  const htri_t found = H5Lexists(file, kJournalGroup, H5P_DEFAULT);
  QP_RETURN_IF_ERROR(Check(found, "list its contents"));
  return found > 0;
}

uint64_t HashBytes(const void* bytes, size_t size, uint64_t seed) {
  // The first call chooses the instructions, and must not race with another.
  static const auto hash = [] {
    if (XXH3_64bits_withSeed_dispatch == nullptr) return XXH3_64bits_withSeed;
    const std::array<char, 1024> long_enough = {};
    XXH3_64bits_withSeed_dispatch(long_enough.data(), long_enough.size(), 1);
    return XXH3_64bits_withSeed_dispatch;
  }();
  return hash(bytes, size, seed);
}

uint64_t HashCommit(const Commit& commit, uint64_t previous_hash) {
  return HashBytes(&commit, offsetof(Commit, hash), previous_hash);
}

uint64_t HashTensor(int64_t step, absl::string_view key, const TypedView& value) {
  uint64_t hash = HashBytes(key.data(), key.size(), step);
  hash = HashBytes(value.shape.data(), value.shape.size() * sizeof(int64_t), hash);
  return HashBytes(value.data, value.bytes(), hash);
}

void AppendText(absl::string_view text, std::string& bytes) {
  const auto length = std::bit_cast<std::array<char, 4>>(static_cast<uint32_t>(text.size()));
  bytes.append(length.data(), length.size()).append(text.data(), text.size());
}

absl::StatusOr<std::vector<std::string>> SplitTexts(absl::string_view bytes) {
  std::vector<std::string> texts;
  while (!bytes.empty()) {
    uint32_t length = 0;
    std::memcpy(&length, bytes.data(), std::min(sizeof length, bytes.size()));
    if (sizeof length + length > bytes.size()) return absl::DataLossError("a text is cut short");
    texts.emplace_back(bytes.substr(sizeof length, length));
    bytes.remove_prefix(sizeof length + length);
  }
  return texts;
}

absl::Status CheckShape(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    return BadInput("it has ", shape.size(), " axes, and the limit is ", kMaxRank, "; reshape it");
  }
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxElements / count) {
      return BadInput("its shape ", ShapeText(shape), " is beyond the limit of ", kMaxElements,
                      " elements; split it");
    }
    count *= std::max<int64_t>(size, 1);
  }
  return absl::OkStatus();
}

}  // namespace qparity::dump
