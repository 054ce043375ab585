#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "compare/storage/dump/dtype.h"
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

// For an element of a tensor of this type. Empty stands for a type that is not known.
inline std::string ExactNumberText(long double value, std::optional<DType> type) {
  if (type && EpsilonOf(*type) == 0) return absl::StrFormat("%.0Lf", value);
  if (type != DType::kFloat64 || std::isnan(value))
    return ExactNumberText(static_cast<double>(value));
  std::array<char, 32> text;
  return {text.data(),
          std::to_chars(text.data(), text.data() + text.size(), static_cast<double>(value)).ptr};
}

// What follows a tensor's shape where it is listed. float32 goes without saying.
inline std::string TypeSuffix(std::optional<DType> type) {
  return type && type != DType::kFloat32 ? absl::StrCat(" ", DTypeName(*type)) : "";
}

}  // namespace qparity
