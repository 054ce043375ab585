#include "compare/tools/inspect/inspection_text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "compare/tools/inspect/exact_number.h"
#include "engine/core/text.h"
#include "qparity/model.h"

namespace qparity {
namespace {

using Row = std::vector<std::string>;

constexpr size_t kRowsAtEachEnd = 10;
constexpr int kTreeSparklineWidth = 20;
constexpr size_t kLongestProperty = 200;

std::string Rounded(double value) { return absl::StrFormat("%.6g", value); }

std::string StepRange(int64_t count, int64_t first, int64_t last) {
  if (count == 1) return absl::StrCat("step ", first);
  return absl::StrCat(Counted(count, "step"), ", ", first, " to ", last);
}

std::string ShapeLabel(const InspectedTensor& tensor) {
  std::string shape = tensor.shape.empty() ? "scalar" : ShapeText(tensor.shape);
  if (tensor.shape_varies) shape = ShapeText(tensor.shape) + " and others";
  if (!tensor.type || !tensor.type_varies) return shape + TypeSuffix(tensor.type);
  return absl::StrCat(shape, " ", DTypeName(*tensor.type), " and other types");
}

bool IsOneNumber(const InspectedTensor& tensor) {
  return !tensor.shape_varies && ElementCount(tensor.shape) == 1;
}

// A number for each step: the value, or the largest magnitude.
std::vector<double> Curve(const InspectedTensor& tensor) {
  std::vector<double> curve;
  for (const TensorSample& sample : tensor.history) {
    if (IsOneNumber(tensor)) {
      curve.push_back(sample.values[0]);
    } else if (sample.nans > 0) {
      curve.push_back(std::numeric_limits<double>::quiet_NaN());
    } else if (sample.infinities > 0) {
      curve.push_back(std::numeric_limits<double>::infinity());
    } else {
      curve.push_back(std::fmax(0.0, std::fmax(-sample.min, sample.max)));
    }
  }
  return curve;
}

std::string CurveLabel(const InspectedTensor& tensor, const std::vector<double>& curve) {
  return absl::StrCat(IsOneNumber(tensor) ? "" : "max |x| ", Rounded(curve.front()),
                      curve.size() > 1 ? " to " + Rounded(curve.back()) : "");
}

std::string Heading(const Inspection& inspection, const Terminal& terminal) {
  const std::vector<StepContext>& steps = inspection.steps;
  std::string facts =
      steps.empty() ? "no steps" : StepRange(std::ssize(steps), steps[0].step, steps.back().step);
  const int64_t evals =
      std::count_if(steps.begin(), steps.end(), [](const auto& at) { return !at.training(); });
  if (evals > 0) absl::StrAppend(&facts, " (", evals, " eval)");
  if (inspection.plain) facts += "; plain HDF5";
  if (!inspection.finished) {
    absl::StrAppend(&facts, "; ",
                    terminal.Paint(Style::kWarning, "unfinished: still being written, or cut off"));
  }
  const std::string name = terminal.Paint(Style::kBold, Printable(inspection.path));
  std::string text = Wrap(absl::StrCat(name, ": ", facts), terminal.width) + "\n";
  for (const std::string& note : inspection.notes) {
    absl::StrAppend(&text, "  note: ", Wrap(note, terminal.width, 8), "\n");
  }
  return text;
}

std::string Properties(const DumpProperties& properties, const Terminal& terminal) {
  std::vector<Row> rows;
  for (const auto& [name, value] : properties) {
    const bool long_text = value.size() > kLongestProperty || absl::StrContains(value, '\n');
    rows.push_back({terminal.Paint(Style::kDim, Printable(name)),
                    long_text ? absl::StrCat("(", value.size(), " bytes; --json shows them)")
                              : Printable(value)});
  }
  return absl::StrJoin(Aligned(rows, std::numeric_limits<int>::max()), "");
}

std::string Tree(const std::vector<InspectedTensor>& tensors, const Terminal& terminal) {
  std::vector<Row> rows;
  // Tensors outside any layer come first, as they have no heading.
  std::vector<absl::string_view> layers = {""};
  absl::flat_hash_map<absl::string_view, std::vector<size_t>> members = {{"", {}}};
  for (const InspectedTensor& tensor : tensors) {
    const absl::string_view layer = LayerOf(tensor.key);
    if (!members.contains(layer)) layers.push_back(layer);
    members[layer].push_back(rows.size());
    Row row = {Printable(layer.empty() ? tensor.key : NameOf(tensor.key)), ShapeLabel(tensor)};
    if (tensor.history.empty()) {
      row.push_back(StepRange(tensor.steps, tensor.first_step, tensor.last_step));
    } else {
      const std::vector<double> curve = Curve(tensor);
      row.push_back(terminal.Paint(Style::kAccent, Sparkline(curve, kTreeSparklineWidth)));
      row.push_back(CurveLabel(tensor, curve));
    }
    rows.push_back(std::move(row));
  }
  const std::vector<std::string> lines = Aligned(rows, terminal.width);
  std::string text;
  for (const absl::string_view layer : layers) {
    if (!layer.empty())
      absl::StrAppend(&text, terminal.Paint(Style::kBold, Printable(layer)), "\n");
    for (const size_t line : members[layer]) text += lines[line];
  }
  return text;
}

Row HistoryRow(const InspectedTensor& tensor, const TensorSample& sample,
               const Terminal& terminal) {
  Row row = {absl::StrCat(sample.context.step), ModeName(sample.context.mode)};
  if (IsOneNumber(tensor)) {
    row.push_back(ExactNumberText(sample.Exact(0), sample.type));
    return row;
  }
  row.insert(row.end(), {Rounded(sample.min), Rounded(sample.max), Rounded(sample.mean)});
  if (tensor.shape_varies) row.push_back(ShapeText(sample.shape));
  if (sample.nans + sample.infinities > 0) {
    row.push_back(terminal.Paint(
        Style::kBad, absl::StrCat(sample.nans, " NaN, ", sample.infinities, " infinite")));
  }
  return row;
}

std::string History(const Inspection& inspection, const Terminal& terminal, bool all_rows) {
  const InspectedTensor& tensor = inspection.tensors[0];
  const std::string title =
      absl::StrCat(terminal.Paint(Style::kBold, Printable(tensor.key)), ": ", ShapeLabel(tensor),
                   ", ", StepRange(tensor.steps, tensor.first_step, tensor.last_step));
  std::string text = Wrap(title, terminal.width) + "\n";
  if (const std::vector<double> curve = Curve(tensor); curve.size() > 1) {
    absl::StrAppend(&text, "  ",
                    terminal.Paint(Style::kAccent, Sparkline(curve, terminal.width - 2)), "\n  ",
                    CurveLabel(tensor, curve), "\n\n");
  }
  std::vector<Row> rows = {IsOneNumber(tensor) ? Row{"step", "mode", "value"}
                                               : Row{"step", "mode", "min", "max", "mean"}};
  if (tensor.shape_varies) rows[0].emplace_back("shape");
  for (std::string& label : rows[0]) label = terminal.Paint(Style::kDim, label);
  for (const TensorSample& sample : tensor.history) {
    rows.push_back(HistoryRow(tensor, sample, terminal));
  }
  std::vector<std::string> lines = Aligned(rows, terminal.width);
  if (!all_rows && tensor.history.size() > 3 * kRowsAtEachEnd) {
    const auto gap = lines.erase(lines.begin() + 1 + kRowsAtEachEnd, lines.end() - kRowsAtEachEnd);
    lines.insert(gap, absl::StrCat("  ... ", tensor.history.size() - 2 * kRowsAtEachEnd,
                                   " more; --all shows them\n"));
  }
  return text + absl::StrJoin(lines, "");
}

std::string Values(const std::vector<InspectedTensor>& tensors, const Terminal& terminal) {
  std::string text;
  for (const InspectedTensor& tensor : tensors) {
    for (const TensorSample& sample : tensor.history) {
      absl::StrAppend(&text, "\n", terminal.Paint(Style::kBold, Printable(tensor.key)), " at step ",
                      sample.context.step, "\n");
      // A paragraph for each run along the last axis.
      const size_t run = sample.shape.empty() ? 1 : sample.shape.back();
      for (size_t begin = 0; begin < sample.values.size(); begin += run) {
        Row numbers;
        for (size_t i = 0; i < run; ++i)
          numbers.push_back(ExactNumberText(sample.Exact(begin + i), sample.type));
        const std::string label =
            absl::StrCat("  ", ShapeText(Coordinates(sample.shape, begin)), "  ");
        absl::StrAppend(&text, label,
                        Wrap(absl::StrJoin(numbers, " "), terminal.width, DisplayWidth(label)),
                        "\n");
      }
    }
  }
  return text;
}

}  // namespace

std::vector<std::string> Aligned(const std::vector<Row>& rows, int width) {
  std::vector<int> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], DisplayWidth(row[i]));
  }
  std::vector<std::string> lines;
  for (const Row& row : rows) {
    std::string& line = lines.emplace_back();
    int used = 0;
    int padding = 0;
    for (size_t i = 0; i < row.size(); ++i) {
      if (i > 0 && used + 2 + widths[i] > width) {
        line += "\n  ";
        used = 2;
        padding = 0;
      }
      absl::StrAppend(&line, std::string(padding + 2, ' '), row[i]);
      used += 2 + widths[i];
      padding = widths[i] - DisplayWidth(row[i]);
    }
    line += '\n';
  }
  return lines;
}

std::string InspectionText(const Inspection& inspection, const Terminal& terminal, bool all_rows) {
  std::string text = Heading(inspection, terminal);
  if (!inspection.query.tensors) text += Properties(inspection.properties, terminal);
  if (inspection.tensors.empty()) return text + "\nIt holds no tensors.\n";
  const bool one = inspection.query.tensors && inspection.tensors.size() == 1;
  absl::StrAppend(
      &text, "\n",
      one ? History(inspection, terminal, all_rows) : Tree(inspection.tensors, terminal));
  if (inspection.query.values) text += Values(inspection.tensors, terminal);
  return text;
}

std::string Sparkline(const std::vector<double>& values, int width) {
  constexpr std::array kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const size_t columns = std::min<size_t>(values.size(), std::max(width, 1));
  std::vector<long double> means;
  long double low = std::numeric_limits<long double>::infinity();
  long double high = -low;
  for (size_t column = 0; column < columns; ++column) {
    const size_t begin = column * values.size() / columns;
    const size_t end = (column + 1) * values.size() / columns;
    long double sum = 0;
    for (size_t i = begin; i < end; ++i) sum += values[i];
    means.push_back(static_cast<double>(sum / (end - begin)));
    if (!std::isfinite(sum)) continue;
    low = std::min(low, means.back());
    high = std::max(high, means.back());
  }
  std::string line;
  for (const long double mean : means) {
    if (!std::isfinite(mean)) {
      line += '!';
    } else {
      line += kBars[high > low ? std::lround((mean - low) / (high - low) * (kBars.size() - 1)) : 0];
    }
  }
  return line;
}

}  // namespace qparity
