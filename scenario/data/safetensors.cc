#include "scenario/data/safetensors.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "engine/core/text.h"
#include "qparity/core.h"
#include "scenario/data/array.h"
#include "scenario/data/input_file.h"

namespace qparity {
namespace {

using Json = nlohmann::json;
using Kind = ElementType::Kind;

// The format's own limit.
constexpr uint64_t kLargestHeader = 100'000'000;
constexpr char kBrainFloat[] = "BF16";

struct Stored {
  std::string name;
  std::string dtype;
  ElementType type;
  Shape shape;
  // Counted from the end of the header.
  int64_t begin = 0;
  int64_t end = 0;
};

absl::Status NotSafetensors() {
  return BadInput("it is not a safetensors file; save the weights with ",
                  "safetensors.torch.save_file(model.state_dict(), path)");
}

absl::StatusOr<Shape> Counts(const Json& entry, const char* field) {
  const auto list = entry.find(field);
  const auto is_count = [](const Json& each) {
    return each.is_number_unsigned() && each.get<uint64_t>() <= INT64_MAX;
  };
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    return BadInput("its ", field, " is not a list of counts; get a fresh copy");
  }
  Shape counts;
  for (const Json& each : *list) counts.push_back(each.get<int64_t>());
  return counts;
}

absl::StatusOr<Stored> ReadEntry(const std::string& name, const Json& entry) {
  static const std::map<std::string, ElementType> types = {
      {"F16", {Kind::kFloat, 2}},    {kBrainFloat, {Kind::kFloat, 2}},
      {"F32", {Kind::kFloat, 4}},    {"F64", {Kind::kFloat, 8}},
      {"I8", {Kind::kSigned, 1}},    {"I16", {Kind::kSigned, 2}},
      {"I32", {Kind::kSigned, 4}},   {"I64", {Kind::kSigned, 8}},
      {"U8", {Kind::kUnsigned, 1}},  {"U16", {Kind::kUnsigned, 2}},
      {"U32", {Kind::kUnsigned, 4}}, {"U64", {Kind::kUnsigned, 8}},
      {"BOOL", {Kind::kUnsigned, 1}}};
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string())
    return BadInput("it has no dtype; get a fresh copy");
  Stored stored = {name, dtype->get<std::string>()};
  if (!types.contains(stored.dtype)) {
    return BadInput("its dtype is ", Printable(stored.dtype), "; save it as F32, F16, BF16 or F64");
  }
  stored.type = types.at(stored.dtype);
  QP_ASSIGN_OR_RETURN(stored.shape, Counts(entry, "shape"));
  QP_ASSIGN_OR_RETURN(const Shape offsets, Counts(entry, "data_offsets"));
  const bool empty = std::count(stored.shape.begin(), stored.shape.end(), 0) > 0;
  QP_ASSIGN_OR_RETURN(const int64_t count, empty ? 0 : CheckedCount(stored.shape));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != count * stored.type.bytes) {
    return BadInput("its data_offsets ", ShapeText(offsets), " do not fit its shape ",
                    ShapeText(stored.shape), "; get a fresh copy");
  }
  stored.begin = offsets[0];
  stored.end = offsets[1];
  return stored;
}

// In the order of their bytes.
absl::StatusOr<std::vector<Stored>> ReadHeader(InputFile& file) {
  QP_ASSIGN_OR_RETURN(const std::string prefix, file.ReadUpTo(8));
  uint64_t size = 0;
  for (size_t i = prefix.size(); i-- > 0;) size = size << 8 | static_cast<uint8_t>(prefix[i]);
  // The first bytes of any other kind of file read as a far larger size.
  if (prefix.size() < 8 || size > UINT32_MAX) return NotSafetensors();
  if (size > kLargestHeader) {
    return BadInput("its header is over the limit of ", kLargestHeader, " bytes; get a fresh copy");
  }
  QP_ASSIGN_OR_RETURN(const std::string text, file.Read(static_cast<int64_t>(size)));
  const Json header = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) return NotSafetensors();
  std::vector<Stored> tensors;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    QP_ASSIGN_OR_RETURN(tensors.emplace_back(),
                        At("tensor " + Printable(item.key()), ReadEntry(item.key(), item.value())));
  }
  std::sort(tensors.begin(), tensors.end(), [](const Stored& a, const Stored& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  return tensors;
}

// A bfloat16 is the upper half of a float32.
void Widen(Array& array) {
  std::string wide(2 * array.bytes.size(), '\0');
  for (size_t i = 0; i < array.bytes.size(); i += 2)
    std::copy_n(&array.bytes[i], 2, &wide[2 * i + 2]);
  array.bytes = std::move(wide);
  array.type.bytes = 4;
}

absl::StatusOr<std::map<std::string, Array>> ReadTensors(const std::filesystem::path& path) {
  QP_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  QP_ASSIGN_OR_RETURN(const std::vector<Stored> header, ReadHeader(file));
  std::map<std::string, Array> tensors;
  int64_t position = 0;
  for (const Stored& stored : header) {
    const std::string place = "tensor " + Printable(stored.name);
    if (std::exchange(position, stored.end) != stored.begin) {
      return BadInput(place, " overlaps the one before or leaves a gap; get a fresh copy");
    }
    if (stored.begin == stored.end) continue;
    Array array = {stored.shape, stored.type};
    QP_ASSIGN_OR_RETURN(array.bytes, At(place, file.Read(stored.end - stored.begin)));
    if (stored.dtype == kBrainFloat) Widen(array);
    tensors[stored.name] = std::move(array);
  }
  QP_ASSIGN_OR_RETURN(const std::string extra, file.ReadUpTo(1));
  if (!extra.empty()) return BadInput("it holds more than its header lists; get a fresh copy");
  return tensors;
}

}  // namespace

absl::StatusOr<std::map<std::string, Array>> ReadSafetensors(const std::filesystem::path& path) {
  return At(path.string(), ReadTensors(path));
}

}  // namespace qparity
