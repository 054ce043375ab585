#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/cord.h"
#include "engine/core/text.h"
#include "engine/model/checks.h"
#include "qparity/core.h"
#include "qparity/model.h"

namespace qparity {
namespace {

constexpr char kLayerPayload[] = "qparity/layer";
// No variable's shape depends on the batch size, so any size shows whether the layers fit.
constexpr int64_t kTrialBatch = 2;

absl::Status BlameLayer(const std::string& layer, const absl::Status& cause) {
  absl::Status status = At("layer " + layer, cause);
  cause.ForEachPayload(
      [&](absl::string_view url, const absl::Cord& payload) { status.SetPayload(url, payload); });
  status.SetPayload(kLayerPayload, absl::Cord(layer));
  return status;
}

template <typename Map>
std::vector<std::string> NamesIn(const Map& map) {
  std::vector<std::string> names;
  names.reserve(map.size());
  for (const auto& entry : map) names.push_back(entry.first);
  return names;
}

class GraphBuilder {
 public:
  absl::StatusOr<Graph> Build(const Model& model, const Optimizer& optimizer) && {
    graph_.inputs = model.inputs;
    graph_.optimizer = optimizer;
    shapes_ = InputShapes(graph_, kTrialBatch);
    for (const ModelInput& input : model.inputs) {
      QP_RETURN_IF_ERROR(Claim(input.name));
      QP_RETURN_IF_ERROR(CheckInput(input));
      results_[input.name] = InputKey(input.name);
    }
    if (model.layers.empty()) return BadInput("the model has no layers; add one");
    for (const Layer& layer : model.layers) {
      if (layer.fusion == Fusion::kJoined && std::holds_alternative<ops::BatchNorm>(layer.op) &&
          layer.inputs.size() == 1) {
        joined_norms_[layer.inputs[0]] = &layer;
      }
    }
    for (const Layer& layer : model.layers) {
      const absl::Status added = AddLayer(layer);
      if (!added.ok()) return BlameLayer(layer.name, added);
    }
    QP_ASSIGN_OR_RETURN(graph_.output, ResultOf("output", model.output));
    if (!model.loss.empty()) {
      QP_ASSIGN_OR_RETURN(graph_.loss, ResultOf("loss", model.loss));
      if (ElementCount(shapes_.at(graph_.loss)) != 1) {
        return BlameLayer(model.loss, BadInput("the loss must be one number; use a loss op"));
      }
    }
    QP_RETURN_IF_ERROR(GiveWeights(model.weights));
    return std::move(graph_);
  }

 private:
  absl::Status Claim(const std::string& name) {
    QP_RETURN_IF_ERROR(CheckName(name));
    if (!taken_.insert(name).second) {
      return BadSetting("name", absl::StrCat("the name \"", name, "\" is taken; pick another"));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> ResultOf(const char* setting, const std::string& name) const {
    const auto found = results_.find(name);
    if (found != results_.end()) return found->second;
    return BadSetting(setting, absl::StrCat("no earlier layer or input is named \"", name, "\"; ",
                                            Suggestion(name, NamesIn(results_))));
  }

  absl::StatusOr<const Layer*> Earlier(const char* setting, const std::string& name) const {
    const auto found = layers_.find(name);
    if (found == layers_.end()) {
      return BadSetting(setting, absl::StrCat("no earlier layer is named \"", name, "\"; ",
                                              Suggestion(name, NamesIn(layers_))));
    }
    const Layer* layer = found->second;
    return layer->shares.empty() ? layer : Earlier(setting, layer->shares);
  }

  absl::Status AddLayer(const Layer& layer) {
    const Layer* owner = &layer;
    if (!layer.shares.empty()) {
      QP_ASSIGN_OR_RETURN(owner, Earlier("shares", layer.shares));
      if (owner->op.index() != layer.op.index()) {
        return BadSetting("shares", absl::StrCat("it cannot share ", owner->name, ", which is a ",
                                                 OpType(owner->op), "; give both the same op"));
      }
    }
    QP_RETURN_IF_ERROR(CheckHooks(layer));
    if (layer.fusion != Fusion::kNone) QP_RETURN_IF_ERROR(CheckFused(layer));
    Node node{.name = layer.name, .op = layer.op, .mode = layer.mode};
    for (const std::string& input : layer.inputs) {
      QP_ASSIGN_OR_RETURN(std::string key, ResultOf("inputs", input));
      const int port = node.data_inputs++;
      QP_RETURN_IF_ERROR(RunHooks(layer, *owner, When::kPre, port, key));
      if (IsDifferentiable(layer.op, port)) {
        const std::string suffix =
            port == 0 ? ".input_quant" : absl::StrCat(".input", port + 1, "_quant");
        QP_RETURN_IF_ERROR(Quantize(layer, *owner, Role::kInput, suffix, key));
      }
      node.inputs.push_back(key);
    }
    QP_ASSIGN_OR_RETURN(std::string result, Compute(layer, *owner, std::move(node)));
    QP_RETURN_IF_ERROR(Quantize(layer, *owner, Role::kOutput, ".output_quant", result));
    QP_RETURN_IF_ERROR(RunHooks(layer, *owner, When::kPost, 0, result));
    results_[layer.name] = result;
    layers_[layer.name] = &layer;
    return absl::OkStatus();
  }

  static absl::Status CheckHooks(const Layer& layer) {
    for (const LayerHook& each : layer.hooks) {
      if (!layer.shares.empty()) {
        return BadInput("it runs the hooks of ", layer.shares, "; put hook ", each.name, " there");
      }
      const int64_t ports = each.when == When::kPre ? std::ssize(layer.inputs) : 1;
      if (each.port >= 0 && each.port < ports) continue;
      return BadInput("hook ", each.name, " is on a value that the layer does not have; it has ",
                      Counted(ports, each.when == When::kPre ? "input" : "output"));
    }
    return absl::OkStatus();
  }

  absl::Status CheckFused(const Layer& layer) const {
    const auto before = layer.inputs.size() == 1 ? layers_.find(layer.inputs[0]) : layers_.end();
    if (before == layers_.end()) return BadInput("it is fused, so it must take one earlier layer");
    const bool is_norm = std::holds_alternative<ops::BatchNorm>(layer.op);
    if (layer.fusion == Fusion::kFolded && !is_norm) return BadInput("only a batch norm can fold");
    const auto has = [](const Layer& each, When when, Role role) {
      return each.quantizers.contains(role) ||
             std::any_of(each.hooks.begin(), each.hooks.end(),
                         [&](const LayerHook& hook) { return hook.when == when; });
    };
    if (has(*before->second, When::kPost, Role::kOutput) || has(layer, When::kPre, Role::kInput)) {
      return BadInput("it is fused with ", before->first, ", so no hook or quantizer can sit ",
                      "between them; remove it, or add it before fusing");
    }
    return absl::OkStatus();
  }

  // Adds the layer's own node, which has its data inputs, and gives the key of its result.
  absl::StatusOr<std::string> Compute(const Layer& layer, const Layer& owner, Node node) {
    if (layer.fusion == Fusion::kFolded) {
      QP_RETURN_IF_ERROR(Claim(layer.name));
      return node.inputs[0];
    }
    QP_RETURN_IF_ERROR(Complete(node, owner.name, &owner));
    if (layer.quantizers.contains(Role::kWeight)) {
      if (!HasWeight(node)) return BadInput("it has no weight; remove its weight quantizer");
      const auto norm = joined_norms_.find(layer.name);
      if (norm != joined_norms_.end() && std::holds_alternative<ops::Conv2d>(node.op)) {
        return ComputeFolded(layer, owner, *norm->second, std::move(node));
      }
      QP_RETURN_IF_ERROR(
          Quantize(layer, owner, Role::kWeight, ".weight_quant", node.inputs[node.data_inputs]));
    }
    return graph_.nodes.emplace_back(std::move(node)).output();
  }

  // As PyTorch's ConvBn2d: the weight is scaled, quantized and applied, and the output is scaled
  // back, so that the batch norm still sees the convolution's statistics.
  absl::StatusOr<std::string> ComputeFolded(const Layer& layer, const Layer& owner,
                                            const Layer& norm, Node conv) {
    QP_ASSIGN_OR_RETURN(const Signature variables,
                        SignatureOf(norm.op, {shapes_.at(conv.output())}));
    const std::string gamma = Key(norm.name, "weight");
    const std::string variance = Key(norm.name, "running_var");
    QP_RETURN_IF_ERROR(Declare(gamma, KindOfParameters(&norm), variables.parameters[0]));
    QP_RETURN_IF_ERROR(Declare(variance, Variable::Kind::kBuffer, variables.buffers[1]));
    const double eps = std::get<ops::BatchNorm>(norm.op).eps;

    QP_ASSIGN_OR_RETURN(conv.inputs[1], AddPart(layer, owner, ".fold", ops::FoldNorm{eps},
                                                {conv.inputs[1], gamma, variance}));
    QP_RETURN_IF_ERROR(Quantize(layer, owner, Role::kWeight, ".weight_quant", conv.inputs[1]));
    std::vector<std::string> operands = {conv.output(), gamma, variance};
    if (std::exchange(std::get<ops::Conv2d>(conv.op).bias, false)) {
      operands.push_back(conv.inputs.back());
      conv.inputs.pop_back();
    }
    graph_.nodes.push_back(std::move(conv));
    return AddPart(layer, owner, ".unfold", ops::FoldNorm{eps, /*undo=*/true}, std::move(operands));
  }

  static Variable::Kind KindOfParameters(const Layer* owner) {
    const bool trainable = owner == nullptr || owner->trainable;
    return trainable ? Variable::Kind::kParameter : Variable::Kind::kFrozenParameter;
  }

  static bool HasWeight(const Node& node) {
    return std::ssize(node.inputs) > node.data_inputs &&
           NameOf(node.inputs[node.data_inputs]) == "weight";
  }

  // Sends `key` through the layer's quantizer for `role`, if it has one.
  absl::Status Quantize(const Layer& layer, const Layer& owner, Role role,
                        const std::string& suffix, std::string& key) {
    const auto found = layer.quantizers.find(role);
    if (found == layer.quantizers.end()) return absl::OkStatus();
    const QuantizerPtr& quantizer = found->second;
    if (quantizer != nullptr && quantizer->SpecFor(role) != quantizer->spec()) {
      return BadInput("its ", RoleName(role), " quantizer is set up for another role; give it ",
                      SettingsText(quantizer->SpecFor(role).settings));
    }
    QP_ASSIGN_OR_RETURN(key, AddPart(layer, owner, suffix, ops::Quantize{quantizer, role}, {key}));
    return absl::OkStatus();
  }

  // Sends `key` through the hooks at one place.
  absl::Status RunHooks(const Layer& layer, const Layer& owner, When when, int port,
                        std::string& key) {
    for (const LayerHook& each : owner.hooks) {
      if (each.when != when || each.port != port) continue;
      const std::string suffix = absl::StrCat(".", WhenName(when), ".", each.name);
      QP_ASSIGN_OR_RETURN(key, AddPart(layer, owner, suffix, ops::Hook{each.hook}, {key}));
    }
    return absl::OkStatus();
  }

  // Adds a node that serves the layer, and gives the key of its output.
  absl::StatusOr<std::string> AddPart(const Layer& layer, const Layer& owner,
                                      const std::string& suffix, Op op,
                                      std::vector<std::string> inputs) {
    Node node{.name = layer.name + suffix, .op = std::move(op), .inputs = std::move(inputs)};
    node.data_inputs = static_cast<int>(node.inputs.size());
    QP_RETURN_IF_ERROR(At(node.name, Complete(node, owner.name + suffix, nullptr)));
    return graph_.nodes.emplace_back(std::move(node)).output();
  }

  // Gives a node that has its data inputs its variables, which are kept under `home`.
  absl::Status Complete(Node& node, const std::string& home, const Layer* owner) {
    QP_RETURN_IF_ERROR(Claim(node.name));
    std::vector<Shape> inputs;
    for (const std::string& key : node.inputs) inputs.push_back(shapes_.at(key));
    QP_ASSIGN_OR_RETURN(const Signature signature, SignatureOf(node.op, inputs));
    for (const VariableSpec& spec : signature.parameters) {
      std::string key = Key(home, spec.name);
      if (owner != nullptr && spec.name == "weight") {
        QP_ASSIGN_OR_RETURN(key, WeightKey(*owner, node.name == owner->name));
      }
      QP_RETURN_IF_ERROR(Declare(key, KindOfParameters(owner), spec));
      node.inputs.push_back(key);
    }
    if (owner != nullptr && !owner->tied_to.empty() && !HasWeight(node)) {
      return BadSetting("tied_to", "it has no weight to tie; remove tied_to");
    }
    for (const VariableSpec& spec : signature.buffers) {
      node.buffers.push_back(Key(home, spec.name));
      QP_RETURN_IF_ERROR(Declare(node.buffers.back(), Variable::Kind::kBuffer, spec));
    }
    shapes_[node.output()] = signature.output;
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> WeightKey(const Layer& layer, bool may_be_new) const {
    if (!layer.tied_to.empty()) {
      QP_ASSIGN_OR_RETURN(const Layer* source, Earlier("tied_to", layer.tied_to));
      return WeightKey(*source, /*may_be_new=*/false);
    }
    const std::string key = Key(layer.name, "weight");
    if (may_be_new || shapes_.contains(key)) return key;
    return BadSetting("tied_to", absl::StrCat(layer.name, " has no weight; tie to another layer"));
  }

  absl::Status Declare(const std::string& key, Variable::Kind kind, const VariableSpec& spec) {
    const auto [known, is_new] = shapes_.emplace(key, spec.shape);
    if (is_new) graph_.variables.push_back({key, kind, spec.shape, spec.initializer});
    if (known->second == spec.shape) return absl::OkStatus();
    return BadInput("it needs a ", spec.name, " of ", ShapeText(spec.shape), " but ", key, " is ",
                    ShapeText(known->second), "; give both layers the same sizes");
  }

  absl::Status GiveWeights(const TensorMap& weights) {
    std::map<std::string, Variable*> variables;
    for (Variable& variable : graph_.variables) variables[variable.key] = &variable;
    for (const auto& [key, value] : weights) {
      const auto found = variables.find(key);
      if (found == variables.end()) {
        return BadInput("the model has no variable \"", key, "\"; ",
                        Suggestion(key, NamesIn(variables)));
      }
      if (value.shape() != found->second->shape) {
        return BadInput("the value for ", key, " is ", ShapeText(value.shape()), "; it must be ",
                        ShapeText(found->second->shape));
      }
      found->second->initializer = {.given = value};
    }
    return absl::OkStatus();
  }

  Graph graph_;
  ShapeMap shapes_;
  std::set<std::string> taken_;
  // By layer or input name: the key that later layers read.
  std::map<std::string, std::string> results_;
  std::map<std::string, const Layer*> layers_;
  // By the name of the layer that each is joined to.
  std::map<std::string, const Layer*> joined_norms_;
};

}  // namespace

absl::StatusOr<Graph> BuildGraph(const Model& model, const Optimizer& optimizer) {
  return GraphBuilder().Build(model, optimizer);
}

std::optional<std::string> LayerAtFault(const absl::Status& status) {
  const auto payload = status.GetPayload(kLayerPayload);
  if (!payload) return std::nullopt;
  return std::string(*payload);
}

}  // namespace qparity
