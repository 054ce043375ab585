#include "compare/judge/diff/name_map.h"

#include "absl/strings/str_cat.h"
#include "engine/core/text.h"

namespace qparity {

std::optional<std::string> Rename(absl::string_view from, absl::string_view to,
                                  absl::string_view name) {
  if (!MatchesPattern(from, name)) return std::nullopt;
  std::string renamed;
  for (size_t star = to.find('*'); star != absl::string_view::npos; star = to.find('*')) {
    const size_t fixed = from.find('*');
    if (fixed == absl::string_view::npos) break;
    from.remove_prefix(fixed + 1);
    name.remove_prefix(fixed);
    size_t length = 0;
    while (!MatchesPattern(from, name.substr(length))) ++length;
    absl::StrAppend(&renamed, to.substr(0, star), name.substr(0, length));
    name.remove_prefix(length);
    to.remove_prefix(star + 1);
  }
  return absl::StrCat(renamed, to);
}

}  // namespace qparity
