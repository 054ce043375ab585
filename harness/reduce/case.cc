#include "harness/reduce/case.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "qparity/core.h"
#include "qparity/static.h"

namespace qparity::reduce {
namespace {

Shape Batched(Shape shape) {
  shape[0] = kBatch;
  return shape;
}

// For the loss's sake, and in a batch of `input`'s size.
absl::StatusOr<Shape> PredictionShape(Model model, const Shape& input) {
  model.layers.pop_back();
  model.loss.clear();
  model.weights.clear();
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(model));
  QP_ASSIGN_OR_RETURN(const ShapeMap shapes, InferShapes(graph, InputShapes(graph, input[0])));
  return shapes.at(graph.output);
}

absl::Status FitBatches(Case& edited, Keep keep) {
  const Shape input = edited.steps.back().batch.at(InputKey("input")).shape();
  Shape target = edited.steps.back().batch.at(InputKey("target")).shape();
  if (input.empty() || target.empty()) return BadInput("the batch has no axis of examples");
  target[0] = input[0];
  edited.model.inputs = {{"input", Batched(input)}, {"target", Batched(target)}};
  float classes = 0;
  if (HasPlainLoss(edited.model)) {
    QP_ASSIGN_OR_RETURN(target, PredictionShape(edited.model, input));
    if (std::holds_alternative<ops::CrossEntropy>(edited.model.layers.back().op) &&
        !target.empty()) {
      classes = static_cast<float>(target.back());
      target.pop_back();
    }
    if (target.empty() || target[0] != input[0]) return BadInput("the output has no batch");
    edited.model.inputs[1].shape = Batched(target);
  }
  for (Step& step : edited.steps) {
    Tensor& inputs = step.batch.at(InputKey("input"));
    Tensor& targets = step.batch.at(InputKey("target"));
    inputs = Resized(inputs, input, keep);
    targets = Resized(targets, target, keep);
    if (classes == 0) continue;
    for (float& label : targets) label = std::fmod(label, classes);
  }
  return absl::OkStatus();
}

void CopyState(const std::string& from, const std::string& to, TensorMap& state) {
  TensorMap copies;
  for (const auto& [key, tensor] : state) {
    if (key.starts_with(from + "/") || key.starts_with(from + ".")) {
      copies[to + key.substr(from.size())] = tensor;
    }
  }
  state.merge(copies);
}

}  // namespace

absl::StatusOr<Size> SizeOf(const Case& reduced) {
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(reduced.model));
  Size size{std::ssize(reduced.model.layers) - 1, std::ssize(reduced.steps)};
  size.quantizers = absl::c_count_if(
      graph.nodes, [](const Node& node) { return std::holds_alternative<ops::Quantize>(node.op); });
  const std::vector<std::string>& off = reduced.compiled.disabled_passes;
  size.passes = absl::c_count_if(compiled::PassNames(), [&](const std::string& pass) {
    return !absl::c_linear_search(off, pass) && !absl::c_linear_search(off, "all");
  });
  for (const Variable& variable : graph.variables) size.elements += ElementCount(variable.shape);
  for (const Step& step : reduced.steps) {
    for (const auto& each : step.batch) size.elements += each.second.size();
  }
  return size;
}

Tensor Resized(const Tensor& tensor, const Shape& shape, Keep keep) {
  if (tensor.shape() == shape) return tensor;
  const Shape& old = tensor.shape();
  Tensor resized = Tensor::Uninitialized(shape);
  for (int64_t index = 0; index < resized.size(); ++index) {
    int64_t source = index % tensor.size();
    if (old.size() == shape.size()) {
      const Shape place = Coordinates(shape, index);
      source = 0;
      for (size_t axis = 0; axis < old.size(); ++axis) {
        const int64_t cut = keep == Keep::kLast ? std::max<int64_t>(0, old[axis] - shape[axis]) : 0;
        source = source * old[axis] + (cut + place[axis]) % old[axis];
      }
    }
    resized[index] = tensor[source];
  }
  return resized;
}

absl::Status Fit(Case& edited, Keep keep) {
  QP_RETURN_IF_ERROR(FitBatches(edited, keep));
  const TensorMap state = std::exchange(edited.model.weights, {});
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(edited.model));
  for (const Variable& variable : graph.variables) {
    const auto given = state.find(variable.key);
    if (given == state.end()) continue;
    edited.model.weights[variable.key] = Resized(given->second, variable.shape, keep);
  }
  return absl::OkStatus();
}

void RemoveLayer(Model& model, size_t index) {
  const Layer gone = model.layers[index];
  model.layers.erase(model.layers.begin() + static_cast<int64_t>(index));
  const std::string input = gone.inputs.empty() ? "input" : gone.inputs[0];
  std::string heir = gone.shares;
  for (Layer& layer : model.layers) {
    if (absl::c_linear_search(layer.inputs, gone.name)) layer.fusion = Fusion::kNone;
    absl::c_replace(layer.inputs, gone.name, input);
    if (layer.shares == gone.name) {
      layer.shares = heir;
      if (heir.empty()) {
        heir = layer.name;
        layer.hooks = gone.hooks;
        CopyState(gone.name, heir, model.weights);
      }
    }
    if (layer.tied_to == gone.name) {
      layer.tied_to.clear();
      CopyState(gone.name, layer.name, model.weights);
    }
  }
  if (model.output == gone.name) model.output = input;
}

bool HasPlainLoss(const Model& model) {
  const Layer& last = model.layers.back();
  const bool is_loss_op = std::holds_alternative<ops::CrossEntropy>(last.op) ||
                          std::holds_alternative<ops::MeanSquaredError>(last.op);
  return is_loss_op && model.layers.size() > 1 && last.name == model.loss &&
         last.quantizers.empty() && last.inputs == std::vector<std::string>{model.output, "target"};
}

}  // namespace qparity::reduce
