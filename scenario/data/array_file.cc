#include "scenario/data/array_file.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "qparity/core.h"
#include "scenario/data/input_file.h"
#include "scenario/data/npz.h"

namespace qparity {
namespace {

using Kind = ElementType::Kind;

struct Header {
  Shape shape;
  ElementType type;
  bool column_major = false;
};

int64_t BigEndianNumber(absl::string_view bytes) {
  int64_t number = 0;
  for (const unsigned char byte : bytes) number = number << 8 | byte;
  return number;
}

absl::Status UnknownFormat() {
  return BadInput("it is neither an IDX nor a .npy file; save the array with numpy.save");
}

// `magic` is two zeros, a type code and the rank.
absl::StatusOr<Header> ReadIdxHeader(absl::string_view magic, InputFile& file) {
  const std::map<char, ElementType> types = {
      {0x08, {Kind::kUnsigned, 1, true}}, {0x09, {Kind::kSigned, 1, true}},
      {0x0B, {Kind::kSigned, 2, true}},   {0x0C, {Kind::kSigned, 4, true}},
      {0x0D, {Kind::kFloat, 4, true}},    {0x0E, {Kind::kFloat, 8, true}}};
  if (!types.contains(magic[2])) return UnknownFormat();
  Header header{.type = types.at(magic[2])};
  for (int64_t axis = 0; axis < BigEndianNumber(magic.substr(3)); ++axis) {
    QP_ASSIGN_OR_RETURN(const std::string size, file.Read(4));
    header.shape.push_back(BigEndianNumber(size));
  }
  return header;
}

// What follows `'key':` in the Python dictionary that heads a .npy file.
absl::string_view After(absl::string_view dictionary, absl::string_view key) {
  const size_t at = dictionary.find(absl::StrCat("'", key, "'"));
  if (at == absl::string_view::npos) return "";
  absl::string_view rest =
      absl::StripLeadingAsciiWhitespace(dictionary.substr(at + key.size() + 2));
  return absl::ConsumePrefix(&rest, ":") ? absl::StripLeadingAsciiWhitespace(rest) : "";
}

// From "'<f4', ...".
absl::StatusOr<ElementType> NpyType(absl::string_view text) {
  const std::map<std::string, Kind, std::less<>> kinds = {
      {"b1", Kind::kUnsigned}, {"u1", Kind::kUnsigned}, {"u2", Kind::kUnsigned},
      {"u4", Kind::kUnsigned}, {"u8", Kind::kUnsigned}, {"i1", Kind::kSigned},
      {"i2", Kind::kSigned},   {"i4", Kind::kSigned},   {"i8", Kind::kSigned},
      {"f2", Kind::kFloat},    {"f4", Kind::kFloat},    {"f8", Kind::kFloat}};
  const absl::string_view name =
      absl::ConsumePrefix(&text, "'") ? text.substr(0, text.find('\'')) : "structured";
  absl::string_view code = name;
  const bool big_endian = absl::ConsumePrefix(&code, ">");
  if (!big_endian && code.find_first_of("<|=") == 0) code.remove_prefix(1);
  if (const auto found = kinds.find(code); found != kinds.end()) {
    return ElementType{found->second, code.back() - '0', big_endian};
  }
  return BadInput("its dtype (", name, ") is not a real number; save it with .astype('float32')");
}

absl::StatusOr<Header> ParseNpyHeader(std::string dictionary) {
  const auto damaged = [] { return BadInput("its .npy header is damaged; save the array again"); };
  std::replace(dictionary.begin(), dictionary.end(), '"', '\'');
  const absl::string_view type = After(dictionary, "descr");
  const absl::string_view order = After(dictionary, "fortran_order");
  absl::string_view shape = After(dictionary, "shape");
  Header header{.column_major = absl::StartsWith(order, "True")};
  if (type.empty() || !(header.column_major || absl::StartsWith(order, "False")) ||
      !absl::ConsumePrefix(&shape, "(") || !absl::StrContains(shape, ')')) {
    return damaged();
  }
  QP_ASSIGN_OR_RETURN(header.type, NpyType(type));
  shape = shape.substr(0, shape.find(')'));
  for (const absl::string_view size : absl::StrSplit(shape, ',', absl::SkipWhitespace())) {
    // Python 2 wrote long integers as 28L.
    const absl::string_view digits = absl::StripSuffix(size, "L");
    if (!absl::SimpleAtoi(digits, &header.shape.emplace_back())) return damaged();
  }
  return header;
}

absl::StatusOr<Header> ReadNpyHeader(InputFile& file) {
  QP_ASSIGN_OR_RETURN(const std::string rest_of_magic, file.Read(4));
  if (!absl::StartsWith(rest_of_magic, "PY")) return UnknownFormat();
  const int64_t version = BigEndianNumber(rest_of_magic.substr(2, 1));
  if (version < 1 || version > 3) {
    return BadInput("it is .npy version ", version, "; save it as version 1, 2 or 3");
  }
  QP_ASSIGN_OR_RETURN(std::string length, file.Read(version == 1 ? 2 : 4));
  std::reverse(length.begin(), length.end());
  constexpr int64_t kLongestHeader = 1 << 20;
  if (BigEndianNumber(length) > kLongestHeader) {
    return BadInput("its header is over the limit of ", kLongestHeader,
                    " bytes; save the array again");
  }
  QP_ASSIGN_OR_RETURN(std::string dictionary, file.Read(BigEndianNumber(length)));
  return ParseNpyHeader(std::move(dictionary));
}

absl::StatusOr<Header> ReadHeader(absl::string_view magic, InputFile& file) {
  if (magic.empty()) return BadInput("it is empty; get a fresh copy");
  if (magic == "\x93NUM") return ReadNpyHeader(file);
  if (magic.size() == 4 && magic[0] == 0 && magic[1] == 0) return ReadIdxHeader(magic, file);
  return UnknownFormat();
}

std::string ToRowMajor(const Header& header, const std::string& bytes) {
  std::string ordered(bytes.size(), '\0');
  const int64_t width = header.type.bytes;
  for (int64_t index = 0; index * width < std::ssize(bytes); ++index) {
    int64_t rest = index;
    int64_t place = 0;
    for (const int64_t size : header.shape) {
      place = place * size + rest % size;
      rest /= size;
    }
    std::copy_n(&bytes[index * width], width, &ordered[place * width]);
  }
  return ordered;
}

absl::StatusOr<Array> ReadArray(const std::filesystem::path& path, const std::string& name) {
  QP_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  QP_ASSIGN_OR_RETURN(std::string magic, file.ReadUpTo(4));
  if (magic.starts_with("PK")) {
    QP_ASSIGN_OR_RETURN(file, OpenInNpz(path, name));
    QP_ASSIGN_OR_RETURN(magic, file.ReadUpTo(4));
  } else if (!name.empty()) {
    return BadInput("only a .npz archive has arrays by name; remove \":", name, "\"");
  }
  QP_ASSIGN_OR_RETURN(const Header header, ReadHeader(magic, file));
  QP_ASSIGN_OR_RETURN(const int64_t count, CheckedCount(header.shape));
  QP_ASSIGN_OR_RETURN(std::string bytes, file.Read(count * header.type.bytes));
  // Reading to the end also checks the checksum of a packed file.
  QP_ASSIGN_OR_RETURN(const std::string extra, file.ReadUpTo(1));
  if (!extra.empty()) {
    return BadInput("it holds more than its shape ", ShapeText(header.shape),
                    " needs; keep one array in a file");
  }
  if (header.column_major) bytes = ToRowMajor(header, bytes);
  return Array{header.shape, header.type, std::move(bytes)};
}

}  // namespace

absl::StatusOr<Array> ReadArrayFile(const std::filesystem::path& path) {
  const std::string whole = path.string();
  const std::string file = WithoutArrayName(path).string();
  return At(whole, ReadArray(file, file == whole ? "" : whole.substr(file.size() + 1)));
}

std::filesystem::path WithoutArrayName(const std::filesystem::path& path) {
  // The names of files and of arrays may both have colons of their own.
  const std::string& whole = path.native();
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) return path;
  for (size_t colon = whole.find(':'); colon < whole.size(); colon = whole.find(':', colon + 1)) {
    const std::string file = whole.substr(0, colon);
    if (file.ends_with(".npz") || std::filesystem::is_regular_file(file, ignored)) return file;
  }
  return path;
}

}  // namespace qparity
