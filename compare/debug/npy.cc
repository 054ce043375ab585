#include "compare/debug/npy.h"

#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "engine/core/status.h"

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

absl::Status WriteNpy(const std::filesystem::path& path, const referee::Array& array,
                      const Selection& selection, bool wide) {
  if (!MayReplace(path)) {
    return BadInput(path.string(), " exists, and `save` did not write it; name another file");
  }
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
  std::ofstream file(path, std::ios::binary);
  if (file << bytes << std::flush) return absl::OkStatus();
  return BadInput("cannot write ", path.string(), " (", std::strerror(errno), ")");
}

}  // namespace qparity::debug
