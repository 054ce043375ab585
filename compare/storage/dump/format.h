#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "compare/storage/dump/dump.h"
#include "compare/storage/dump/stream.h"
#include "qparity/core.h"

// The journal as it lies in the file; docs/formats.md describes it. Dumps must open for ever, so
// any change here needs a new version.
namespace qparity::dump {

inline constexpr int64_t kFormatVersion = 2;
// It has float32 alone. Checkpoints need no more, and are still written in it.
inline constexpr int64_t kFirstFormatVersion = 1;
inline constexpr char kJournalGroup[] = "@journal";

inline constexpr size_t kMaxKeyBytes = 4096;
inline constexpr size_t kMaxTensorsPerStep = 1 << 22;
// Of the properties, and of the keys that one step brings in.
inline constexpr size_t kMaxTextBytes = 1 << 30;

enum class CommitKind : uint64_t { kBegin = 0, kTrain = 1, kEval = 2, kEnd = 3 };

// Vouches for what `index` and `texts` gained since the commit before it. The texts of kBegin and
// kEnd are properties, name and value in turn; those of a step are the keys that it is first to
// use.
struct Commit {
  CommitKind kind = CommitKind::kBegin;
  int64_t step = 0;
  uint64_t seed = 0;
  // The ends count rows of `index` and bytes of `texts`. Neither a tensor nor what one commit owns
  // spans two datasets of a stream.
  uint64_t index_end = 0;
  uint64_t index_hash = 0;
  uint64_t texts_end = 0;
  uint64_t texts_hash = 0;
  uint64_t hash = 0;
};

// One tensor of one step.
struct IndexRow {
  // Keys are numbered as they first appear.
  uint64_t key = 0;
  // In elements, in the stream of its type. float16 and bfloat16 streams are HDF5 floats of 16
  // bits, and bool is an enum of one byte.
  uint64_t offset = 0;
  uint64_t hash = 0;
  float epsilon = 0;
  // In version 1 these two are one rank of 32 bits, which has the same bytes.
  uint16_t rank = 0;
  DType type = DType::kFloat32;
  std::array<uint32_t, 8> sizes = {};

  Shape shape() const { return {sizes.begin(), sizes.begin() + rank}; }
};

static_assert(sizeof(Commit) == 64 && sizeof(IndexRow) == 64 && kMaxRank == 8);
static_assert(std::endian::native == std::endian::little, "records are hashed as they are stored");

struct Journal {
  static absl::StatusOr<Journal> Create(DiskFile& disk, hid_t file, int64_t version,
                                        DumpTypes types);
  // Unimplemented for a newer version.
  static absl::StatusOr<Journal> Open(DiskFile& disk, hid_t file);

  // The stream that holds the tensors of a type. A reader opens it when it is first asked for.
  absl::StatusOr<Stream*> Values(DiskFile& disk, DType type);

  int64_t version = 0;
  h5::Handle group;
  Stream commits;
  Stream index;
  Stream texts;
  // By carrier.
  std::map<DType, Stream> values;
};

// The name of the stream that holds the tensors of a type.
const char* StreamName(DType type);

// Whether qparity wrote the file, in whatever version.
absl::StatusOr<bool> HasJournal(hid_t file);

uint64_t HashBytes(const void* bytes, size_t size, uint64_t seed = 0);
// Each commit's hash seeds the next, so that none can go missing.
uint64_t HashCommit(const Commit& commit, uint64_t previous_hash);
uint64_t HashTensor(int64_t step, absl::string_view key, const TypedView& value);

// A text is its length in four bytes, then its bytes.
void AppendText(absl::string_view text, std::string& bytes);
absl::StatusOr<std::vector<std::string>> SplitTexts(absl::string_view bytes);

// Refuses a shape beyond kMaxRank or kMaxElements.
absl::Status CheckShape(const Shape& shape);

}  // namespace qparity::dump
