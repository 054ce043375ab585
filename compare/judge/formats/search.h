#pragma once

#include <optional>
#include <vector>

#include "compare/judge/formats/evidence.h"

namespace qparity::formats {

// The plainest format that explains every element, if there is one. The `likely` ones are tried
// first.
std::optional<Settings> FindFormat(Evidence& evidence, const std::vector<Settings>& likely);

inline constexpr int64_t kLeastTies = 8;

// With the rule that the exact ties follow. Empty if there are too few, or if they follow none.
std::optional<Settings> WithTieRule(const Evidence& evidence, const Settings& format);

}  // namespace qparity::formats
