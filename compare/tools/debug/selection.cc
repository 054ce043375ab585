#include "compare/tools/debug/selection.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

absl::StatusOr<int64_t> ParseIndex(absl::string_view text, int64_t otherwise) {
  int64_t index = otherwise;
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || absl::SimpleAtoi(text, &index)) return index;
  return BadInput("\"", text, "\" is not an index; write a subscript such as [3, 0:8]");
}

// The positions along one axis, and whether the axis stays.
absl::StatusOr<std::pair<std::vector<int64_t>, bool>> SelectAxis(absl::string_view text,
                                                                 int64_t size) {
  const std::vector<absl::string_view> parts = absl::StrSplit(text, ':');
  QP_ASSIGN_OR_RETURN(const int64_t first, ParseIndex(parts[0], 0));
  if (parts.size() == 1) {
    if (absl::StripAsciiWhitespace(text).empty()) return BadInput("an index is missing");
    if (first >= -size && first < size) {
      return std::pair(std::vector{first < 0 ? first + size : first}, false);
    }
    return BadInput("index ", first, " is outside an axis of size ", size);
  }
  QP_ASSIGN_OR_RETURN(const int64_t last, ParseIndex(parts[1], size));
  QP_ASSIGN_OR_RETURN(const int64_t stride, ParseIndex(parts.size() > 2 ? parts[2] : "", 1));
  if (parts.size() > 3 || stride < 1) return BadInput("write a range as FROM:TO or FROM:TO:STRIDE");
  const auto within = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
  };
  std::vector<int64_t> positions;
  for (int64_t at = within(first); at < within(last); at += std::min(stride, size)) {
    positions.push_back(at);
  }
  return std::pair(std::move(positions), true);
}

}  // namespace

absl::StatusOr<Selection> Select(const Shape& shape, absl::string_view subscript) {
  std::vector<absl::string_view> axes;
  if (!subscript.empty()) {
    if (!absl::ConsumePrefix(&subscript, "[") || !absl::ConsumeSuffix(&subscript, "]")) {
      return BadInput("a subscript ends with ], as in [3, 0:8]");
    }
    if (!subscript.empty()) axes = absl::StrSplit(subscript, ',');
  }
  if (axes.size() > shape.size()) {
    return BadInput("too many indices for the shape ", ShapeText(shape));
  }
  axes.resize(shape.size(), ":");
  Selection selection{{}, {0}};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    QP_ASSIGN_OR_RETURN(const auto chosen, SelectAxis(axes[axis], shape[axis]));
    if (chosen.second) selection.shape.push_back(std::ssize(chosen.first));
    std::vector<int64_t> indices;
    indices.reserve(selection.indices.size() * chosen.first.size());
    for (const int64_t outer : selection.indices) {
      for (const int64_t inner : chosen.first) indices.push_back(outer * shape[axis] + inner);
    }
    selection.indices = std::move(indices);
  }
  if (selection.indices.empty()) return BadInput("that selects nothing of ", ShapeText(shape));
  return selection;
}

}  // namespace qparity::debug
