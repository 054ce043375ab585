#include "scenario/read_quantizers.h"

#include <utility>

#include "engine/core/text.h"

namespace qparity::scenario {
namespace {

absl::StatusOr<QuantizerPtr> ReadQuantizer(const Value& value, Role role) {
  QuantizerSpec spec;
  if (value.Is<std::string>()) {
    spec.kind = std::get<std::string>(value.content);
    if (SameKeyword(spec.kind, "none")) return QuantizerPtr();
  } else if (value.Is<Value::Table>()) {
    QP_RETURN_IF_ERROR(value.Require("kind", "\"paddle.abs_max\"").status());
    QP_RETURN_IF_ERROR(value.Read("kind", spec.kind));
    QP_ASSIGN_OR_RETURN(spec.settings, value.SettingsExcept({"kind"}));
  } else {
    return value.MustBe("a quantizer's kind, { kind = ..., bits = ... } or \"none\"");
  }
  QP_ASSIGN_OR_RETURN(QuantizerPtr quantizer, value.Locate(MakeQuantizer(spec)));
  const Settings given = quantizer->spec().settings;
  for (const auto& [name, fitting] : quantizer->SpecFor(role).settings) {
    if (!spec.settings.contains(name) || given.at(name) == fitting) continue;
    return value.Error(name, " must be ", SettingText(fitting), " for the ", RoleName(role),
                       "; leave it out, and it follows the role");
  }
  return FitToRole(std::move(quantizer), role);
}

absl::StatusOr<QuantizationRule> ReadRule(const Value& table) {
  QP_RETURN_IF_ERROR(table.CheckKeys({"layers", "ops", "input", "weight", "output"}));
  for (const Value& entry : table.items) {
    if (entry.AsList().empty()) return entry.Error(entry.key, " is empty; fill or remove it");
  }
  QuantizationRule rule;
  QP_ASSIGN_OR_RETURN(rule.where, ReadFilter(table));
  QP_ASSIGN_OR_RETURN(rule.quantizers, ReadQuantizers(table));
  return rule;
}

absl::Status SetBits(int64_t bits, PreparedModel& prepared) {
  bool changed = false;
  const auto change = [&](QuantizerPtr& quantizer) -> absl::Status {
    QuantizerSpec spec = quantizer->spec();
    if (!spec.settings.contains("bits")) return absl::OkStatus();
    spec.settings["bits"] = bits;
    QP_ASSIGN_OR_RETURN(quantizer, At(spec.kind, MakeQuantizer(spec)));
    changed = true;
    return absl::OkStatus();
  };
  for (size_t index = 0; index < prepared.model.layers.size(); ++index) {
    Layer& layer = prepared.model.layers[index];
    if (auto* op = std::get_if<ops::Quantize>(&layer.op)) QP_RETURN_IF_ERROR(change(op->quantizer));
    for (auto& [role, quantizer] : layer.quantizers) {
      QP_RETURN_IF_ERROR(change(quantizer));
      prepared.decisions[index].quantizers[role] = quantizer->spec();
    }
  }
  return changed ? absl::OkStatus() : BadInput("no quantizer has a bit width to set; leave it out");
}

}  // namespace

absl::StatusOr<std::map<Role, QuantizerPtr>> ReadQuantizers(const Value& table) {
  std::map<Role, QuantizerPtr> quantizers;
  for (const Role role : {Role::kInput, Role::kWeight, Role::kOutput}) {
    const Value* value = table.Find(RoleName(role));
    if (value == nullptr) continue;
    QP_ASSIGN_OR_RETURN(quantizers[role], ReadQuantizer(*value, role));
  }
  return quantizers;
}

absl::StatusOr<LayerFilter> ReadFilter(const Value& table) {
  LayerFilter filter;
  QP_RETURN_IF_ERROR(table.Read("layers", filter.layers));
  QP_RETURN_IF_ERROR(table.Read("ops", filter.ops));
  return filter;
}

absl::StatusOr<PreparedModel> Quantized(Model model, const Value& root,
                                        std::optional<int64_t> bits) {
  QuantizationPlan plan;
  std::vector<const Value*> rules;
  if (const Value* list = root.Find("quantize")) rules = list->AsList();
  for (const Value* rule : rules) {
    QP_ASSIGN_OR_RETURN(plan.rules.emplace_back(), ReadRule(*rule));
  }
  const Value exclude = root.Section("exclude");
  QP_RETURN_IF_ERROR(exclude.CheckKeys({"layers", "ops"}));
  QP_ASSIGN_OR_RETURN(plan.exclude, ReadFilter(exclude));

  absl::StatusOr<PreparedModel> prepared = PrepareForQat(std::move(model), plan);
  if (!prepared.ok()) {
    const std::optional<size_t> rule = RuleAtFault(prepared.status());
    return (rule ? *rules[*rule] : exclude).Locate(prepared.status());
  }
  if (bits) {
    const std::string place = absl::StrCat(root.file->string(), " with --bits ", *bits);
    QP_RETURN_IF_ERROR(At(place, SetBits(*bits, *prepared)));
  }
  return prepared;
}

}  // namespace qparity::scenario
