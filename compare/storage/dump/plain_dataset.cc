#include "compare/storage/dump/plain_dataset.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <string>

#include "compare/storage/dump/format.h"
#include "compare/storage/dump/readers.h"
#include "compare/storage/dump/worker.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

using h5::Check;
using h5::Handle;
using h5::Own;
using Stored = DumpReader::Stored;
using Kind = Stored::Kind;

constexpr char kReadIt[] = "read it";
constexpr char kChanged[] = "it changed while it was being read";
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

bool IsAttribute(hid_t source) { return H5Iget_type(source) == H5I_ATTR; }

absl::StatusOr<Handle> TypeOf(hid_t source) {
  return Own(IsAttribute(source) ? H5Aget_type(source) : H5Dget_type(source), "read its type");
}

absl::StatusOr<Handle> SpaceOf(hid_t source) {
  return Own(IsAttribute(source) ? H5Aget_space(source) : H5Dget_space(source), "read its shape");
}

absl::Status ReadAs(hid_t source, hid_t type, void* into) {
  return Check(IsAttribute(source) ? H5Aread(source, type, into)
                                   : H5Dread(source, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, into),
               kReadIt);
}

// The names of the real and the imaginary part, if the type is a complex number's.
std::optional<std::array<const char*, 2>> ComplexParts(hid_t type) {
  constexpr std::array<std::array<const char*, 2>, 3> kNames = {
      {{"r", "i"}, {"re", "im"}, {"real", "imag"}}};
  if (H5Tget_class(type) != H5T_COMPOUND || H5Tget_nmembers(type) != 2 ||
      H5Tget_member_class(type, 0) != H5T_FLOAT || H5Tget_member_class(type, 1) != H5T_FLOAT) {
    return std::nullopt;
  }
  for (const auto& names : kNames) {
    if (H5Tget_member_index(type, names[0]) >= 0 && H5Tget_member_index(type, names[1]) >= 0) {
      return names;
    }
  }
  return std::nullopt;
}

absl::StatusOr<double> FloatEpsilon(hid_t float_type) {
  size_t mantissa_bits = 0;
  QP_RETURN_IF_ERROR(
      Check(H5Tget_fields(float_type, nullptr, nullptr, nullptr, nullptr, &mantissa_bits),
            "read its type"));
  return std::ldexp(1.0, -static_cast<int>(std::min<size_t>(mantissa_bits, 52)));
}

// The kind and the epsilon. InvalidArgument for a type that is not read.
absl::StatusOr<Stored> DescribeType(hid_t type) {
  Stored stored = {.epsilon = 0};
  const H5T_class_t family = H5Tget_class(type);
  const size_t width = H5Tget_size(type);
  if (family == H5T_FLOAT) {
    QP_ASSIGN_OR_RETURN(stored.epsilon, FloatEpsilon(type));
  } else if (ComplexParts(type)) {
    QP_ASSIGN_OR_RETURN(const Handle part, Own(H5Tget_member_type(type, 0), "read its type"));
    QP_ASSIGN_OR_RETURN(stored.epsilon, FloatEpsilon(part));
    stored.kind = Kind::kComplex;
  } else if (family == H5T_STRING) {
    stored.kind = Kind::kText;
  } else if ((family == H5T_INTEGER || family == H5T_OPAQUE) && width == 2) {
    stored.kind = family == H5T_INTEGER ? Kind::kShorts : Kind::kOpaque;
  } else if (family == H5T_COMPOUND) {
    return BadInput("it holds records; store each field as its own dataset");
  } else if ((family != H5T_INTEGER && family != H5T_ENUM) ||
             width > 8) {  // h5py's bool is an enum
    return BadInput("its type is not a number, a flag or a text; store it as floats or integers");
  }
  return stored;
}

absl::Status CheckFilters(hid_t creation) {
  for (int i = 0; i < H5Pget_nfilters(creation); ++i) {
    std::array<char, 64> name = {};
    const H5Z_filter_t filter =
        H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, name.size(), name.data(), nullptr);
    if (H5Zfilter_avail(filter) <= 0) {
      return BadInput("it needs the filter \"", Printable(name.data()), "\" (", filter,
                      "), for which HDF5 finds no plugin; install one, or ", kHowToConvert);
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
  QP_ASSIGN_OR_RETURN(const Handle file, Own(H5Iget_file_id(dataset), kReadIt));
  hsize_t file_size = 0;
  QP_RETURN_IF_ERROR(Check(H5Fget_filesize(file, &file_size), kReadIt));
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
  QP_ASSIGN_OR_RETURN(const Handle type, Own(H5Dget_type(dataset), kReadIt));
  QP_ASSIGN_OR_RETURN(const Handle space, Own(H5Dget_space(dataset), kReadIt));
  const size_t count = H5Sget_simple_extent_npoints(space);
  const size_t width = H5Tget_size(type);
  const absl::Status too_long = BadInput("its text is beyond the limit of 64 MiB; split it");
  if (count * width > kMaxTextSize) return too_long;
  std::string text;
  if (count == 0) return text;
  if (H5Tis_variable_str(type) > 0) {
    std::vector<char*> strings(count);
    QP_RETURN_IF_ERROR(ReadAs(dataset, type, strings.data()));
    for (char* string : strings) {
      if (text.size() <= kMaxTextSize) text.append(string == nullptr ? "" : string).push_back('\0');
      H5free_memory(string);
    }
  } else {
    std::string padded(count * width, '\0');
    QP_RETURN_IF_ERROR(ReadAs(dataset, type, padded.data()));
    for (size_t i = 0; i < count; ++i) {
      const std::string string = padded.substr(i * width, width);
      text.append(string, 0, string.find_last_not_of('\0') + 1).push_back('\0');
    }
  }
  if (text.size() > kMaxTextSize) return too_long;
  return text;
}

absl::Status ReadComplex(hid_t source, hid_t type, std::vector<double>& values) {
  const auto names = ComplexParts(type);
  if (!names) return absl::DataLossError(kChanged);
  QP_ASSIGN_OR_RETURN(const Handle pair, Own(H5Tcreate(H5T_COMPOUND, 2 * sizeof(double)), kReadIt));
  for (const int part : {0, 1}) {
    QP_RETURN_IF_ERROR(
        Check(H5Tinsert(pair, (*names)[part], part * sizeof(double), H5T_NATIVE_DOUBLE), kReadIt));
  }
  return ReadAs(source, pair, values.data());
}

absl::Status ReadOpaque(hid_t source, hid_t type, std::vector<double>& values) {
  std::vector<uint16_t> bits(values.size());
  if (H5Tget_size(type) != sizeof(bits[0])) return absl::DataLossError(kChanged);
  QP_RETURN_IF_ERROR(ReadAs(source, type, bits.data()));
  std::copy(bits.begin(), bits.end(), values.begin());
  return absl::OkStatus();
}

// Without them, two integers that round to one double would agree.
absl::Status ReadRemainders(hid_t source, PlainValues& read) {
  std::vector<double>& values = read.values;
  if (std::all_of(values.begin(), values.end(), [](double x) { return std::abs(x) < 0x1p53; })) {
    return absl::OkStatus();
  }
  static_assert(std::numeric_limits<long double>::digits >= 64);
  std::vector<long double> exact(values.size());
  QP_RETURN_IF_ERROR(ReadAs(source, H5T_NATIVE_LDOUBLE, exact.data()));
  if (std::equal(values.begin(), values.end(), exact.begin())) return absl::OkStatus();
  for (size_t i = 0; i < values.size(); ++i) {
    read.remainders.push_back(static_cast<int64_t>(exact[i] - values[i]));
  }
  return absl::OkStatus();
}

// HDF5 does not record which rows were written, and gives the fill value for the others.
absl::StatusOr<int64_t> CountFillRows(hid_t dataset, const Stored& stored,
                                      const std::vector<double>& values) {
  if (stored.shape.size() < (stored.kind == Kind::kComplex ? 2 : 1)) return 0;
  QP_ASSIGN_OR_RETURN(const Handle creation, Own(H5Dget_create_plist(dataset), kReadIt));
  H5D_fill_value_t chosen = H5D_FILL_VALUE_DEFAULT;
  QP_RETURN_IF_ERROR(Check(H5Pfill_value_defined(creation, &chosen), kReadIt));
  double fill = 0;
  if (chosen == H5D_FILL_VALUE_USER_DEFINED && stored.kind != Kind::kComplex &&
      stored.kind != Kind::kOpaque) {
    QP_RETURN_IF_ERROR(Check(H5Pget_fill_value(creation, H5T_NATIVE_DOUBLE, &fill), kReadIt));
  }
  const auto last = std::find_if(values.rbegin(), values.rend(), [&](double value) {
    return std::isnan(fill) ? !std::isnan(value) : value != fill;
  });
  // Nothing but zeros is a fresh bias: one that was never written has no storage.
  if (last == values.rend()) return 0;
  return (last - values.rbegin()) / (std::ssize(values) / stored.shape[0]);
}

}  // namespace

void AllowWork(double bytes, double chunks) {
  Worker::Limit(5 + bytes / 5e6 + chunks / 1e4, 0x1p31 + 6 * bytes + 0x1p14 * chunks);
}

absl::StatusOr<bool> HoldsNumbers(hid_t attribute) {
  QP_ASSIGN_OR_RETURN(const Handle type, TypeOf(attribute));
  const absl::StatusOr<Stored> stored = DescribeType(type);
  if (absl::IsInvalidArgument(stored.status())) return false;
  QP_RETURN_IF_ERROR(stored.status());
  return stored->kind != Kind::kText;
}

absl::StatusOr<Stored> DescribeValues(hid_t source) {
  if (!IsAttribute(source)) QP_RETURN_IF_ERROR(h5::CheckSelfContained(source));
  QP_ASSIGN_OR_RETURN(const Handle type, TypeOf(source));
  QP_ASSIGN_OR_RETURN(const Handle space, SpaceOf(source));
  QP_ASSIGN_OR_RETURN(Stored stored, DescribeType(type));
  QP_ASSIGN_OR_RETURN(stored.shape, ShapeOf(space));
  if (stored.kind == Kind::kComplex) stored.shape.push_back(2);
  QP_RETURN_IF_ERROR(CheckShape(stored.shape));
  stored.attribute = IsAttribute(source);
  if (stored.attribute) return stored;

  QP_ASSIGN_OR_RETURN(const Handle creation, Own(H5Dget_create_plist(source), "read its layout"));
  QP_RETURN_IF_ERROR(CheckFilters(creation));
  QP_ASSIGN_OR_RETURN(const Storage storage, StorageOf(source));
  QP_RETURN_IF_ERROR(CheckStored(source, space, storage));
  if (stored.kind == Kind::kText) {
    AllowWork(storage.bytes, storage.chunks);
    QP_ASSIGN_OR_RETURN(const std::string text, ReadText(source));
    stored.shape = {std::ssize(text)};
  }
  return stored;
}

absl::StatusOr<PlainValues> ReadValues(hid_t source, const Stored& stored) {
  const int64_t size = ElementCount(stored.shape);
  if (!stored.attribute) {
    QP_ASSIGN_OR_RETURN(const Storage storage, StorageOf(source));
    AllowWork(std::max(storage.bytes, static_cast<double>(size * sizeof(double))), storage.chunks);
  }
  PlainValues read = {.values = std::vector<double>(size)};
  std::vector<double>& values = read.values;
  if (values.empty()) return read;
  if (stored.kind == Kind::kText) {
    QP_ASSIGN_OR_RETURN(std::string text, ReadText(source));
    text.resize(values.size());
    std::transform(text.begin(), text.end(), values.begin(),
                   [](unsigned char byte) { return byte; });
    return read;
  }
  QP_ASSIGN_OR_RETURN(const Handle type, TypeOf(source));
  QP_ASSIGN_OR_RETURN(const Handle space, SpaceOf(source));
  if (H5Sget_simple_extent_npoints(space) != (stored.kind == Kind::kComplex ? size / 2 : size)) {
    return absl::DataLossError(kChanged);
  }
  if (stored.kind == Kind::kComplex) {
    QP_RETURN_IF_ERROR(ReadComplex(source, type, values));
  } else if (stored.kind == Kind::kOpaque) {
    QP_RETURN_IF_ERROR(ReadOpaque(source, type, values));
  } else {
    QP_RETURN_IF_ERROR(ReadAs(source, H5T_NATIVE_DOUBLE, values.data()));
    if (stored.epsilon == 0) QP_RETURN_IF_ERROR(ReadRemainders(source, read));
  }
  if (!stored.attribute) {
    QP_ASSIGN_OR_RETURN(read.fill_rows, CountFillRows(source, stored, values));
  }
  return read;
}

}  // namespace qparity::dump
