#pragma once

#include <cstdint>
#include <vector>

#include "compare/storage/dump/disk_file.h"
#include "compare/storage/dump/h5.h"

namespace qparity::dump {

// An array that only grows: the datasets "0", "1", ... of one group, end to end. Each part has
// larger chunks than the one before.
//
// HDF5 keeps the sizes and places the chunks. The bytes go straight between memory and the file,
// as a call into HDF5 costs as much as copying 50 KB.
class Stream {
 public:
  struct Part {
    h5::Handle dataset;
    uint64_t begin = 0;
    uint64_t size = 0;
    // In elements. 0 if only HDF5 can read the part, as when another tool has compressed it.
    uint64_t chunk = 0;
    bool packed = false;
  };

  // By whole chunks, most appends change no structure of the file. But the stream then has gaps,
  // and its size says nothing.
  enum class Growth { kExact, kByChunks };

  Stream() = default;
  static absl::StatusOr<Stream> Create(DiskFile& disk, hid_t parent, const char* name,
                                       h5::Handle type, Growth growth);
  // Sees what the stream held at this moment.
  static absl::StatusOr<Stream> Open(DiskFile& disk, hid_t parent, const char* name,
                                     h5::Handle type);

  // Puts the pieces end to end in one part, and gives the position of the first.
  absl::StatusOr<uint64_t> Append(Pieces pieces);
  // Makes what was appended reachable in the file.
  absl::Status Flush();

  absl::Status Read(uint64_t begin, Pieces into);
  absl::Status Read(uint64_t begin, uint64_t count, void* into);

  uint64_t size() const { return parts_.back().begin + parts_.back().size; }
  // How many elements a file of this size can hold, whatever it claims.
  uint64_t MostElements(uint64_t file_size) const;
  const std::vector<Part>& parts() const { return parts_; }
  // The part that holds an element, or the last.
  size_t PartOf(uint64_t position) const;

 private:
  // Elements that lie together in the file.
  struct Chunk {
    uint64_t begin = 0;
    uint64_t end = 0;
    uint64_t address = 0;
  };
  enum class Unflushed { kNothing, kSize, kChunks };

  uint64_t CountOf(Pieces pieces) const;
  absl::Status MakeRoom(uint64_t count);
  absl::Status Transfer(uint64_t begin, Pieces pieces, bool writes);
  absl::Status Locate(uint64_t position, bool writes);
  absl::Status ThroughHdf5(uint64_t begin, uint64_t count, void* elements, bool writes) const;

  DiskFile* disk_ = nullptr;
  h5::Handle type_;
  size_t element_bytes_ = 1;
  std::vector<Part> parts_;
  // The one that was used last.
  Chunk chunk_;

  Growth growth_ = Growth::kExact;
  // The part that appends go to, and how much of it they have taken.
  size_t filling_ = 0;
  uint64_t filled_ = 0;
  Unflushed unflushed_ = Unflushed::kNothing;
};

}  // namespace qparity::dump
