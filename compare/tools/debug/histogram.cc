#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "compare/tools/debug/views.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using referee::Array;

constexpr int kHeight = 6;
constexpr int kMargin = 9;

// Evenly spaced levels on the histogram's axis.
struct Grid {
  double lowest = 0;
  double spacing = 1;
  int64_t levels = 0;

  double highest() const { return lowest + spacing * static_cast<double>(levels - 1); }
};

struct Axis {
  double low = INFINITY;
  double high = -INFINITY;
  int columns = 0;

  void Include(double value) {
    if (!std::isfinite(value)) return;
    low = std::min(low, value);
    high = std::max(high, value);
  }
  int ColumnOf(double value) const {
    if (high <= low) return columns / 2;
    return static_cast<int>(std::lround((value - low) / (high - low) * (columns - 1)));
  }
};

// The quantizer that a tensor belongs to, else the first that reads it.
const Node* QuantizerOf(const Frame& frame, const std::string& key) {
  const absl::string_view name = NameOf(key);
  const bool own = name == kInputName || name == kScaledName || name == kClippedName ||
                   name == kLevelName || name == "output";
  if (own && frame.Quantizer(LayerOf(key)) != nullptr) return frame.Quantizer(LayerOf(key));
  if (frame.graph() == nullptr) return nullptr;
  for (const Node& node : frame.graph()->nodes) {
    if (!std::holds_alternative<ops::Quantize>(node.op)) continue;
    const bool variable = frame.graph()->FindVariable(node.inputs[0]) != nullptr;
    if (key == (variable ? BeforeKey(node.inputs[0]) : node.inputs[0])) return &node;
  }
  return nullptr;
}

// Empty unless the selected elements share one grid, on which `values` is at `positions`.
std::optional<Grid> GridFor(const referee::Rounding& inside, const Array& values,
                            const Array& positions, double spacing, const Selection& selection) {
  const auto usable = [&](int64_t i) { return std::isfinite(values[i] + positions[i]); };
  const auto first = std::find_if(selection.indices.begin(), selection.indices.end(), usable);
  if (first == selection.indices.end() || !(spacing > 0) || !std::isfinite(spacing)) {
    return std::nullopt;
  }
  const double origin = values[*first] - positions[*first] * spacing;
  for (const int64_t i : selection.indices) {
    if (inside.lowest[i] != inside.lowest[*first]) return std::nullopt;
    const double slack = 1e-3 + 1e-5 * std::abs(positions[i]);
    if (usable(i) && std::abs((values[i] - origin) / spacing - positions[i]) > slack) {
      return std::nullopt;
    }
  }
  const double levels = inside.highest[*first] - inside.lowest[*first] + 1;
  if (!(levels >= 1 && levels < 0x1p40)) return std::nullopt;
  return Grid{origin + inside.lowest[*first] * spacing, spacing, std::llround(levels)};
}

std::optional<Grid> ListedGrid(const Frame& frame, const std::string& key) {
  const std::optional<int> at = frame.Find(key);
  const calls::Stop* listed = at ? frame.stops()[*at].listed : nullptr;
  if (listed == nullptr || !listed->levels) return std::nullopt;
  const auto [lowest, highest] = *listed->levels;
  if (!(highest >= lowest && std::abs(lowest) + std::abs(highest) < 0x1p40)) return std::nullopt;
  return Grid{lowest, 1, std::llround(std::floor(highest - lowest) + 1)};
}

std::string Bars(const std::vector<int64_t>& counts, int64_t tallest, const Terminal& terminal) {
  constexpr std::array kBlocks = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr int64_t kEighths = 8;
  std::string text;
  for (int row = kHeight - 1; row >= 0; --row) {
    std::string line;
    for (const int64_t count : counts) {
      const double share = std::log1p(count) / std::log1p(tallest);
      const int64_t height = std::llround(std::ceil(share * kHeight * kEighths));
      line += kBlocks[std::clamp<int64_t>(height - row * kEighths, 0, kEighths)];
    }
    line.erase(line.find_last_not_of(' ') + 1);
    absl::StrAppendFormat(&text, "%*s │%s\n", kMargin - 2,
                          row == kHeight - 1 ? absl::StrCat(tallest) : "",
                          terminal.Paint(Style::kAccent, line));
  }
  return text;
}

std::string Ruler(const Axis& axis, const std::optional<Grid>& grid, const Terminal& terminal) {
  std::vector<const char*> marks(axis.columns, "─");
  std::string legend;
  if (grid) {
    const int span = std::max(axis.ColumnOf(grid->highest()) - axis.ColumnOf(grid->lowest), 2);
    int64_t every = 1;
    while ((grid->levels - 1) / every > span / 2) every *= 2;
    // Counted from the middle level, which is 0 on a symmetric grid.
    for (int64_t level = grid->levels / 2 % every; level < grid->levels; level += every) {
      marks[axis.ColumnOf(grid->lowest + grid->spacing * static_cast<double>(level))] = "┴";
    }
    marks[axis.ColumnOf(grid->lowest)] = "[";
    marks[axis.ColumnOf(grid->highest())] = "]";
    legend = Paragraph(
        terminal, absl::StrFormat("[ ] the range of %d levels, %.4g to %.4g; ┴ %s", grid->levels,
                                  grid->lowest, grid->highest(),
                                  every == 1 ? "a level" : absl::StrCat("one level in ", every)));
  }
  const std::string low = absl::StrFormat("%.4g", axis.low);
  return absl::StrFormat("%*s └%s\n%*s%s%*.4g\n%s", kMargin - 2, "", absl::StrJoin(marks, ""),
                         kMargin, "", low, axis.columns - static_cast<int>(low.size()), axis.high,
                         legend);
}

absl::StatusOr<std::string> Chart(const Frame& frame, const Values& values,
                                  const Selection& selection, const std::optional<Grid>& grid,
                                  const Terminal& terminal) {
  Axis axis{.columns = std::clamp(terminal.width - kMargin - 1, 16, 65)};
  for (const std::optional<Array>& side : values.sides) {
    if (!side) continue;
    for (const int64_t index : selection.indices) axis.Include((*side)[index]);
  }
  if (axis.low > axis.high) return BadInput(values.key, " has no finite element to draw");
  if (grid) {
    axis.Include(grid->lowest);
    axis.Include(grid->highest());
  }
  Both<std::vector<int64_t>> counts;
  int64_t tallest = 1;
  for (const int side : {kFollower, kLeader}) {
    if (!values.sides[side]) continue;
    counts[side].resize(axis.columns);
    for (const int64_t index : selection.indices) {
      const double value = (*values.sides[side])[index];
      if (std::isfinite(value)) tallest = std::max(tallest, ++counts[side][axis.ColumnOf(value)]);
    }
  }
  std::string text;
  for (const int side : {kFollower, kLeader}) {
    const bool alike = counts[0] == counts[1];
    if (counts[side].empty() || (alike && side == kLeader)) continue;
    const std::string name = alike ? "both sides" : frame.sides()[side];
    absl::StrAppend(&text, Paragraph(terminal, name + ", counts on a log scale"),
                    Bars(counts[side], tallest, terminal));
  }
  return text + Ruler(axis, grid, terminal);
}

}  // namespace

absl::StatusOr<std::string> HistogramText(Frame& frame, const Values& values,
                                          const Selection& selection, const Terminal& terminal) {
  const Node* quantizer = QuantizerOf(frame, values.key);
  if (quantizer == nullptr) {
    return Chart(frame, values, selection, ListedGrid(frame, values.key), terminal);
  }
  const absl::StatusOr<referee::Rounding> inside = InsideOf(frame, *quantizer, kLeader);
  if (!inside.ok() || inside->has_blocks() || inside->level.shape != values.shape) {
    return Chart(frame, values, selection, std::nullopt, terminal);
  }
  const bool own = LayerOf(values.key) == quantizer->name;
  const bool output = values.key == quantizer->output();
  const double spacing = inside->spacing[selection.indices[0]];
  if (own && !output && NameOf(values.key) != kInputName) {
    return Chart(frame, values, selection,
                 GridFor(*inside, inside->position, inside->position, 1, selection), terminal);
  }
  const std::optional<Grid> grid =
      output ? GridFor(*inside, inside->output.value, inside->level, spacing, selection)
             : GridFor(*inside, values.any(), inside->position, spacing, selection);
  if (grid) return Chart(frame, values, selection, grid, terminal);
  // Channels with scales of their own, or a curved mapping, share a grid only in units of levels.
  QP_ASSIGN_OR_RETURN(const Values scaled,
                      Look(frame, Key(quantizer->name, output ? kLevelName : kScaledName)));
  QP_ASSIGN_OR_RETURN(const std::string chart, HistogramText(frame, scaled, selection, terminal));
  return Paragraph(terminal, "it has no single even grid, so this is " + scaled.key) + chart;
}

}  // namespace qparity::debug
