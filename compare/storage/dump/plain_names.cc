#include "compare/storage/dump/plain_names.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

// Takes the digits off the front, and gives them without leading zeros.
absl::string_view TakeNumber(absl::string_view& text) {
  absl::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
  return digits;
}

// "layers.2" comes before "layers.10".
bool Before(absl::string_view a, absl::string_view b) {
  while (!a.empty() && !b.empty()) {
    if (absl::ascii_isdigit(a[0]) && absl::ascii_isdigit(b[0])) {
      const absl::string_view x = TakeNumber(a);
      const absl::string_view y = TakeNumber(b);
      if (x != y) return std::pair(x.size(), x) < std::pair(y.size(), y);
    } else {
      if (a[0] != b[0]) return a < b;
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  return a.size() < b.size();
}

template <typename Info>
herr_t KeepName(hid_t /*owner*/, const char* name, const Info* /*info*/, void* names) {
  static_cast<std::vector<std::string>*>(names)->emplace_back(name);
  return 0;
}

}  // namespace

absl::StatusOr<Members> MembersOf(hid_t group) {
  Members members;
  std::vector<std::string>& names = members.names;
  const auto list = [&](H5_index_t order) {
    names.clear();
    return H5Literate(group, order, H5_ITER_INC, nullptr, KeepName<H5L_info_t>, &names);
  };
  // The order of writing is likely that of the computation, but few files keep it.
  if (list(H5_INDEX_CRT_ORDER) >= 0) return members;
  QP_RETURN_IF_ERROR(h5::Check(list(H5_INDEX_NAME), "list its members"));
  std::stable_sort(names.begin(), names.end(), Before);
  members.sorted = names.size() > 1;
  return members;
}

absl::StatusOr<std::vector<std::string>> AttributesOf(hid_t object) {
  std::vector<std::string> names;
  QP_RETURN_IF_ERROR(h5::Check(
      H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, KeepName<H5A_info_t>, &names),
      "list its attributes"));
  std::stable_sort(names.begin(), names.end(), Before);
  return names;
}

}  // namespace qparity::dump
