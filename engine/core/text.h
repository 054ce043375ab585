#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace qparity {

// The fix for an unknown name: `did you mean "x"?` if one is close, else the list of choices.
std::string Suggestion(absl::string_view typed, const std::vector<std::string>& known);

// Whether two keywords are equal but for case, `_` and `-`: "MaxPool2d" is "max_pool2d".
bool SameKeyword(absl::string_view a, absl::string_view b);

// Whole-string match in which `*` stands for any run of characters and `?` for one.
bool MatchesPattern(absl::string_view pattern, absl::string_view text);

// The shortest text that reads back as the same float32.
std::string NumberText(float value);

// "1 step", "12 steps"
std::string Counted(int64_t count, absl::string_view noun);

// Escapes control characters, so that a user's name cannot drive the terminal.
std::string Printable(absl::string_view text);

// Names and paths may hold any bytes. Those that are no UTF-8, or that XML forbids, become \xNN.
std::string ValidText(absl::string_view bytes);

// Columns taken on screen: two for a Chinese character, none for an accent or a colour code.
int DisplayWidth(absl::string_view text);
// With spaces after it, up to `width` columns.
std::string Padded(absl::string_view text, int width);
// As much of its start as fits `width` columns, in whole characters.
absl::string_view CutToWidth(absl::string_view text, int width);

}  // namespace qparity
