#include "engine/onnx/origins.h"

#include <algorithm>
#include <functional>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "engine/onnx/own_metadata.h"

namespace qparity::onnx {
namespace {

using Trains = Origin::Trains;

bool IsOfLayer(const std::string& name) {
  return name.ends_with("weight") || name.ends_with("bias");
}

// What PyTorch's older exporter calls the results of its constant folding.
bool IsAnonymous(const std::string& name) {
  return name.starts_with("onnx::") || absl::c_all_of(name, absl::ascii_isdigit);
}

std::string ScopeOf(const Node& node) {
  return node.name.starts_with('/') ? node.name.substr(0, node.name.rfind('/')) : "";
}

// The newer exporter names its nodes in this way, and a simplifier its initializers. Both merge
// equal tensors without a trace.
bool MergesSilently(const File& file) {
  return absl::c_any_of(file.nodes,
                        [](const Node& node) { return node.name.starts_with("node_"); }) ||
         absl::c_any_of(file.initializers,
                        [](const auto& entry) { return entry.first.starts_with('/'); });
}

}  // namespace

Origins::Origins(const File& file) : file_(file), fx_(file) {
  if (file.producer == kProducer) writer_ = Writer::kQparity;
  if (file.producer == "pytorch" && !MergesSilently(file)) writer_ = Writer::kTorchScript;
  for (const auto& [name, constant] : file.initializers) {
    stored_[name] = Describe(name, constant, /*in_node=*/false);
  }
  for (const Node& node : file.nodes) {
    if (node.type == "Identity") {
      AddAlias(node);
    } else if (node.type != "Constant") {
      types_in_[ScopeOf(node)].push_back(node.type);
    } else if (const auto value = node.attributes.find("value"); value != node.attributes.end()) {
      if (const auto* constant = std::get_if<Constant>(&value->second)) {
        stored_[node.outputs[0]] = Describe(node.outputs[0], *constant, /*in_node=*/true);
      }
    }
    if (node.type == "Add" && absl::c_any_of(node.inputs, IsOfLayer)) {
      biased_.insert(node.inputs.begin(), node.inputs.end());
    }
  }
  weights_in_nodes_ = file.initializers.empty() && file.producer != "pytorch" &&
                      absl::c_any_of(file.nodes, [](const Node& node) {
                        return node.type == "Conv" || node.type == "Gemm" || node.type == "MatMul";
                      });
}

Origins::Stored Origins::Describe(const std::string& name, const Constant& constant, bool in_node) {
  const std::vector<double>& values = constant.values;
  return {name, constant.type, in_node, values.size() == 1,
          absl::c_adjacent_find(values, std::not_equal_to()) == values.end()};
}

// The older exporter stores equal tensors once, and gives the others their names with an Identity.
void Origins::AddAlias(const Node& identity) {
  if (identity.inputs.size() != 1 || !stored_.contains(identity.inputs[0])) return;
  const std::string& name = identity.outputs[0];
  Stored alias = stored_.at(identity.inputs[0]);
  const bool is_merge = writer_ == Writer::kTorchScript && !name.starts_with('/');
  if (is_merge || IsOfLayer(name)) alias.name = name;
  stored_[name] = alias;
}

std::vector<std::string> Origins::Names() const {
  std::vector<std::string> names = fx_.StateNames();
  for (const auto& entry : stored_) names.push_back(entry.first);
  return names;
}

std::optional<Origin> Origins::Of(const Node& node, size_t port) const {
  const auto found = stored_.find(node.inputs[port]);
  if (found == stored_.end()) return std::nullopt;
  const Stored& stored = found->second;
  if (stored.type == Type::kInt64 || stored.type == Type::kBool) return Origin{stored.name};
  if (stored.in_node && !weights_in_nodes_) {
    // A converted model has no parameters left, only their levels.
    return Origin{stored.name, RangeOf(stored.type) ? Trains::kYes : Trains::kNo};
  }
  if (writer_ == Writer::kQparity) return FromQparity(stored);
  if (writer_ == Writer::kTorchScript) return FromTorchScript(stored, node);
  if (!fx_.empty()) {
    if (auto origin = fx_.OriginOf(node, port, stored.name, stored.is_number)) return origin;
  }
  return FromOther(stored);
}

Origin Origins::FromQparity(const Stored& stored) const {
  // A name that is taken gets underscores.
  const bool trains = IsOfLayer(stored.name.substr(0, stored.name.find_last_not_of('_') + 1)) &&
                      !file_.metadata.contains(FrozenKey(stored.name));
  return trains ? Origin::Parameter(stored.name) : Origin{stored.name};
}

// It stores parameters and buffers alike, and a buffer may well be called `bias`. So only a
// layer's own weight and bias are known.
Origin Origins::FromTorchScript(const Stored& stored, const Node& node) const {
  const bool folded = IsAnonymous(stored.name);
  const bool known = folded ? HasFoldedWeight(node) : IsOfLayer(stored.name);
  return {
      .name = stored.name,
      .as_weight = known ? Trains::kYes : Trains::kUnknown,
      .elsewhere = Trains::kUnknown,
      .identity = folded ? Origin::Identity::kCopied : Origin::Identity::kExact,
      .module = known ? ScopeOf(node) : "",
      .flaw =
          folded && !known
              ? "was worked out from a parameter or a buffer; export with do_constant_folding=False"
              : ""};
}

// Whether it is a convolution with its batch norm folded in, or a linear layer.
bool Origins::HasFoldedWeight(const Node& node) const {
  if (node.type == "Conv") return node.inputs.size() == 3 && IsAnonymous(node.inputs[2]);
  if (node.type != "MatMul") return false;
  // Without a bias it is a module's only node. The model's own `forward` is no such module.
  const std::string scope = ScopeOf(node);
  return biased_.contains(node.outputs[0]) ||
         (scope.empty() ? file_.nodes.size() : types_in_.at(scope).size()) == 1;
}

Origin Origins::FromOther(const Stored& stored) const {
  Origin origin = fx_.Named(stored.name)
                      .value_or(Origin{stored.name, Trains::kYes, Trains::kUnknownUnlessNumber});
  if (stored.is_uniform) origin.identity = Origin::Identity::kMerged;
  return origin;
}

}  // namespace qparity::onnx
