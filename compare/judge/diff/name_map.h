#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace qparity {

// `to` with each `*` replaced by what the same `*` of `from` matches in `name`. Empty if `from`
// does not match.
std::optional<std::string> Rename(absl::string_view from, absl::string_view to,
                                  absl::string_view name);

}  // namespace qparity
