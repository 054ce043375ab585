#include "compare/tools/report/page_data.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "compare/judge/text/local_paths.h"
#include "compare/tools/inspect/exact_number.h"
#include "compare/tools/report/calls_data.h"
#include "engine/core/text.h"

namespace qparity::report {
namespace {

using Json = nlohmann::json;

// As text, since JSON has no infinity and no NaN.
std::string Number(double value) {
  if (std::isnan(value)) return "nan";
  const auto narrow = static_cast<float>(value);
  return narrow == value ? NumberText(narrow) : absl::StrFormat("%.9g", value);
}

Json Number(const std::optional<double>& value) { return value ? Json(Number(*value)) : Json(); }

std::string Letter(Standing standing) { return {static_cast<char>(standing)}; }

// Twenty to a factor of ten, with a ratio of 1 at 160.
char RatioByte(float ratio) {
  const double level = std::clamp(std::round(160 + 20 * std::log10(double{ratio})), 0.0, 255.0);
  return static_cast<char>(static_cast<unsigned char>(level));
}

// Little-endian float32 in base64. A series that never changes is given once.
std::string Summaries(const Series& series, int side) {
  std::string bytes;
  bool constant = true;
  for (const Cell& cell : series.cells) {
    constant = constant && cell.summary[side] == series.cells.front().summary[side];
    const auto bits = std::bit_cast<uint32_t>(cell.summary[side]);
    for (int shift = 0; shift < 32; shift += 8) bytes += static_cast<char>(bits >> shift);
  }
  return absl::Base64Escape(constant ? bytes.substr(0, sizeof(float)) : bytes);
}

Json SeriesJson(const Series& series, int64_t steps_per_column) {
  const int64_t first = series.cells.front().position / steps_per_column;
  std::string standings;
  std::string ratios;
  for (const Cell& cell : series.cells) {
    standings.resize(cell.position / steps_per_column - first, ' ');
    standings += Letter(cell.standing);
    ratios += RatioByte(cell.ratio);
  }
  ratios.erase(ratios.find_last_not_of('\0') + 1);
  Json summaries = Json::array({Summaries(series, 0)});
  if (std::string second = Summaries(series, 1); summaries[0] != second) {
    summaries.push_back(std::move(second));
  }
  return {{"key", Printable(series.entry.key)},
          {"layer", Printable(series.entry.layer)},
          {"phase", PhaseName(series.entry.phase)},
          {"summary", series.summarized_by},
          {"finding", series.has_finding},
          {"first", first},
          {"standings", standings},
          {"ratios", absl::Base64Escape(ratios)},
          {"summaries", summaries}};
}

// Each is its first step, its last, and the mode of its steps.
Json ColumnsJson(const std::vector<StepContext>& steps, int64_t steps_per_column) {
  Json columns = Json::array();
  for (auto begin = steps.begin(); begin != steps.end();) {
    const auto end = begin + std::min(steps_per_column, steps.end() - begin);
    const Mode mode = begin->mode;
    const bool one_mode = std::all_of(begin, end, [&](const auto& x) { return x.mode == mode; });
    columns.push_back({begin->step, (end - 1)->step, one_mode ? ModeName(mode) : "train and eval"});
    begin = end;
  }
  return columns;
}

Json TensorJson(const TensorSnapshot& tensor) {
  Json json = {{"key", Printable(tensor.entry.key)},
               {"layer", Printable(tensor.entry.layer)},
               {"phase", PhaseName(tensor.entry.phase)},
               {"standing", Letter(tensor.standing)},
               {"ratio", Number(tensor.ratio)},
               {"low", Number(tensor.low)},
               {"high", Number(tensor.high)},
               {"worst", Json::array()}};
  for (const std::optional<Distribution>& side : tensor.sides) {
    json["sides"].push_back(side ? Json{{"shape", ShapeText(side->shape)},
                                        {"type", TypeSuffix(side->type)},
                                        {"min", Number(side->min)},
                                        {"max", Number(side->max)},
                                        {"mean", Number(side->mean)},
                                        {"notFinite", side->not_finite},
                                        {"bins", side->bins}}
                                 : Json());
  }
  if (json["sides"][0] == json["sides"][1]) json["sides"].erase(1);
  for (const DifferingElement& element : tensor.worst) {
    const auto text = [&](int side) {
      const std::optional<DType> type = tensor.sides[side].value_or(Distribution()).type;
      return type && IsWide(*type) ? ExactNumberText(element.values[side], type)
                                   : Number(static_cast<double>(element.values[side]));
    };
    json["worst"].push_back(
        Json::array({ShapeText(element.place), text(0), text(1), Number(element.bound)}));
  }
  return json;
}

Json SnapshotJson(const Snapshot& snapshot) {
  Json json = {{"step", snapshot.context.step},
               {"mode", ModeName(snapshot.context.mode)},
               {"source", Printable(snapshot.source)},
               {"tensors", Json::array()},
               {"quantizers", Json::array()}};
  for (const TensorSnapshot& tensor : snapshot.tensors) {
    json["tensors"].push_back(TensorJson(tensor));
  }
  for (const calls::Quantizer& quantizer : snapshot.quantizers) {
    Json row = {{"layer", Printable(quantizer.layer)}, {"kind", Printable(quantizer.kind)}};
    for (const calls::QuantizerFigures& side : quantizer.sides) {
      row["sides"].push_back({{"saturation", Number(side.saturation)},
                              {"error", Number(side.error)},
                              {"signal", Number(side.signal)}});
    }
    json["quantizers"].push_back(std::move(row));
  }
  return json;
}

Json GraphJson(const Graph& graph) {
  Json nodes = Json::array({{{"name", kDataLayer}, {"op", "batch"}, {"inputs", Json::array()}}});
  for (const Node& node : graph.nodes) {
    Json inputs = Json::array();
    for (const std::string& key : node.inputs) {
      const bool is_target = key == InputKey("target");
      if (!is_target && graph.FindVariable(key) == nullptr) {
        inputs.push_back(Printable(LayerOf(key)));
      }
    }
    const auto* quantize = std::get_if<ops::Quantize>(&node.op);
    nodes.push_back({{"name", Printable(node.name)},
                     {"op", quantize ? quantize->quantizer->spec().kind : OpType(node.op)},
                     {"settings", SettingsText(OpSettings(node.op))},
                     {"quantizer", quantize != nullptr},
                     {"inputs", inputs}});
  }
  return nodes;
}

}  // namespace

std::string PageData(const RunFolder& run, const Graph* graph, const LabelledLines& modules,
                     const std::vector<StepContext>& steps, const History& history,
                     const std::vector<Snapshot>& snapshots) {
  Both<std::string> sides = WithoutLocalPaths(run.verdict).sides;
  if (run.OneRun()) sides = {run.dumps[0].header.side, run.dumps[1].header.side};
  Json json = {{"sides", Json::array({Printable(sides[0]), Printable(sides[1])})},
               {"plannedSteps", run.dumps[0].header.planned_steps},
               {"steps", steps.size()},
               {"columns", ColumnsJson(steps, history.steps_per_column())},
               {"graph", graph ? GraphJson(*graph) : Json()},
               {"modules", Json::array()},
               {"series", Json::array()},
               {"snapshots", Json::array()}};
  if (const Finding* finding = run.StoredFinding()) {
    json["finding"] = {{"step", finding->step},
                       {"layer", Printable(finding->layer)},
                       {"phase", PhaseName(finding->phase)},
                       {"op", Printable(finding->call.op)}};
  }
  for (const auto& [path, kind] : modules) {
    json["modules"].push_back(Json::array({Printable(path), Printable(kind)}));
  }
  for (const Series& series : history.series()) {
    json["series"].push_back(SeriesJson(series, history.steps_per_column()));
  }
  for (const Snapshot& snapshot : snapshots) {
    json["snapshots"].push_back(SnapshotJson(snapshot));
    if (snapshot.listing != nullptr) json["calls"] = CallsJson(*snapshot.listing);
  }
  return absl::StrReplaceAll(json.dump(-1, ' ', false, Json::error_handler_t::replace),
                             {{"<", "\\u003c"}});
}

}  // namespace qparity::report
