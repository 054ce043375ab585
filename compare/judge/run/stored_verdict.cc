#include "compare/judge/run/stored_verdict.h"

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "compare/judge/text/local_paths.h"
#include "compare/judge/text/verdict_json.h"
#include "engine/core/json.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using Json = nlohmann::json;

std::string Text(const Json& json) { return json.is_null() ? "" : json.get<std::string>(); }

// "nan", "inf" and "-inf" are texts.
double NumberIn(const Json& json) {
  return json.is_string() ? std::strtod(Text(json).c_str(), nullptr) : json.get<double>();
}

CallSite CallSiteOf(const Json& json) {
  return {Text(json.value("op", Json())), Text(json.value("source", Json())),
          Text(json.value("code", Json())), Text(json.value("kernel", Json()))};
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
                  .explanation = Text(json.at("explanation")),
                  .pass = Text(json.value("pass", Json())),
                  .pass_reason = Text(json.value("pass_reason", Json()))};
  for (int phase = 0; phase <= static_cast<int>(Phase::kEnd); ++phase) {
    if (Text(json.at("phase")) == PhaseName(static_cast<Phase>(phase))) {
      finding.phase = static_cast<Phase>(phase);
    }
  }
  finding.side_reason = json.value("side_reason", finding.side.empty() ? "" : "as the run found");
  if (json.value("by_referee", finding.side == "both")) finding.kind = Finding::Kind::kAudit;
  finding.index = WholeFromJson(json.value("index", Json(0)));
  finding.call = CallSiteOf(json);
  finding.scale = json.value("scale", "");
  if (json.contains("rank")) finding.rank = WholeFromJson(json.at("rank"));
  finding.other_call = CallSiteOf(json.value("other_call", Json::object()));
  if (!finding.detail.empty()) return finding;
  for (const Json& index : json.at("element")) finding.element.push_back(WholeFromJson(index));
  const Json& values = json.at("values");
  if (values.size() == 1) finding.judged_alone = values.contains(sides[0]) ? 0 : 1;
  for (const int side : {0, 1}) {
    if (finding.judged_alone.value_or(side) == side)
      finding.values[side] = NumberIn(values.at(sides[side]));
  }
  if (!json.at("expected").is_null()) finding.expected = NumberIn(json.at("expected"));
  finding.bound = NumberIn(json.at("bound"));
  finding.differing = WholeFromJson(json.at("differing"));
  finding.size = WholeFromJson(json.at("size"));
  return finding;
}

RuleUse RuleUseOf(const Json& json) {
  RuleUse use{.rule = Text(json.at("rule")), .matched = json.at("matched").get<bool>()};
  for (const Json& each : json.at("let_through")) {
    use.let_through[{Text(each.at("cause")), Text(each.at("tensor"))}] =
        WholeFromJson(each.at("step"));
  }
  json.at("narrower").get_to(use.narrower);
  return use;
}

Worth WorthOf(const Json& json) {
  Worth worth{.examined_steps = WholeFromJson(json.at("examined_steps")),
              .median_error = NumberIn(json.at("median_error")),
              .smallest_error = NumberIn(json.at("smallest_error")),
              .layer = Text(json.at("layer")),
              .op = Text(json.at("op")),
              .compiled_ops = WholeFromJson(json.value("compiled_ops", Json(0))),
              .eager_ops = WholeFromJson(json.value("eager_ops", Json(0)))};
  for (const auto& [oracle, count] : json.at("calls").items())
    worth.calls[oracle] = WholeFromJson(count);
  json.at("without_oracle").get_to(worth.without_oracle);
  return worth;
}

LayerGap LayerGapOf(const Json& json) {
  return {.layer = Text(json.at("layer")),
          .levels_off = NumberIn(json.at("levels_off")),
          .quantized = json.at("quantized").get<bool>(),
          .sqnr_db = NumberIn(json.at("sqnr_db"))};
}

OutputGap OutputGapOf(const Json& json) {
  return {.largest = NumberIn(json.at("largest")),
          .sqnr_db = NumberIn(json.at("sqnr_db")),
          .same_class = WholeFromJson(json.at("same_class")),
          .predictions = WholeFromJson(json.at("predictions"))};
}

// With what a verdict's JSON leaves out.
Json StoredFinding(Json json, const Finding& finding) {
  json["side_reason"] = finding.side_reason;
  json["by_referee"] = finding.kind == Finding::Kind::kAudit;
  json["index"] = finding.index;
  return json;
}

Verdict VerdictOf(const Json& json, const Both<std::string>& sides) {
  Verdict verdict{.sides = json.value("sides", sides),
                  .steps = WholeFromJson(json.at("steps")),
                  .compared = WholeFromJson(json.at("compared")),
                  .elided = WholeFromJson(json.at("elided")),
                  .reason = Text(json.at("reason"))};
  verdict.steps_after = WholeFromJson(json.value("steps_after", Json(0)));
  if (!json.at("first").is_null()) verdict.first = FindingOf(json.at("first"), verdict.sides);
  for (const Json& each : json.value("later", Json::array()))
    verdict.later.push_back(FindingOf(each, verdict.sides));
  if (json.contains("worth")) verdict.worth = WorthOf(json.at("worth"));
  for (const Json& each : json.value("layers", Json::array()))
    verdict.layers.push_back(LayerGapOf(each));
  if (json.contains("outputs")) verdict.outputs = OutputGapOf(json.at("outputs"));
  for (const Json& each : json.value("quantizers", Json::array())) {
    verdict.quantizers.push_back(
        {Text(each.at("layer")), Text(each.at("format")), WholeFromJson(each.at("values")),
         WholeFromJson(each.at("overflowed")), WholeFromJson(each.at("flushed"))});
  }
  for (const Json& use : json.value("rules", Json::array()))
    verdict.rules.push_back(RuleUseOf(use));
  json.at("notes").get_to(verdict.notes);
  verdict.Conclude();
  return verdict;
}

}  // namespace

std::string StoredVerdictText(const Verdict& verdict) {
  const Verdict portable = WithoutLocalPaths(verdict);
  Json json = Json::parse(VerdictJson(portable));
  json["sides"] = portable.sides;
  if (portable.first) json["first"] = StoredFinding(json["first"], *portable.first);
  for (size_t i = 0; i < portable.later.size(); ++i)
    json["later"].push_back(StoredFinding(json["findings"][i + 1], portable.later[i]));
  json.erase("findings");
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

absl::StatusOr<Verdict> ReadStoredVerdict(const std::string& text, const Both<std::string>& sides) {
  try {
    return VerdictOf(Json::parse(text), sides);
  } catch (const std::exception& error) {
    return BadInput("its run's verdict cannot be read (", error.what(), "); record it again");
  }
}

}  // namespace qparity
