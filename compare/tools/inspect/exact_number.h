#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <string>

#include "engine/core/text.h"

namespace qparity {

// The shortest text that reads back as the same number: as a float32 if it is a fraction that
// fits one. Whole numbers keep all their digits.
inline std::string ExactNumberText(double value) {
  if (std::isnan(value)) return "nan";
  const bool whole = std::abs(value) <= 0x1p53 && value == std::trunc(value);
  if (!whole && static_cast<float>(value) == value) return NumberText(static_cast<float>(value));
  std::array<char, 32> text;
  char* const end = text.data() + text.size();
  return {text.data(), whole ? std::to_chars(text.data(), end, value, std::chars_format::fixed).ptr
                             : std::to_chars(text.data(), end, value).ptr};
}

}  // namespace qparity
