#include "compare/tools/debug/npy.h"

#include <bit>
#include <filesystem>
#include <fstream>
#include <vector>

#include "engine/core/write_files.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

constexpr char kMagic[] = "\x93NUMPY";
constexpr size_t kPreamble = 10;
constexpr size_t kAlignment = 64;
// The keys may come in any order, and NumPy sorts them, so this start marks a file as ours.
constexpr absl::string_view kHeaderStart = "{'shape': (";

template <typename Real, typename Bits>
void AppendLittleEndian(double value, std::string& bytes) {
  const auto bits = std::bit_cast<Bits>(static_cast<Real>(value));
  for (size_t i = 0; i < sizeof(Bits); ++i) bytes += static_cast<char>(bits >> (8 * i));
}

bool MayReplace(const std::filesystem::path& path) {
  std::error_code error;
  if (!is_regular_file(path, error) || is_empty(path, error)) return true;
  std::string start(kPreamble + kHeaderStart.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start.starts_with(kMagic) && start.substr(kPreamble) == kHeaderStart;
}

}  // namespace

std::string NpyBytes(const referee::Array& array, const Selection& selection, bool wide) {
  std::string header(kHeaderStart);
  for (const int64_t size : selection.shape) absl::StrAppend(&header, size, ",");
  absl::StrAppend(&header, "), 'fortran_order': False, 'descr': '<f", wide ? 8 : 4, "'}");
  header.append(kAlignment - 1 - (kPreamble + header.size()) % kAlignment, ' ') += '\n';
  std::string bytes = kMagic;
  bytes += {1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  bytes += header;
  const auto append =
      wide ? AppendLittleEndian<double, uint64_t> : AppendLittleEndian<float, uint32_t>;
  for (const int64_t index : selection.indices) append(array[index], bytes);
  return bytes;
}

absl::Status WriteNpyFiles(const std::map<std::string, std::string>& files) {
  std::vector<FileBytes> all;
  for (const auto& [path, bytes] : files) {
    if (!MayReplace(path)) {
      return BadInput(path, " exists, and `save` did not write it; name another file");
    }
    all.push_back({path, bytes});
  }
  return WriteFiles(all);
}

}  // namespace qparity::debug
