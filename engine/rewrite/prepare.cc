#include <algorithm>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/ops.h"
#include "qparity/rewrite.h"

namespace qparity {
namespace {

constexpr char kRulePayload[] = "qparity/rule";
constexpr char kFusedInto[] = "fused into ";

template <typename... Types>
bool IsAnyOf(const Op& op) {
  return (std::holds_alternative<Types>(op) || ...);
}

bool HasQuantizedForm(const Op& op) {
  return IsAnyOf<ops::Conv2d, ops::ConvTranspose2d, ops::Linear, ops::MatMul, ops::Embedding>(op);
}

bool HasRole(const Layer& layer, Role role) {
  if (role == Role::kInput) return !layer.inputs.empty() && IsDifferentiable(layer.op, 0);
  return role == Role::kOutput ||
         IsAnyOf<ops::Conv2d, ops::ConvTranspose2d, ops::Linear, ops::Embedding, ops::Parameter,
                 ops::BatchNorm, ops::LayerNorm>(layer.op);
}

bool NameMatches(const std::string& pattern, const Layer& layer) {
  return MatchesPattern(pattern, layer.name) || MatchesPattern(pattern + ".*", layer.name);
}

bool TypeMatches(const std::string& type, const Layer& layer) {
  if (const auto* clip = std::get_if<ops::Clip>(&layer.op); clip && SameKeyword(type, "relu6")) {
    return clip->min == 0 && clip->max == 6;
  }
  return SameKeyword(type, OpType(layer.op));
}

// The first entry of each list that matches, or null.
const std::string* MatchingName(const LayerFilter& filter, const Layer& layer) {
  const auto found = absl::c_find_if(
      filter.layers, [&](const std::string& pattern) { return NameMatches(pattern, layer); });
  return found == filter.layers.end() ? nullptr : &*found;
}

const std::string* MatchingType(const LayerFilter& filter, const Layer& layer) {
  const auto found = absl::c_find_if(
      filter.ops, [&](const std::string& type) { return TypeMatches(type, layer); });
  return found == filter.ops.end() ? nullptr : &*found;
}

bool Selects(const LayerFilter& filter, const Layer& layer) {
  if (!layer.shares.empty()) return false;
  if (!filter.layers.empty() && MatchingName(filter, layer) == nullptr) return false;
  if (!filter.ops.empty()) return MatchingType(filter, layer) != nullptr;
  return HasQuantizedForm(layer.op) || absl::c_linear_search(filter.layers, layer.name);
}

absl::Status CheckPattern(const std::string& pattern, const Model& model) {
  const Layer* call = nullptr;
  std::vector<std::string> names;
  for (const Layer& layer : model.layers) {
    names.push_back(layer.name);
    if (!NameMatches(pattern, layer)) continue;
    if (layer.shares.empty()) return absl::OkStatus();
    call = &layer;
  }
  if (call != nullptr) {
    return BadSetting("layers", absl::StrCat(call->name, " shares ", call->shares,
                                             " and follows it; name that layer instead"));
  }
  return BadSetting(
      "layers", absl::StrCat("no layer matches \"", pattern, "\"; ", Suggestion(pattern, names)));
}

absl::Status CheckFilter(const LayerFilter& filter, const Model& model) {
  for (const std::string& pattern : filter.layers) QP_RETURN_IF_ERROR(CheckPattern(pattern, model));
  for (const std::string& type : filter.ops) {
    if (absl::c_any_of(model.layers, [&](const Layer& each) { return TypeMatches(type, each); })) {
      continue;
    }
    std::set<std::string> types;
    for (const Layer& layer : model.layers) types.insert(OpType(layer.op));
    return BadSetting("ops", absl::StrCat("no layer has the op \"", type, "\"; ",
                                          Suggestion(type, {types.begin(), types.end()})));
  }
  return absl::OkStatus();
}

absl::Status CheckRule(const QuantizationRule& rule, const Model& model) {
  QP_RETURN_IF_ERROR(CheckFilter(rule.where, model));
  if (rule.quantizers.empty()) {
    return BadInput("the rule sets no quantizer; set input, weight or output");
  }
  const auto selected = [&](const Layer& layer) { return Selects(rule.where, layer); };
  if (absl::c_none_of(model.layers, selected)) {
    return BadInput(rule.where.ops.empty()
                        ? "the rule matches no layer with a quantized form; list the op types to "
                          "quantize in `ops`"
                        : "no layer matches both `layers` and `ops`; widen one of them");
  }
  for (const auto& entry : rule.quantizers) {
    const auto fits = [&](const Layer& each) {
      return selected(each) && HasRole(each, entry.first);
    };
    if (absl::c_any_of(model.layers, fits)) continue;
    const char* role = RoleName(entry.first);
    return BadSetting(role, absl::StrCat("no layer that the rule matches has ", role,
                                         "s to quantize; remove `", role, "`"));
  }
  return absl::OkStatus();
}

// `excluded by "fc*"`; empty if the layer is not.
std::string Exclusion(const LayerFilter& exclude, const Layer& layer) {
  for (const std::string* match : {MatchingName(exclude, layer), MatchingType(exclude, layer)}) {
    if (match != nullptr) return absl::StrCat("excluded by \"", *match, "\"");
  }
  return "";
}

// Sets the quantizers of a layer that shares no other, and returns why.
std::string Decide(const QuantizationPlan& plan, Layer& layer) {
  if (std::string exclusion = Exclusion(plan.exclude, layer); !exclusion.empty()) {
    layer.quantizers.clear();
    return exclusion;
  }
  std::vector<std::string> sources;
  if (!layer.quantizers.empty()) sources.emplace_back("set on the layer");
  for (size_t index = plan.rules.size(); index-- > 0;) {
    if (!Selects(plan.rules[index].where, layer)) continue;
    const size_t before = layer.quantizers.size();
    for (const auto& [role, quantizer] : plan.rules[index].quantizers) {
      if (HasRole(layer, role)) layer.quantizers.emplace(role, quantizer);
    }
    if (layer.quantizers.size() > before) sources.push_back(absl::StrCat("rule ", index + 1));
  }
  std::erase_if(layer.quantizers, [](const auto& entry) { return entry.second == nullptr; });
  if (!sources.empty()) return absl::StrJoin(sources.rbegin(), sources.rend(), ", ");
  if (std::holds_alternative<ops::Quantize>(layer.op)) return "it is a quantizer itself";
  if (HasQuantizedForm(layer.op)) return "no rule matches it";
  return absl::StrCat(OpType(layer.op), " has no quantized form");
}

using Reasons = std::map<const Layer*, std::string>;

// Each run of fused layers, in order.
std::vector<std::vector<Layer*>> FusedRuns(Model& model) {
  std::map<std::string, std::vector<Layer*>> by_last;
  for (Layer& layer : model.layers) {
    std::vector<Layer*>& run = by_last[layer.name];
    if (layer.fusion != Fusion::kNone && !layer.inputs.empty()) run.swap(by_last[layer.inputs[0]]);
    run.push_back(&layer);
  }
  std::vector<std::vector<Layer*>> runs;
  for (auto& entry : by_last) {
    if (entry.second.size() > 1) runs.push_back(std::move(entry.second));
  }
  return runs;
}

// Fused layers are one to the quantizers: the input is the first's and the output the last's, and
// to exclude any of them is to exclude them all.
void DecideAsOne(const std::vector<Layer*>& run, const LayerFilter& exclude, Reasons& reasons) {
  for (const Layer* excluded : run) {
    const std::string exclusion = Exclusion(exclude, *excluded);
    if (exclusion.empty()) continue;
    for (Layer* layer : run) {
      layer->quantizers.clear();
      if (!Exclusion(exclude, *layer).empty()) continue;
      reasons[layer] = absl::StrCat("fused with ", excluded->name, ", which is ", exclusion);
    }
    return;
  }
  for (size_t index = 1; index < run.size(); ++index) {
    Layer& layer = *run[index];
    layer.quantizers.erase(Role::kInput);
    layer.quantizers.erase(Role::kWeight);
    layer.quantizers.insert(run[index - 1]->quantizers.extract(Role::kOutput));
    reasons[&layer] = kFusedInto + run[0]->name;
  }
}

}  // namespace

absl::StatusOr<PreparedModel> PrepareForQat(Model model, const QuantizationPlan& plan) {
  for (size_t index = 0; index < plan.rules.size(); ++index) {
    absl::Status status = CheckRule(plan.rules[index], model);
    status.SetPayload(kRulePayload, absl::Cord(absl::StrCat(index)));
    QP_RETURN_IF_ERROR(status);
  }
  QP_RETURN_IF_ERROR(CheckFilter(plan.exclude, model));

  Reasons reasons;
  std::map<std::string, const Layer*> earlier;
  for (Layer& layer : model.layers) {
    if (const auto owner = earlier.find(layer.shares); owner != earlier.end()) {
      layer.quantizers = owner->second->quantizers;
      reasons[&layer] = "follows " + layer.shares;
    } else {
      reasons[&layer] = Decide(plan, layer);
    }
    if (!layer.name.empty()) earlier[layer.name] = &layer;
  }
  for (const std::vector<Layer*>& run : FusedRuns(model)) DecideAsOne(run, plan.exclude, reasons);

  std::vector<LayerDecision> decisions;
  for (Layer& layer : model.layers) {
    LayerDecision decision{.layer = layer.name, .op = OpType(layer.op), .reason = reasons[&layer]};
    for (auto& [role, quantizer] : layer.quantizers) {
      QP_ASSIGN_OR_RETURN(quantizer, FitToRole(quantizer, role));
      decision.quantizers[role] = quantizer->spec();
    }
    if (auto* op = std::get_if<ops::Quantize>(&layer.op); op != nullptr && op->quantizer) {
      QP_ASSIGN_OR_RETURN(op->quantizer, FitToRole(op->quantizer, op->role));
    }
    decisions.push_back(std::move(decision));
  }
  return PreparedModel{std::move(model), std::move(decisions)};
}

std::optional<size_t> RuleAtFault(const absl::Status& status) {
  const auto payload = status.GetPayload(kRulePayload);
  size_t index = 0;
  if (!payload || !absl::SimpleAtoi(std::string(*payload), &index)) return std::nullopt;
  return index;
}

std::string DecisionsText(const std::vector<LayerDecision>& decisions) {
  int name_width = 0;
  int op_width = 0;
  for (const LayerDecision& decision : decisions) {
    name_width = std::max(name_width, DisplayWidth(decision.layer));
    op_width = std::max(op_width, static_cast<int>(decision.op.size()));
  }
  std::string text;
  for (const LayerDecision& decision : decisions) {
    const std::string roles =
        absl::StrJoin(decision.quantizers, ", ", [](std::string* out, const auto& entry) {
          absl::StrAppend(out, RoleName(entry.first), " ", entry.second.kind);
        });
    const char* none = decision.reason.starts_with(kFusedInto) ? "none of its own" : "float";
    absl::StrAppendFormat(&text, "%s  %-*s  %s (%s)\n", Padded(decision.layer, name_width),
                          op_width, decision.op, roles.empty() ? none : roles, decision.reason);
  }
  return text;
}

}  // namespace qparity
