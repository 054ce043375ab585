#include "compare/storage/dump/stream.h"

#include <algorithm>
#include <array>
#include <string>

#include "compare/storage/dump/driver.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

using h5::Check;
using h5::Handle;
using h5::Own;

struct PartPlan {
  uint64_t chunk_bytes;
  uint64_t chunks;
};
// Small chunks keep a small dump small, and large ones are fast. Past 8,180 chunks, a dataset's
// chunk index would have blocks larger than a page, which a kill can tear.
constexpr std::array<PartPlan, 5> kPlans = {
    {{4 << 10, 32}, {128 << 10, 256}, {4 << 20, 1024}, {128 << 20, 1024}, {1 << 30, 8000}}};
constexpr uint64_t kMaxPartSize = uint64_t{1} << 48;
// The most by which gzip shrinks anything.
constexpr uint64_t kBestPacking = 1032;

absl::StatusOr<Stream::Part> OpenPart(hid_t group, size_t number, hid_t type) {
  Stream::Part part;
  const std::string name = std::to_string(number);
  QP_ASSIGN_OR_RETURN(part.dataset, h5::OpenMember(group, name.c_str()));
  QP_RETURN_IF_ERROR(h5::CheckSelfContained(part.dataset));
  QP_ASSIGN_OR_RETURN(const Handle stored, Own(H5Dget_type(part.dataset), "read its type"));
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Dget_space(part.dataset), "read its size"));
  hsize_t size = 0;
  if (H5Tequal(stored, type) <= 0 || H5Sget_simple_extent_ndims(space) != 1 ||
      H5Sget_simple_extent_dims(space, &size, nullptr) < 0 || size > kMaxPartSize) {
    return absl::DataLossError("it has the wrong type or shape");
  }
  part.size = size;
  QP_ASSIGN_OR_RETURN(const Handle creation,
                      Own(H5Dget_create_plist(part.dataset), "read its layout"));
  if (H5Pget_layout(creation) != H5D_CHUNKED) return part;
  hsize_t chunk = 0;
  QP_RETURN_IF_ERROR(Check(H5Pget_chunk(creation, 1, &chunk), "read its layout"));
  part.packed = H5Pget_nfilters(creation) > 0;
  if (!part.packed) {
    part.chunk = chunk;
    return part;
  }
  // HDF5 would unpack a whole chunk for each tensor. A step may lie across two, and be read twice.
  // Only a dataset that is not open yet takes a cache.
  QP_ASSIGN_OR_RETURN(const Handle access, Own(H5Pcreate(H5P_DATASET_ACCESS), "open it"));
  QP_RETURN_IF_ERROR(
      Check(H5Pset_chunk_cache(access, 3, 2 * chunk * H5Tget_size(type), 0), "open it"));
  part.dataset = {};
  QP_ASSIGN_OR_RETURN(part.dataset, Own(H5Dopen2(group, name.c_str(), access), "open it"));
  return part;
}

// Moves the first `bytes` of `pieces` to `front`.
const std::vector<iovec>& TakeFront(Pieces& pieces, uint64_t bytes, std::vector<iovec>& front) {
  front.clear();
  front.reserve(pieces.size());
  for (uint64_t left = bytes, i = 0; left > 0; ++i) {
    const uint64_t length = std::min<uint64_t>(left, pieces[i].iov_len);
    if (length > 0) front.push_back({pieces[i].iov_base, length});
    left -= length;
  }
  DropFront(pieces, bytes);
  return front;
}

}  // namespace

absl::StatusOr<Stream> Stream::Create(DiskFile& disk, hid_t parent, const char* name, Handle type,
                                      Growth growth) {
  constexpr char kAction[] = "create the journal";
  const h5::Lock lock;
  const hsize_t empty = 0;
  const hsize_t unlimited = H5S_UNLIMITED;
  QP_ASSIGN_OR_RETURN(
      const Handle group,
      Own(H5Gcreate2(parent, name, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT), kAction));
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Screate_simple(1, &empty, &unlimited), kAction));
  QP_ASSIGN_OR_RETURN(const Handle creation, Own(H5Pcreate(H5P_DATASET_CREATE), kAction));
  QP_RETURN_IF_ERROR(Check(H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER), kAction));
  QP_RETURN_IF_ERROR(Check(H5Pset_obj_track_times(creation, false), kAction));
  Stream stream;
  stream.disk_ = &disk;
  stream.element_bytes_ = H5Tget_size(type);
  stream.growth_ = growth;
  stream.unflushed_ = Unflushed::kChunks;
  for (size_t number = 0; number < kPlans.size(); ++number) {
    const hsize_t chunk = kPlans[number].chunk_bytes / stream.element_bytes_;
    QP_RETURN_IF_ERROR(Check(H5Pset_chunk(creation, 1, &chunk), kAction));
    QP_ASSIGN_OR_RETURN(Handle dataset, Own(H5Dcreate2(group, std::to_string(number).c_str(), type,
                                                       space, H5P_DEFAULT, creation, H5P_DEFAULT),
                                            kAction));
    stream.parts_.push_back({.dataset = std::move(dataset), .chunk = chunk});
  }
  stream.type_ = std::move(type);
  return stream;
}

absl::StatusOr<Stream> Stream::Open(DiskFile& disk, hid_t parent, const char* name, Handle type) {
  const h5::Lock lock;
  QP_ASSIGN_OR_RETURN(const Handle group, At(name, h5::OpenMember(parent, name)));
  Stream stream;
  stream.disk_ = &disk;
  stream.element_bytes_ = H5Tget_size(type);
  stream.parts_.resize(kPlans.size());
  // Backwards, since a running writer is done with a part once it has begun the next.
  for (size_t number = stream.parts_.size(); number-- > 0;) {
    QP_ASSIGN_OR_RETURN(stream.parts_[number],
                        At(absl::StrCat(name, "/", number), OpenPart(group, number, type)));
  }
  uint64_t begin = 0;
  for (Part& part : stream.parts_) {
    part.begin = begin;
    begin += part.size;
  }
  stream.type_ = std::move(type);
  return stream;
}

absl::StatusOr<uint64_t> Stream::Append(Pieces pieces) {
  const uint64_t count = CountOf(pieces);
  QP_RETURN_IF_ERROR(MakeRoom(count));
  const uint64_t begin = parts_[filling_].begin + filled_;
  filled_ += count;
  QP_RETURN_IF_ERROR(Transfer(begin, pieces, /*writes=*/true));
  return begin;
}

absl::Status Stream::Flush() {
  const Unflushed what = std::exchange(unflushed_, Unflushed::kNothing);
  if (what == Unflushed::kNothing) return absl::OkStatus();
  const h5::Lock lock;
  const hid_t dataset = parts_[filling_].dataset;
  // A new chunk makes the file longer, and its length is in the superblock.
  return Check(what == Unflushed::kSize ? H5Dflush(dataset) : H5Fflush(dataset, H5F_SCOPE_LOCAL),
               "write");
}

absl::Status Stream::Read(uint64_t begin, Pieces into) {
  const uint64_t count = CountOf(into);
  if (count > 0 && (begin >= size() || count > size() - begin)) {
    return absl::DataLossError("it lies past the end of the journal");
  }
  return Transfer(begin, into, /*writes=*/false);
}

absl::Status Stream::Read(uint64_t begin, uint64_t count, void* into) {
  iovec piece = {into, count * element_bytes_};
  return Read(begin, {&piece, 1});
}

uint64_t Stream::MostElements(uint64_t file_size) const {
  const bool packed =
      std::any_of(parts_.begin(), parts_.end(), [](const Part& part) { return part.packed; });
  return file_size * (packed ? kBestPacking : 1) / element_bytes_;
}

uint64_t Stream::CountOf(Pieces pieces) const {
  uint64_t bytes = 0;
  for (const iovec& piece : pieces) bytes += piece.iov_len;
  return bytes / element_bytes_;
}

absl::Status Stream::MakeRoom(uint64_t count) {
  while (filled_ + count > kPlans[filling_].chunks * parts_[filling_].chunk) {
    if (filling_ + 1 == parts_.size()) {
      return absl::ResourceExhaustedError("the dump has reached its limit of 8 TB");
    }
    ++filling_;
    filled_ = 0;
  }
  Part& part = parts_[filling_];
  hsize_t size = filled_ + count;
  if (size <= part.size) return absl::OkStatus();
  if (growth_ == Growth::kByChunks) size = (size + part.chunk - 1) / part.chunk * part.chunk;
  const h5::Lock lock;
  QP_RETURN_IF_ERROR(Check(H5Dset_extent(part.dataset, &size), "extend the journal"));
  for (size_t later = filling_ + 1; later < parts_.size(); ++later) {
    parts_[later].begin = part.begin + size;
  }
  part.size = size;
  unflushed_ = std::max(unflushed_, Unflushed::kSize);
  return absl::OkStatus();
}

absl::Status Stream::Transfer(uint64_t begin, Pieces pieces, bool writes) {
  std::vector<iovec> front;
  for (const uint64_t end = begin + CountOf(pieces); begin < end;) {
    const Part& part = parts_[PartOf(begin)];
    uint64_t count = std::min(end, part.begin + part.size) - begin;
    if (part.chunk == 0) {
      for (const iovec& piece : TakeFront(pieces, count * element_bytes_, front)) {
        const uint64_t length = piece.iov_len / element_bytes_;
        QP_RETURN_IF_ERROR(ThroughHdf5(begin, length, piece.iov_base, writes));
        begin += length;
      }
      continue;
    }
    // A part's last chunk may reach beyond it.
    if (begin < chunk_.begin || begin >= chunk_.end || chunk_.begin < part.begin) {
      QP_RETURN_IF_ERROR(Locate(begin, writes));
    }
    count = std::min(count, chunk_.end - begin);
    const uint64_t address = chunk_.address + (begin - chunk_.begin) * element_bytes_;
    TakeFront(pieces, count * element_bytes_, front);
    if (writes) {
      disk_->WritePieces(address, absl::MakeSpan(front));
    } else if (!disk_->ReadPieces(address, absl::MakeSpan(front))) {
      return absl::DataLossError("the system cannot read it");
    }
    begin += count;
  }
  return absl::OkStatus();
}

// Makes `chunk_` that of an element, by seeing where HDF5 reads or writes the element. Its call
// for this, H5Dget_chunk_info, goes through all the chunks each time.
absl::Status Stream::Locate(uint64_t position, bool writes) {
  const Part& part = parts_[PartOf(position)];
  const uint64_t within = (position - part.begin) % part.chunk;
  std::vector<char> element(element_bytes_);
  const h5::Lock lock;
  TakeValuesAddress();
  QP_RETURN_IF_ERROR(ThroughHdf5(position, 1, element.data(), writes));
  const std::optional<uint64_t> address = TakeValuesAddress();
  if (!address) return absl::DataLossError("its values are not in the file");
  chunk_ = {position - within, position - within + part.chunk, *address - within * element_bytes_};
  if (writes) unflushed_ = Unflushed::kChunks;
  return absl::OkStatus();
}

absl::Status Stream::ThroughHdf5(uint64_t begin, uint64_t count, void* elements,
                                 bool writes) const {
  constexpr char kAction[] = "select values";
  const Part& part = parts_[PartOf(begin)];
  const hsize_t start = begin - part.begin;
  const hsize_t length = count;
  const h5::Lock lock;
  QP_ASSIGN_OR_RETURN(const Handle memory, Own(H5Screate_simple(1, &length, nullptr), kAction));
  QP_ASSIGN_OR_RETURN(const Handle file, Own(H5Dget_space(part.dataset), kAction));
  QP_RETURN_IF_ERROR(
      Check(H5Sselect_hyperslab(file, H5S_SELECT_SET, &start, nullptr, &length, nullptr), kAction));
  if (writes)
    return Check(H5Dwrite(part.dataset, type_, memory, file, H5P_DEFAULT, elements), "write");
  return Check(H5Dread(part.dataset, type_, memory, file, H5P_DEFAULT, elements), "read it");
}

size_t Stream::PartOf(uint64_t position) const {
  size_t number = parts_.size() - 1;
  while (parts_[number].begin > position) --number;
  return number;
}

}  // namespace qparity::dump
