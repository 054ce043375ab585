#include "engine/model/checks.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/model.h"

namespace qparity {

absl::Status CheckNameLength(const std::string& name) {
  // A tensor's key, which starts with the name, must fit a dump's 4,096 bytes.
  constexpr size_t kLongestName = 4000;
  if (name.size() <= kLongestName) return absl::OkStatus();
  return BadSetting(
      "name", absl::StrCat("a name is over the limit of ", kLongestName, " bytes; shorten it"));
}

// Names become HDF5 paths, and `@` marks a tensor's companions in a dump.
absl::Status CheckName(const std::string& name) {
  QP_RETURN_IF_ERROR(CheckNameLength(name));
  const bool reserved = name.empty() || name == "." || name == ".." || name == kDataLayer;
  const bool unfit = std::any_of(name.begin(), name.end(), [](unsigned char letter) {
    return letter == '/' || letter == '@' || absl::ascii_iscntrl(letter);
  });
  if (!reserved && !unfit) return absl::OkStatus();
  return BadSetting(
      "name", absl::StrCat("\"", Printable(name), "\" cannot be a name; pick one ",
                           "that is not empty, \".\" or \"", kDataLayer, "\" and has no / or @"));
}

absl::Status CheckInput(const ModelInput& input) {
  const auto fits = [](int64_t size) { return size > 0 || size == kBatch; };
  if (input.shape.size() <= kMaxRank && std::all_of(input.shape.begin(), input.shape.end(), fits)) {
    return absl::OkStatus();
  }
  return BadSetting("shape",
                    absl::StrCat("input ", input.name, " is ", ShapeText(input.shape),
                                 "; each size must be 1 or more, on at most ", kMaxRank, " axes"));
}

}  // namespace qparity
