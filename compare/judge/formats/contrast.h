#pragma once

#include <optional>
#include <string>

#include "compare/judge/formats/evidence.h"
#include "qparity/model.h"

namespace qparity::formats {

// A quantizer's answers, and the format that explains them if one does.
struct Subject {
  std::string name;
  Evidence& evidence;
  std::optional<Settings> format;
};

struct Contrast {
  // Empty unless one convention explains the difference.
  std::string cause;
  std::string explanation;
  // Set if one of the two is wrong by any convention.
  std::optional<int> wrong;
};

// How two quantizers differ that had the same inputs. Empty if it is by rounding errors alone, by
// their random numbers or by what their scales come from, or if no format explains either.
std::optional<Contrast> ContrastOf(const Both<Subject>& subjects);

}  // namespace qparity::formats
