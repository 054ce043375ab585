#include "compare/dump/plain_dataset.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "compare/dump/format.h"
#include "compare/dump/worker.h"
#include "engine/core/status.h"
#include "engine/core/text.h"

namespace qparity::dump {
namespace {

using h5::Check;
using h5::Handle;
using h5::Own;

constexpr char kRead[] = "read it";
constexpr size_t kMaxTextSize = 1 << 26;
constexpr double kMaxDecompressedBytes = 0x1p32;

absl::StatusOr<Shape> ShapeOf(hid_t space) {
  if (H5Sget_simple_extent_type(space) == H5S_NULL) return Shape{0};
  std::array<hsize_t, H5S_MAX_RANK> sizes = {};
  const int rank = H5Sget_simple_extent_dims(space, sizes.data(), nullptr);
  QP_RETURN_IF_ERROR(Check(rank, "read its shape"));
  Shape shape(sizes.begin(), sizes.begin() + rank);
  QP_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

absl::StatusOr<double> EpsilonOf(hid_t type) {
  switch (H5Tget_class(type)) {
    case H5T_INTEGER:
    case H5T_ENUM:  // also h5py's bool
    case H5T_STRING:
      return 0.0;
    case H5T_FLOAT: {
      size_t mantissa_bits = 0;
      QP_RETURN_IF_ERROR(
          Check(H5Tget_fields(type, nullptr, nullptr, nullptr, nullptr, &mantissa_bits),
                "read its type"));
      return std::ldexp(1.0, -static_cast<int>(std::min<size_t>(mantissa_bits, 52)));
    }
    case H5T_COMPOUND:
      return BadInput("it holds complex numbers or records; store each part as its own dataset");
    default:
      return BadInput("its type is not a number, a flag or a text; store it as floats or integers");
  }
}

absl::Status CheckFilters(hid_t creation) {
  for (int i = 0; i < H5Pget_nfilters(creation); ++i) {
    std::array<char, 64> name = {};
    const H5Z_filter_t filter =
        H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, name.size(), name.data(), nullptr);
    if (H5Zfilter_avail(filter) <= 0) {
      return BadInput("it needs the filter \"", Printable(name.data()), "\" (", filter,
                      "), which this HDF5 lacks; write it with gzip or without compression");
    }
  }
  return absl::OkStatus();
}

// What a dataset claims of its size. In floating point, as the claims may be wild.
struct Storage {
  // Without compression, and in whole chunks.
  double bytes = 0;
  // 0 if it is not chunked.
  double chunks = 0;
  bool filtered = false;
};

absl::StatusOr<Storage> StorageOf(hid_t dataset) {
  constexpr char kAction[] = "read its layout";
  QP_ASSIGN_OR_RETURN(const Handle type, Own(H5Dget_type(dataset), kAction));
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Dget_space(dataset), kAction));
  QP_ASSIGN_OR_RETURN(const Handle creation, Own(H5Dget_create_plist(dataset), kAction));
  QP_ASSIGN_OR_RETURN(const Shape shape, ShapeOf(space));
  Storage storage = {.bytes = static_cast<double>(H5Tget_size(type))};
  if (H5Pget_layout(creation) != H5D_CHUNKED) {
    storage.bytes *= static_cast<double>(ElementCount(shape));
    return storage;
  }
  std::array<hsize_t, kMaxRank> chunk = {};
  QP_RETURN_IF_ERROR(Check(H5Pget_chunk(creation, kMaxRank, chunk.data()), kAction));
  storage.filtered = H5Pget_nfilters(creation) > 0;
  storage.chunks = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto length = static_cast<double>(std::max<hsize_t>(chunk[axis], 1));
    const double count = std::ceil(static_cast<double>(shape[axis]) / length);
    storage.chunks *= count;
    storage.bytes *= count * length;
  }
  return storage;
}

// Before any memory is set aside for the values.
absl::Status CheckStored(hid_t dataset, hid_t space, const Storage& storage) {
  if (storage.bytes == 0) return absl::OkStatus();
  if (storage.filtered && storage.bytes > kMaxDecompressedBytes) {
    return BadInput("decompressed, it is beyond the limit of 4 GiB; split it");
  }
  QP_ASSIGN_OR_RETURN(const Handle file, Own(H5Iget_file_id(dataset), kRead));
  hsize_t file_size = 0;
  QP_RETURN_IF_ERROR(Check(H5Fget_filesize(file, &file_size), kRead));
  AllowWork(0, std::min(storage.chunks, static_cast<double>(file_size) / 8));
  const hsize_t stored = H5Dget_storage_size(dataset);
  hsize_t chunks = 0;
  if (stored > 0 && storage.chunks > 0) {
    QP_RETURN_IF_ERROR(Check(H5Dget_num_chunks(dataset, space, &chunks), "count its chunks"));
  }
  // HDF5 makes up zeros for what was never written, and two such files would agree.
  if (stored == 0 || static_cast<double>(chunks) < storage.chunks) {
    return BadInput("some or all of its values were never written; fill it, or make it smaller");
  }
  if (stored > file_size || (!storage.filtered && static_cast<double>(stored) < storage.bytes)) {
    return absl::DataLossError("it is damaged: its shape does not fit what the file holds");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadText(hid_t dataset) {
  QP_ASSIGN_OR_RETURN(const Handle type, Own(H5Dget_type(dataset), kRead));
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Dget_space(dataset), kRead));
  const size_t count = H5Sget_simple_extent_npoints(space);
  const size_t width = H5Tget_size(type);
  const absl::Status too_long = BadInput("its text is beyond the limit of 64 MiB; split it");
  if (count * width > kMaxTextSize) return too_long;
  std::string text;
  if (count == 0) return text;
  if (H5Tis_variable_str(type) > 0) {
    std::vector<char*> strings(count);
    QP_RETURN_IF_ERROR(
        Check(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, strings.data()), kRead));
    for (char* string : strings) {
      if (text.size() <= kMaxTextSize) text.append(string == nullptr ? "" : string).push_back('\0');
      H5free_memory(string);
    }
  } else {
    std::string padded(count * width, '\0');
    QP_RETURN_IF_ERROR(
        Check(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, padded.data()), kRead));
    for (size_t i = 0; i < count; ++i) {
      const std::string string = padded.substr(i * width, width);
      text.append(string, 0, string.find_last_not_of('\0') + 1).push_back('\0');
    }
  }
  if (text.size() > kMaxTextSize) return too_long;
  return text;
}

// Two integers that round to one double would agree.
absl::Status CheckIntegersFit(hid_t dataset, const std::vector<double>& values) {
  if (std::all_of(values.begin(), values.end(), [](double x) { return std::abs(x) < 0x1p53; })) {
    return absl::OkStatus();
  }
  std::vector<long double> exact(values.size());
  QP_RETURN_IF_ERROR(Check(
      H5Dread(dataset, H5T_NATIVE_LDOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, exact.data()), kRead));
  if (std::equal(values.begin(), values.end(), exact.begin())) return absl::OkStatus();
  return BadInput("it holds integers beyond 2^53, which cannot be compared exactly; store them as ",
                  "pairs of 32 bits, with array.view('u4')");
}

}  // namespace

void AllowWork(double bytes, double chunks) {
  Worker::Limit(5 + bytes / 5e6 + chunks / 1e4, 0x1p31 + 6 * bytes + 0x1p14 * chunks);
}

absl::StatusOr<DumpReader::Stored> DescribeDataset(hid_t dataset) {
  QP_RETURN_IF_ERROR(h5::CheckSelfContained(dataset));
  QP_ASSIGN_OR_RETURN(const Handle type, Own(H5Dget_type(dataset), "read its type"));
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Dget_space(dataset), "read its shape"));
  QP_ASSIGN_OR_RETURN(const Handle creation, Own(H5Dget_create_plist(dataset), "read its layout"));
  DumpReader::Stored stored;
  QP_ASSIGN_OR_RETURN(stored.epsilon, EpsilonOf(type));
  QP_ASSIGN_OR_RETURN(stored.shape, ShapeOf(space));
  QP_RETURN_IF_ERROR(CheckFilters(creation));
  QP_ASSIGN_OR_RETURN(const Storage storage, StorageOf(dataset));
  QP_RETURN_IF_ERROR(CheckStored(dataset, space, storage));
  if (H5Tget_class(type) == H5T_STRING) {
    AllowWork(storage.bytes, storage.chunks);
    QP_ASSIGN_OR_RETURN(const std::string text, ReadText(dataset));
    stored.shape = {std::ssize(text)};
    stored.text = true;
  }
  return stored;
}

absl::StatusOr<std::vector<double>> ReadDataset(hid_t dataset, const DumpReader::Stored& stored) {
  QP_ASSIGN_OR_RETURN(const Storage storage, StorageOf(dataset));
  const int64_t size = ElementCount(stored.shape);
  AllowWork(std::max(storage.bytes, static_cast<double>(size * sizeof(double))), storage.chunks);
  std::vector<double> values(size);
  if (values.empty()) return values;
  if (stored.text) {
    QP_ASSIGN_OR_RETURN(std::string text, ReadText(dataset));
    text.resize(values.size());
    std::transform(text.begin(), text.end(), values.begin(),
                   [](unsigned char byte) { return byte; });
    return values;
  }
  const hsize_t count = values.size();
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Dget_space(dataset), kRead));
  if (static_cast<hsize_t>(H5Sget_simple_extent_npoints(space)) != count) {
    return absl::DataLossError("it changed while it was being read");
  }
  QP_RETURN_IF_ERROR(Check(
      H5Dread(dataset, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()), kRead));
  if (stored.epsilon == 0) QP_RETURN_IF_ERROR(CheckIntegersFit(dataset, values));
  return values;
}

}  // namespace qparity::dump
