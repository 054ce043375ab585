#include "engine/core/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace qparity {
namespace {

std::string Folded(absl::string_view keyword) {
  std::string folded = absl::AsciiStrToLower(keyword);
  std::erase_if(folded, [](char letter) { return letter == '_' || letter == '-'; });
  return folded;
}

size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replace, row[j] + 1, diagonal + 1});
    }
  }
  return row.back();
}

struct Character {
  // Negative for a byte that is not UTF-8.
  int32_t code = -1;
  size_t bytes = 1;
};

Character FirstCharacter(absl::string_view text) {
  int32_t code = -1;
  const auto bytes =
      utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return bytes > 0 ? Character{code, static_cast<size_t>(bytes)} : Character{};
}

// Takes a colour code or a character off `text`, and returns its columns.
int TakeColumns(absl::string_view& text) {
  if (text[0] == '\x1b') {
    text.remove_prefix(std::min(text.find('m'), text.size() - 1) + 1);
    return 0;
  }
  const Character first = FirstCharacter(text);
  text.remove_prefix(first.bytes);
  return first.code < 0 ? 1 : utf8proc_charwidth(first.code);
}

}  // namespace

std::string Suggestion(absl::string_view typed, const std::vector<std::string>& known) {
  constexpr size_t kLongestList = 40;
  if (known.empty()) return "there is none to choose from";
  const std::string folded = Folded(typed);
  const std::string* closest = nullptr;
  size_t least = std::max<size_t>(2, typed.size() / 3) + 1;
  for (const std::string& name : known) {
    // Too far apart anyway, and slow to measure if `typed` is long.
    if (folded.size() >= 2 * name.size()) continue;
    const size_t distance = EditDistance(folded, Folded(name));
    if (distance < least && distance < name.size()) {
      least = distance;
      closest = &name;
    }
  }
  if (closest != nullptr) return absl::StrCat("did you mean \"", *closest, "\"?");
  const size_t shown = std::min(known.size(), kLongestList);
  return absl::StrCat("choose from ", absl::StrJoin(known.begin(), known.begin() + shown, ", "),
                      shown < known.size() ? ", ..." : "");
}

bool SameKeyword(absl::string_view a, absl::string_view b) { return Folded(a) == Folded(b); }

bool MatchesPattern(absl::string_view pattern, absl::string_view text) {
  size_t at_pattern = 0;
  size_t at_text = 0;
  size_t star = absl::string_view::npos;
  size_t resume = 0;
  while (at_text < text.size()) {
    const bool more = at_pattern < pattern.size();
    if (more && pattern[at_pattern] == '*') {
      star = at_pattern++;
      resume = at_text;
    } else if (more && (pattern[at_pattern] == '?' || pattern[at_pattern] == text[at_text])) {
      ++at_pattern;
      ++at_text;
    } else if (star != absl::string_view::npos) {
      at_pattern = star + 1;
      at_text = ++resume;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at_pattern) == absl::string_view::npos;
}

std::string NumberText(float value) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string Counted(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string Printable(absl::string_view text) {
  std::string printable;
  for (const unsigned char letter : text) {
    if (absl::ascii_iscntrl(letter)) {
      absl::StrAppendFormat(&printable, "\\x%02x", letter);
    } else {
      printable += static_cast<char>(letter);
    }
  }
  return printable;
}

std::string ValidText(absl::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const auto [code, length] = FirstCharacter(bytes);
    if (code == '\n' || (code >= ' ' && code != 0x7F && code != 0xFFFE && code != 0xFFFF)) {
      absl::StrAppend(&text, bytes.substr(0, length));
    } else {
      for (const uint8_t byte : bytes.substr(0, length))
        absl::StrAppendFormat(&text, "\\x%02x", byte);
    }
    bytes.remove_prefix(length);
  }
  return text;
}

int DisplayWidth(absl::string_view text) {
  int width = 0;
  while (!text.empty()) width += TakeColumns(text);
  return width;
}

std::string Padded(absl::string_view text, int width) {
  return absl::StrCat(text, std::string(std::max(0, width - DisplayWidth(text)), ' '));
}

absl::string_view CutToWidth(absl::string_view text, int width) {
  for (absl::string_view rest = text; !rest.empty();) {
    const size_t kept = text.size() - rest.size();
    width -= TakeColumns(rest);
    if (width < 0) return text.substr(0, kept);
  }
  return text;
}

}  // namespace qparity
