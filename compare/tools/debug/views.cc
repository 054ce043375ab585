#include "compare/tools/debug/views.h"
#include "compare/judge/formats/traits.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "compare/judge/text/verdict_text.h"
#include "compare/tools/debug/call_views.h"
#include "compare/tools/inspect/exact_number.h"
#include "compare/tools/inspect/inspection_text.h"
#include "engine/core/text.h"

namespace qparity::debug {
namespace {

using referee::Array;
using Row = std::vector<std::string>;

// One for each side that has the tensor, and one for the referee.
struct Column {
  std::string name;
  const Array* array;
  // -1 for the referee.
  int side;
};

std::vector<Column> ColumnsOf(const Frame& frame, const Values& values) {
  std::vector<Column> columns;
  for (const int side : {kFollower, kLeader}) {
    if (!values.sides[side]) continue;
    columns.push_back({Printable(frame.sides()[side]), &*values.sides[side], side});
  }
  if (values.referee() != nullptr) {
    columns.push_back({frame.listing() ? "float64" : "referee", &values.referee()->value, -1});
  }
  return columns;
}

std::string CellText(const Column& column, const Values& values, int64_t index) {
  if (column.side < 0 || !IsWide(values.types[column.side]))
    return ValueText((*column.array)[index]);
  return ExactNumberText(values.Exact(column.side, index), values.types[column.side]);
}

std::string TypesText(const Values& values) {
  const auto& [a, b] = values.types;
  if (values.sides[0] && values.sides[1] && a != b) {
    return absl::StrCat(" ", DTypeName(a), " and ", DTypeName(b));
  }
  return TypeSuffix(values.sides[0] ? a : b);
}

bool Judged(const Values& values) {
  return !values.allowed.empty() && values.sides[0] && values.sides[1];
}

Row Heading(const std::vector<Column>& columns, bool with_gap) {
  Row heading = {""};
  for (const Column& column : columns) heading.push_back(column.name);
  if (with_gap) heading.insert(heading.end(), {"gap", "allowed"});
  return heading;
}

Row ElementRow(const std::vector<Column>& columns, const Values& values, int64_t index,
               bool with_gap, const Terminal& terminal) {
  Row row = {values.shape.empty() ? "value" : ElementText(values.shape, index)};
  std::vector<std::string> wrong;
  for (const Column& column : columns) {
    row.push_back(CellText(column, values, index));
    if (column.side < 0 || !values.Wrong(column.side, index)) continue;
    row.back() = terminal.Paint(Style::kBad, row.back());
    wrong.push_back(column.name);
  }
  if (with_gap) {
    row.push_back(absl::StrFormat("%.3g", values.Gap(index)));
    row.push_back(absl::StrFormat("%.3g", values.allowed[index]));
  }
  if (!wrong.empty()) {
    row.push_back(terminal.Paint(Style::kBad, "<- " + (wrong.size() == 1 ? wrong[0] : "both")));
  } else if (values.Diverges(index)) {
    row.push_back(terminal.Paint(Style::kBad, "<- diverges"));
  }
  return row;
}

std::vector<Row> RangeRows(const std::vector<Column>& columns,
                           const std::vector<std::vector<double>>& numbers) {
  std::vector<Row> rows = {{"min"}, {"max"}, {"mean"}, {"NaN"}, {"infinite"}};
  bool finite = true;
  for (size_t column = 0; column < columns.size(); ++column) {
    TensorSample sample;
    Summarize(numbers[column], sample);
    rows[0].push_back(ValueText(sample.min));
    rows[1].push_back(ValueText(sample.max));
    rows[2].push_back(absl::StrFormat("%.6g", sample.mean));
    rows[3].push_back(absl::StrCat(sample.nans));
    rows[4].push_back(absl::StrCat(sample.infinities));
    finite = finite && sample.nans + sample.infinities == 0;
  }
  if (finite) rows.resize(3);
  return rows;
}

template <typename Test>
int64_t CountElements(const Values& values, Test test) {
  int64_t count = 0;
  for (int64_t i = 0; i < values.size(); ++i) count += test(i) ? 1 : 0;
  return count;
}

std::string InElements(int64_t count, int64_t size) {
  return size > 1 && count > 0 ? absl::StrCat(" in ", count, " of ", size, " elements") : "";
}

std::pair<Style, std::string> Standing(Frame& frame, const Values& values) {
  const std::optional<int> stop = frame.Find(values.key);
  if (stop && frame.FindingAt(*stop)) {
    const Finding& finding = *frame.FindingAt(*stop);
    if (!finding.detail.empty()) return {Style::kBad, "DIVERGES: " + finding.detail};
    const Stop& at = frame.stops()[*stop];
    if (at.is_call() && !finding.judged_alone) return {Style::kBad, "DIVERGES: it starts here"};
    const char* what = finding.judged_alone ? "DIVERGES from float64" : "DIVERGES from the referee";
    if (finding.kind != Finding::Kind::kAudit) what = "DIVERGES";
    // The count is the check's.
    if (at.listed != nullptr && frame.Changed(values.key)) return {Style::kBad, what};
    return {Style::kBad, what + InElements(finding.differing, finding.size)};
  }
  for (const int side : {kLeader, kFollower}) {
    if (values.sides[side]) continue;
    const int64_t wrong =
        CountElements(values, [&](int64_t i) { return values.Wrong(1 - side, i); });
    const std::string absent = absl::StrCat(values.absent[side], " on ", frame.sides()[side]);
    if (wrong == 0) return {Style::kDim, absent};
    return {Style::kBad, absl::StrCat(absent, "; ", frame.sides()[1 - side], " is WRONG",
                                      InElements(wrong, values.size()))};
  }
  const int64_t differing = CountElements(values, [&](int64_t i) { return values.Differs(i); });
  if (differing == 0) return {Style::kGood, "equal"};
  const std::string where = InElements(differing, values.size());
  const bool beyond = CountElements(values, [&](int64_t i) { return values.Diverges(i); }) > 0;
  if (frame.listing() != nullptr && (!Judged(values) || beyond)) {
    double largest = 0;
    for (int64_t i = 0; i < values.size(); ++i) largest = std::max(largest, values.Gap(i));
    return {Style::kWarning, absl::StrFormat("differs%s, by at most %.3g", where, largest)};
  }
  if (!Judged(values)) return {Style::kWarning, "differs" + where};
  if (const AcceptedDifference* rule = frame.rules().MayAccept(frame.stops()[*stop].entry)) {
    return {Style::kWarning, absl::StrCat("differs", where, "; accepted: ", rule->reason)};
  }
  return {Style::kGood, "agrees within its bound"};
}

std::string RangeOf(const Array& array) {
  TensorSample sample;
  Summarize(array.values, sample);
  return absl::StrFormat("%.6g", sample.min) +
         (sample.min < sample.max ? absl::StrFormat(" to %.6g", sample.max) : "");
}

// What the numbers of a stop inside a quantizer don't show.
std::string FactsOf(const Frame& frame, const Stop& stop) {
  if (stop.reported() || stop.stage == Stage::kObserve) return "";
  const absl::StatusOr<referee::Rounding> inside =
      InsideOf(frame, *frame.Quantizer(stop.entry.layer), kLeader);
  if (!inside.ok()) return "";
  const std::vector<double>& positions = inside->position.values;
  if (stop.stage == Stage::kBlockScale) {
    const Op& op = frame.Quantizer(stop.entry.layer)->op;
    return "the scale of each element's block: " +
           formats::FormatText(std::get<ops::Quantize>(op).quantizer->spec().settings);
  }
  if (stop.stage == Stage::kScale && inside->has_blocks())
    return "the input over its block's scale";
  if (stop.stage == Stage::kScale) {
    return absl::StrCat("the input in units of one level, which is ", RangeOf(inside->spacing));
  }
  if (stop.stage == Stage::kClip) {
    const int64_t clipped = CountClipped(*inside);
    const std::string ends = absl::StrCat("the lowest level is ", RangeOf(inside->lowest),
                                          " and the highest ", RangeOf(inside->highest), "; ");
    return absl::StrFormat(
        "%s%d of %s clipped (%.3g%%)", inside->has_blocks() ? "" : ends, clipped,
        Counted(std::ssize(positions), "element"),
        100 * static_cast<double>(clipped) / static_cast<double>(positions.size()));
  }
  const int64_t ties = std::count_if(positions.begin(), positions.end(),
                                     [](double at) { return at - std::floor(at) == 0.5; });
  return absl::StrCat(Counted(ties, "element"), " exactly between two levels");
}

std::string SummaryTable(const Frame& frame, const Values& values, const Terminal& terminal) {
  const std::vector<Column> columns = ColumnsOf(frame, values);
  const std::vector<int64_t> worst = values.size() == 1 ? std::vector<int64_t>{0} : values.Worst(1);
  const bool with_gap = Judged(values) && !worst.empty() && values.Gap(worst[0]) > 0;
  std::vector<Row> rows;
  if (values.size() > 1) {
    std::vector<std::vector<double>> numbers;
    numbers.reserve(columns.size());
    for (const Column& column : columns) numbers.push_back(column.array->values);
    rows = RangeRows(columns, numbers);
  }
  rows.insert(rows.begin(), Heading(columns, with_gap));
  if (!worst.empty()) {
    rows.push_back(ElementRow(columns, values, worst[0], with_gap, terminal));
    if (values.size() > 1) rows.back()[0] = "worst " + rows.back()[0];
  }
  return Table(terminal, std::move(rows));
}

}  // namespace

std::string ValueText(double value) {
  const auto narrow = static_cast<float>(value);
  if (std::isinf(narrow) && !std::isinf(value)) return absl::StrFormat("%.8g", value);
  return std::isnan(value) ? "nan" : NumberText(narrow);
}

std::string ElementText(const Shape& shape, int64_t index) {
  return shape.empty() ? "" : ShapeText(Coordinates(shape, index));
}

std::string ElementLine(const Frame& frame, const Values& values, int64_t index) {
  return absl::StrJoin(ColumnsOf(frame, values), "   ",
                       [&](std::string* out, const Column& column) {
                         absl::StrAppend(out, column.name, " ", CellText(column, values, index));
                       });
}

std::string PlaceText(const Frame& frame, const Stop& stop, const Terminal& terminal) {
  return absl::StrCat(StepText(frame), ", ",
                      terminal.Paint(Style::kAccent, Printable(stop.entry.layer)), ", ",
                      terminal.Paint(Style::kBold, StageName(stop.stage)), "\n");
}

std::string BlameText(const Finding& finding, const Terminal& terminal) {
  std::string text;
  for (const auto& [label, line] : BlameLines(finding)) text += Labelled(terminal, label, line);
  return text;
}

std::string TitleText(Frame& frame, const Values& values, const Terminal& terminal) {
  const auto [style, standing] = Standing(frame, values);
  const std::string title =
      absl::StrCat(Printable(values.key), values.shape.empty() ? "" : " " + ShapeText(values.shape),
                   TypesText(values), ": ", terminal.Paint(style, Printable(standing)),
                   frame.Changed(values.key) ? " (changed)" : "");
  return absl::StrCat("  ", Wrap(title, terminal.width, 2), "\n");
}

std::string StopText(Frame& frame, int stop, const Terminal& terminal) {
  const Stop& at = frame.stops()[stop];
  std::string text = PlaceText(frame, at, terminal);
  std::vector<std::string> notes;
  if (at.listed != nullptr) {
    text += CallsText(frame, at, terminal);
    if (!frame.Changed(at.key)) notes = at.listed->notes;
  }
  if (const absl::StatusOr<Values> values = Look(frame, at.key); values.ok()) {
    absl::StrAppend(&text, TitleText(frame, *values, terminal),
                    SummaryTable(frame, *values, terminal));
    notes.insert(notes.end(), {FactsOf(frame, at), values->note});
  } else {
    const bool told = frame.FindingAt(stop) && !frame.FindingAt(stop)->detail.empty();
    notes.emplace_back(told ? "DIVERGES: " + frame.FindingAt(stop)->detail
                            : std::string(values.status().message()));
  }
  for (const std::string& line : notes) {
    if (!line.empty()) text += Paragraph(terminal, line);
  }
  const std::optional<Finding>& finding = frame.FindingAt(stop);
  if (!finding) return text;
  text += BlameText(*finding, terminal);
  return at.listed == nullptr || at.is_call() ? text : text + BlamedCallsText(*finding, terminal);
}

std::string ElementsText(const Frame& frame, const Values& values,
                         const std::vector<int64_t>& indices, int64_t most,
                         const Terminal& terminal) {
  const std::vector<Column> columns = ColumnsOf(frame, values);
  const bool with_gap = Judged(values) && std::any_of(indices.begin(), indices.end(),
                                                      [&](int64_t i) { return values.Gap(i) > 0; });
  std::vector<Row> rows = {Heading(columns, with_gap)};
  const int64_t left_out = std::ssize(indices) - most;
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    if (left_out > 0 && i == most / 2) {
      rows.push_back({"..."});
      i += left_out;
    }
    rows.push_back(ElementRow(columns, values, indices[i], with_gap, terminal));
  }
  std::string text = Table(terminal, std::move(rows));
  if (left_out > 0) {
    text += Paragraph(terminal, absl::StrCat(left_out, " more; give a subscript, or see `worst`"));
  }
  return text;
}

std::string StatisticsText(const Frame& frame, const Values& values, const Selection& selection,
                           const Terminal& terminal) {
  const std::vector<Column> columns = ColumnsOf(frame, values);
  std::vector<std::vector<double>> numbers(columns.size());
  std::array<Row, 3> more = {Row{"rms"}, Row{"zeros"}, Row{"distinct"}};
  for (size_t column = 0; column < columns.size(); ++column) {
    const int side = columns[column].side;
    const bool wide = side >= 0 && IsWide(values.types[side]);
    std::vector<long double> finite;
    double squares = 0;
    for (const int64_t index : selection.indices) {
      const double value = numbers[column].emplace_back((*columns[column].array)[index]);
      if (!std::isfinite(value)) continue;
      finite.push_back(wide ? values.Exact(side, index) : static_cast<float>(value));
      squares += value * value;
    }
    std::sort(finite.begin(), finite.end());
    const auto count = static_cast<double>(std::max<size_t>(1, finite.size()));
    more[0].push_back(absl::StrFormat("%.6g", std::sqrt(squares / count)));
    more[1].push_back(absl::StrCat(std::count(finite.begin(), finite.end(), 0.0F)));
    more[2].push_back(absl::StrCat(std::unique(finite.begin(), finite.end()) - finite.begin()));
  }
  std::vector<Row> rows = RangeRows(columns, numbers);
  rows.insert(rows.begin(), Heading(columns, /*with_gap=*/false));
  rows.insert(rows.end(), more.begin(), more.end());
  int64_t differing = 0;
  double largest = 0;
  for (const int64_t index : selection.indices) {
    if (!values.Differs(index)) continue;
    ++differing;
    largest = std::max(largest, values.Gap(index));
  }
  std::string text = Table(terminal, std::move(rows));
  if (differing == 0) return text;
  return text +
         Paragraph(terminal,
                   absl::StrFormat("the sides differ in %d of %s, by at most %.3g", differing,
                                   Counted(std::ssize(selection.indices), "element"), largest));
}

}  // namespace qparity::debug
