#include "compare/judge/text/verdict_json.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/core/text.h"

namespace qparity {
namespace {

using OrderedJson = nlohmann::ordered_json;

// A name that is not UTF-8 must not cost the verdict.
std::string Dump(const OrderedJson& json) {
  return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

OrderedJson TextOrNull(const std::string& text) {
  return text.empty() ? OrderedJson() : OrderedJson(text);
}

// JSON has no infinity and no NaN, so those are "inf", "-inf" and "nan".
OrderedJson Number(double value) {
  if (std::isnan(value)) return "nan";
  return std::isfinite(value) ? OrderedJson(value)
                              : OrderedJson(NumberText(static_cast<float>(value)));
}

OrderedJson CallJson(const CallSite& call) {
  OrderedJson json = {{"op", TextOrNull(call.op)},
                      {"source", TextOrNull(call.source)},
                      {"code", TextOrNull(call.code)}};
  if (!call.kernel.empty()) json["kernel"] = call.kernel;
  return json;
}

OrderedJson FindingJson(const Verdict& verdict, const Finding& finding) {
  OrderedJson json = {{"step", finding.step},
                      {"layer", finding.layer},
                      {"tensor", finding.tensor},
                      {"side", TextOrNull(finding.side)},
                      {"cause", TextOrNull(finding.cause)},
                      {"explanation", TextOrNull(finding.explanation)},
                      {"mode", ModeName(finding.mode)},
                      {"phase", PhaseName(finding.phase)},
                      {"probe", finding.probe},
                      {"pass", TextOrNull(finding.pass)},
                      {"detail", TextOrNull(finding.detail)}};
  json.update(CallJson(finding.call));
  if (!finding.pass_reason.empty()) json["pass_reason"] = finding.pass_reason;
  if (finding.rank) json["rank"] = *finding.rank;
  if (!finding.scale.empty()) json["scale"] = finding.scale;
  if (!finding.other_call.op.empty()) json["other_call"] = CallJson(finding.other_call);
  if (!finding.detail.empty()) return json;
  json["element"] = std::vector<int64_t>(finding.element.begin(), finding.element.end());
  for (const int side : {0, 1}) {
    if (!verdict.sides[side].empty() && finding.judged_alone.value_or(side) == side)
      json["values"][verdict.sides[side]] = Number(finding.values[side]);
  }
  json["expected"] = finding.expected ? Number(*finding.expected) : OrderedJson();
  json["bound"] = Number(finding.bound);
  json["differing"] = finding.differing;
  json["size"] = finding.size;
  return json;
}

OrderedJson RuleJson(const RuleUse& use) {
  OrderedJson differences = OrderedJson::array();
  for (const auto& [difference, step] : use.let_through) {
    differences.push_back(
        {{"tensor", difference.second}, {"cause", TextOrNull(difference.first)}, {"step", step}});
  }
  return {{"rule", use.rule},
          {"matched", use.matched},
          {"let_through", std::move(differences)},
          {"narrower", use.narrower}};
}

OrderedJson ConventionJson(const Convention& convention) {
  return {{"layers", convention.layers},
          {"kind", convention.kind},
          {"format", TextOrNull(convention.format)},
          {"ties", TextOrNull(convention.ties)},
          {"levels", TextOrNull(convention.levels)},
          {"rate", TextOrNull(convention.rate)},
          {"start", TextOrNull(convention.start)},
          {"scale", TextOrNull(convention.scale)},
          {"gradient", TextOrNull(convention.gradient)},
          {"eval", TextOrNull(convention.eval)},
          {"fed",
           {{"ties", convention.ties_fed},
            {"clipped", convention.clipped_fed},
            {"infinities", convention.infinities_fed}}}};
}

}  // namespace

std::string VerdictJson(const Verdict& verdict, const JsonFigures& figures,
                        const std::map<std::string, std::string>& texts,
                        const std::vector<Convention>& conventions) {
  OrderedJson json = {
      {"verdict", OutcomeName(verdict.outcome)},
      {"steps", verdict.steps},
      {"compared", verdict.compared},
      {"first", verdict.first ? FindingJson(verdict, *verdict.first) : OrderedJson()},
      {"reason", TextOrNull(verdict.reason)},
      {"elided", verdict.elided},
      {"near_ties", verdict.near_ties},
      {"notes", verdict.notes}};
  json["findings"] = OrderedJson::array();
  if (verdict.first) json["findings"].push_back(FindingJson(verdict, *verdict.first));
  for (const Finding& each : verdict.later) json["findings"].push_back(FindingJson(verdict, each));
  if (const std::optional<Worth>& worth = verdict.worth) {
    json["worth"] = {{"examined_steps", worth->examined_steps},
                     {"calls", worth->calls},
                     {"without_oracle", worth->without_oracle},
                     {"median_error", Number(worth->median_error)},
                     {"smallest_error", Number(worth->smallest_error)},
                     {"layer", worth->layer},
                     {"op", worth->op}};
    if (worth->compiled_ops > 0) {
      json["worth"]["compiled_ops"] = worth->compiled_ops;
      json["worth"]["eager_ops"] = worth->eager_ops;
    }
  }
  for (const LayerGap& each : verdict.layers) {
    json["layers"].push_back({{"layer", each.layer},
                              {"levels_off", Number(each.levels_off)},
                              {"quantized", each.quantized},
                              {"sqnr_db", Number(each.sqnr_db)}});
  }
  if (const std::optional<OutputGap>& gap = verdict.outputs) {
    json["outputs"] = {{"largest", Number(gap->largest)},
                       {"sqnr_db", Number(gap->sqnr_db)},
                       {"same_class", gap->same_class},
                       {"predictions", gap->predictions}};
  }
  if (verdict.steps_after > 0) json["steps_after"] = verdict.steps_after;
  for (const RuleUse& use : verdict.rules) json["rules"].push_back(RuleJson(use));
  if (const std::optional<Coverage>& coverage = verdict.coverage) {
    json["coverage"] = {{"eval_steps", coverage->eval_steps},
                        {"audited_steps", coverage->audited_steps},
                        {"ties", coverage->ties},
                        {"clipped", coverage->clipped},
                        {"probed_quantizers", coverage->probed_quantizers}};
  }
  for (const QuantizerUse& each : verdict.quantizers) {
    json["quantizers"].push_back({{"layer", each.layer},
                                  {"format", TextOrNull(each.format)},
                                  {"values", each.values},
                                  {"overflowed", each.overflowed},
                                  {"flushed", each.flushed}});
  }
  for (const Convention& each : conventions) json["conventions"].push_back(ConventionJson(each));
  if (const std::optional<Drift>& drift = verdict.drift) {
    json["drift"] = {{"step", drift->step},
                     {"weights", Number(drift->weights)},
                     {"gradients", Number(drift->gradients)},
                     {"loss", Number(drift->loss)}};
  }
  for (const auto& [field, numbers] : figures) {
    for (const auto& [name, number] : numbers) json[field][name] = Number(number);
  }
  for (const auto& [field, text] : texts) json[field] = text;
  return Dump(json);
}

std::string TextsJson(const std::map<std::string, std::string>& texts) { return Dump(texts); }

}  // namespace qparity
