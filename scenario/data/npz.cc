#include "scenario/data/npz.h"

#include <zip.h>

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "absl/strings/strip.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

absl::StatusOr<int64_t> IndexOf(zip_t* archive, const std::filesystem::path& path,
                                const std::string& name) {
  std::map<std::string, int64_t> indices;
  std::vector<std::string> names;
  for (int64_t index = 0; index < zip_get_num_entries(archive, 0); ++index) {
    const char* member = zip_get_name(archive, index, 0);
    absl::string_view array = member == nullptr ? "" : member;
    if (!absl::ConsumeSuffix(&array, ".npy")) continue;
    names.emplace_back(array);
    if (indices.emplace(names.back(), index).second) continue;
    return BadInput("it holds the array \"", array, "\" twice; save it again");
  }
  if (names.empty()) {
    return BadInput("it is a zip archive without arrays; save them with numpy.savez");
  }
  if (indices.contains(name)) return indices.at(name);
  if (!name.empty()) return BadInput("it has no array \"", name, "\"; ", Suggestion(name, names));
  if (names.size() == 1) return indices.begin()->second;
  return BadInput("it holds ", names.size(), " arrays, so name one after a colon, as in \"",
                  path.filename().string(), ":", names[0], "\"; ", Suggestion("", names));
}

}  // namespace

absl::StatusOr<InputFile> OpenInNpz(const std::filesystem::path& path, const std::string& name) {
  zip_t* opened = zip_open(path.c_str(), ZIP_RDONLY, nullptr);
  if (opened == nullptr) return BadInput("it is not a whole .npz archive; get a fresh copy");
  const std::shared_ptr<zip_t> archive(opened, zip_discard);
  QP_ASSIGN_OR_RETURN(const int64_t index, IndexOf(opened, path, name));
  zip_stat_t claimed;
  zip_file_t* found =
      zip_stat_index(opened, index, 0, &claimed) == 0 ? zip_fopen_index(opened, index, 0) : nullptr;
  if (found == nullptr) {
    return BadInput("cannot unpack it (", zip_strerror(opened), "); save it with numpy.savez");
  }
  // The archive must outlive its member.
  const std::shared_ptr<zip_file_t> member(found,
                                           [archive](zip_file_t* file) { zip_fclose(file); });
  const auto source = [member](char* into, int64_t count) -> absl::StatusOr<int64_t> {
    const int64_t got = zip_fread(member.get(), into, count);
    if (got >= 0) return got;
    return BadInput("it is damaged (", zip_file_strerror(member.get()), "); get a fresh copy");
  };
  std::error_code ignored;
  const uint64_t most = std::filesystem::file_size(path, ignored) * kBestDeflateRatio;
  return InputFile(source, static_cast<int64_t>(std::min<uint64_t>(claimed.size, most)));
}

}  // namespace qparity
