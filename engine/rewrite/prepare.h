#pragma once  // Public API.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model/model.h"

namespace qparity {

struct LayerFilter {
  // Patterns with `*` and `?`. One that matches "stage1" also matches "stage1.conv".
  std::vector<std::string> layers;
  // Op types: "conv2d".
  std::vector<std::string> ops;
};

// Gives quantizers to the layers that match both lists; an empty list matches every layer. Only
// convolutions, linear layers, matrix products and embeddings have a quantized form. Any other
// layer is reached only by its exact name or by its op type.
struct QuantizationRule {
  LayerFilter where;
  // Null undoes an earlier rule for that role.
  std::map<Role, QuantizerPtr> quantizers;
};

struct QuantizationPlan {
  // Role by role, a later rule beats an earlier one, and a layer's own quantizer beats them all.
  std::vector<QuantizationRule> rules;
  // Layers that match either list stay in float, whatever else is said of them.
  LayerFilter exclude;
};

// What became of one layer.
struct LayerDecision {
  std::string layer;
  std::string op;
  // Empty if it was left in float.
  std::map<Role, QuantizerSpec> quantizers;
  // "rule 2", "excluded by \"fc*\"", "relu has no quantized form"
  std::string reason;
};

struct PreparedModel {
  Model model;
  std::vector<LayerDecision> decisions;
};

// Prepares a model for quantization-aware training, keeping names and weights. A layer's own null
// quantizer keeps that role in float, and calls that share a layer follow it. A name, an op type
// or a rule that matches nothing is an error. Fused layers are quantized, or excluded, as one.
absl::StatusOr<PreparedModel> PrepareForQat(Model model, const QuantizationPlan& plan);

// The index of the rule that an error of PrepareForQat is about; none for the exclusions.
// SettingAtFault gives the part: "layers", "ops" or a role.
std::optional<size_t> RuleAtFault(const absl::Status& status);

// One line for each layer.
std::string DecisionsText(const std::vector<LayerDecision>& decisions);

}  // namespace qparity
