#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "engine/core/text.h"
#include "engine/quant/level_grid.h"
#include "qparity/core.h"
#include "qparity/rewrite.h"

namespace qparity {
namespace {

constexpr char kFrozenKind[] = "onnx.qdq";

// A quantizer node's operands in an eval step.
class Operands {
 public:
  // A weight is given as it is, after one look by the observer. Any other input is zeros.
  static absl::StatusOr<Operands> Of(const Graph& graph, const Node& node, const Shape& shape,
                                     int64_t step) {
    Operands operands;
    operands.context_ = {step, Mode::kEval};
    for (const std::string& key : node.buffers) {
      QP_ASSIGN_OR_RETURN(operands.buffers_.emplace_back(), KnownValue(graph, key));
    }
    for (const std::string& key : absl::MakeConstSpan(node.inputs).subspan(1)) {
      QP_ASSIGN_OR_RETURN(operands.parameters_.emplace_back(), KnownValue(graph, key));
    }
    operands.x_ = Tensor(shape);
    if (graph.FindVariable(node.inputs[0]) != nullptr) {
      QP_ASSIGN_OR_RETURN(operands.x_, KnownValue(graph, node.inputs[0]));
      operands.Observe(*std::get<ops::Quantize>(node.op).quantizer);
    }
    return operands;
  }

  // Valid until the next call.
  QuantizerCall Call() {
    views_.clear();
    for (const Tensor& tensor : buffers_) views_.push_back(tensor.view());
    for (const Tensor& tensor : parameters_) views_.push_back(tensor.view());
    const auto views = absl::MakeConstSpan(views_);
    return {x_.view(), views.first(buffers_.size()), views.last(parameters_.size()), context_};
  }

 private:
  void Observe(const Quantizer& quantizer) {
    std::vector<Tensor> after = buffers_;
    std::vector<View> views;
    views.reserve(after.size());
    for (Tensor& tensor : after) views.push_back(tensor.view());
    quantizer.Observe(Call(), views);
    buffers_ = std::move(after);
  }

  Tensor x_;
  std::vector<Tensor> buffers_;
  std::vector<Tensor> parameters_;
  std::vector<ConstView> views_;
  StepContext context_;
};

// Whether each input brings its own scale, in eval steps too.
bool IsDynamic(const QuantizerSpec& spec) {
  const auto is = [&](const char* name, const Setting& value) {
    const auto found = spec.settings.find(name);
    return found != spec.settings.end() && found->second == value;
  };
  if (spec.kind.starts_with("mxnet.")) return is("min", 0.0) && is("max", 0.0);
  if (spec.kind == "paddle.abs_max" || spec.kind == "paddle.channel_wise_abs_max") return true;
  return is("averaging_constant", 1.0) && is("observe_in_eval", true) &&
         is("observer_stop", int64_t{-1}) && !is("observer", std::string("min_max")) &&
         !is("observer", std::string("histogram"));
}

// The nodes that a layer's quantizer for one role becomes.
std::vector<const Node*> NodesOf(const Graph& graph, const Layer& layer, Role role) {
  std::vector<const Node*> nodes = {
      graph.FindNode(absl::StrCat(layer.name, ".", RoleName(role), "_quant"))};
  for (size_t port = 1; role == Role::kInput && port < layer.inputs.size(); ++port) {
    nodes.push_back(graph.FindNode(absl::StrCat(layer.name, ".input", port + 1, "_quant")));
  }
  std::erase(nodes, nullptr);
  return nodes;
}

// Replaces the weight that a quantizer node reads by what the node gives, unless another reads it.
absl::Status Snap(const Graph& graph, const Node& node, int64_t step, Model& model) {
  const Variable* weight = graph.FindVariable(node.inputs[0]);
  const auto reads_otherwise = [&](const Node& other) {
    return absl::c_linear_search(other.inputs, weight->key) && other.buffers != node.buffers;
  };
  if (weight == nullptr || absl::c_any_of(graph.nodes, reads_otherwise)) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(Operands operands, Operands::Of(graph, node, weight->shape, step));
  Tensor& snapped = model.weights[weight->key] = Tensor(weight->shape);
  std::get<ops::Quantize>(node.op).quantizer->Apply(operands.Call(), snapped.view());
  return absl::OkStatus();
}

class Converter {
 public:
  Converter(Model& model, const Graph& graph, const ShapeMap& shapes, int64_t step)
      : model_(model), graph_(graph), shapes_(shapes), step_(step) {}

  absl::StatusOr<std::vector<LayerDecision>> Run() {
    std::vector<LayerDecision> decisions;
    std::map<std::string, const Layer*> earlier;
    for (Layer& layer : model_.layers) {
      LayerDecision decision{.layer = layer.name, .op = OpType(layer.op)};
      if (layer.shares.empty()) {
        QP_ASSIGN_OR_RETURN(decision.reason, ConvertLayer(layer));
      } else if (!layer.quantizers.empty() || std::holds_alternative<ops::Quantize>(layer.op)) {
        layer.quantizers = earlier.at(layer.shares)->quantizers;
        layer.op = earlier.at(layer.shares)->op;
        decision.reason = "follows " + layer.shares;
      }
      earlier[layer.name] = &layer;
      for (const auto& [role, quantizer] : layer.quantizers) {
        decision.quantizers[role] = quantizer->spec();
      }
      if (!decision.reason.empty()) decisions.push_back(std::move(decision));
    }
    return decisions;
  }

 private:
  // Says what became of each quantizer.
  absl::StatusOr<std::string> ConvertLayer(Layer& layer) {
    std::vector<std::string> outcomes;
    for (auto& [role, quantizer] : layer.quantizers) {
      QP_ASSIGN_OR_RETURN(const std::string outcome,
                          Freeze(NodesOf(graph_, layer, role), quantizer));
      outcomes.push_back(absl::StrCat(RoleName(role), " ", outcome));
    }
    std::erase_if(layer.quantizers, [](const auto& entry) { return entry.second == nullptr; });
    if (auto* op = std::get_if<ops::Quantize>(&layer.op)) {
      QP_ASSIGN_OR_RETURN(outcomes.emplace_back(),
                          Freeze({graph_.FindNode(layer.name)}, op->quantizer));
      if (op->quantizer == nullptr) layer.op = ops::Identity{};
    }
    return absl::StrJoin(outcomes, "; ");
  }

  // Leaves `quantizer` as it is, frozen, or null.
  absl::StatusOr<std::string> Freeze(const std::vector<const Node*>& nodes,
                                     QuantizerPtr& quantizer) {
    std::vector<std::pair<const Node*, LevelGrid>> grids;
    for (const Node* node : nodes) {
      QP_ASSIGN_OR_RETURN(Operands operands,
                          Operands::Of(graph_, *node, shapes_.at(node->output()), step_));
      const absl::StatusOr<std::optional<LevelGrid>> grid = GridOf(*quantizer, operands.Call());
      if (!grid.ok()) return absl::StrCat("kept, as ", grid.status().message());
      if (!grid->has_value()) continue;
      if (!OnWeight(*node) && IsDynamic(quantizer->spec())) return "kept, as it is dynamic";
      if (!(*grid)->fixed || !(*grid)->HasWholeZeroPoints()) {
        return "kept, as no fixed scale and whole zero point describe it";
      }
      grids.emplace_back(node, **grid);
    }
    for (const Node* node : nodes) ForgetState(model_, node->name);
    quantizer = nullptr;
    for (auto& [node, grid] : grids) {
      QP_ASSIGN_OR_RETURN(quantizer,
                          At(node->name, FrozenQuantizer(grid.lowest, grid.highest, grid.axis)));
      QP_RETURN_IF_ERROR(Store(*node, grid));
      // The quantizer that the weight was trained with picks its levels, whatever its tie rule.
      QP_RETURN_IF_ERROR(Snap(graph_, *node, step_, model_));
    }
    return grids.empty() ? "dropped, as it only observes" : "frozen";
  }

  bool OnWeight(const Node& node) const { return graph_.FindVariable(node.inputs[0]) != nullptr; }

  absl::Status Store(const Node& node, LevelGrid& grid) {
    for (float& scale : grid.scale) {
      // A weight of zeros is the same on any scale.
      if (scale == 0 && OnWeight(node)) scale = 1;
      if (scale > 0 && std::isfinite(scale)) continue;
      return BadInput(node.name, " has the scale ", NumberText(scale),
                      ", which cannot be frozen; train or calibrate the model first");
    }
    const Shape shape = grid.axis ? Shape{grid.channels()} : Shape{};
    model_.weights[Key(node.name, "scale")] = Tensor(shape, grid.scale);
    model_.weights[Key(node.name, "zero_point")] = Tensor(shape, grid.zero_point);
    return absl::OkStatus();
  }

  Model& model_;
  const Graph& graph_;
  const ShapeMap& shapes_;
  int64_t step_;
};

}  // namespace

absl::StatusOr<PreparedModel> Convert(Model model, int64_t step) {
  QP_ASSIGN_OR_RETURN(model, FoldBatchNorms(std::move(model)));
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(model));
  QP_ASSIGN_OR_RETURN(const ShapeMap shapes, InferShapes(graph, InputShapes(graph, 2)));
  QP_ASSIGN_OR_RETURN(std::vector<LayerDecision> decisions,
                      Converter(model, graph, shapes, step).Run());
  if (decisions.empty())
    return BadInput("the model has no quantizer; prepare or calibrate it first");
  QP_ASSIGN_OR_RETURN(model, QuantizeParameters(std::move(model)));
  return PreparedModel{std::move(model), std::move(decisions)};
}

absl::StatusOr<Model> QuantizeParameters(Model model) {
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(model));
  for (const Node& node : graph.nodes) {
    const auto* op = std::get_if<ops::Quantize>(&node.op);
    if (op != nullptr && IsFrozen(*op->quantizer)) QP_RETURN_IF_ERROR(Snap(graph, node, 0, model));
  }
  return model;
}

absl::StatusOr<QuantizerPtr> FrozenQuantizer(int64_t lowest, int64_t highest,
                                             std::optional<int64_t> axis) {
  return MakeQuantizer({kFrozenKind,
                        {{"quant_min", lowest},
                         {"quant_max", highest},
                         {"per_channel", axis.has_value()},
                         {"axis", axis.value_or(0)}}});
}

bool IsFrozen(const Quantizer& quantizer) { return quantizer.spec().kind == kFrozenKind; }

}  // namespace qparity
