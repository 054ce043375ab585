#include "compare/diff/recorded_finding.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "engine/core/json.h"

namespace qparity {
namespace {

using Json = nlohmann::json;

std::string Text(const Json& json) { return json.is_null() ? "" : json.get<std::string>(); }

// "nan", "inf" and "-inf" are texts.
double Number(const Json& json) {
  return json.is_string() ? std::strtod(Text(json).c_str(), nullptr) : json.get<double>();
}

Finding FindingOf(const Json& json, const Both<std::string>& sides) {
  Finding finding{.step = WholeFromJson(json.at("step")),
                  .mode = Text(json.at("mode")) == "eval" ? Mode::kEval : Mode::kTrain,
                  .probe = json.at("probe").get<bool>(),
                  .layer = Text(json.at("layer")),
                  .tensor = Text(json.at("tensor")),
                  .detail = Text(json.at("detail")),
                  .side = Text(json.at("side")),
                  .cause = Text(json.at("cause")),
                  .explanation = Text(json.at("explanation"))};
  for (int phase = 0; phase <= static_cast<int>(Phase::kEnd); ++phase) {
    if (Text(json.at("phase")) == PhaseName(static_cast<Phase>(phase))) {
      finding.phase = static_cast<Phase>(phase);
    }
  }
  if (!finding.side.empty()) finding.side_reason = "as the run found";
  if (finding.side == "both") finding.kind = Finding::Kind::kAudit;
  if (!finding.detail.empty()) return finding;
  for (const Json& index : json.at("element")) finding.element.push_back(WholeFromJson(index));
  for (const int side : {0, 1}) finding.values[side] = Number(json.at("values").at(sides[side]));
  if (!json.at("expected").is_null()) finding.expected = Number(json.at("expected"));
  finding.bound = Number(json.at("bound"));
  finding.differing = WholeFromJson(json.at("differing"));
  finding.size = WholeFromJson(json.at("size"));
  return finding;
}

}  // namespace

std::optional<Finding> RecordedFinding(const std::filesystem::path& path,
                                       const Both<std::string>& sides) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return std::nullopt;
  try {
    std::ifstream file(path);
    return FindingOf(Json::parse(file).at("first"), sides);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace qparity
