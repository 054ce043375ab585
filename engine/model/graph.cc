#include <algorithm>

#include "engine/model/gradient_keys.h"
#include "qparity/core.h"
#include "qparity/model.h"

namespace qparity {
namespace {

absl::Status CheckVariables(absl::Span<const std::string> keys,
                            const std::vector<VariableSpec>& wanted, const ShapeMap& shapes) {
  if (keys.size() != wanted.size()) {
    return BadInput("it has ", keys.size(), " variables where its op needs ", wanted.size());
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto found = shapes.find(keys[i]);
    if (found == shapes.end()) return BadInput("nothing gives its variable ", keys[i]);
    if (found->second != wanted[i].shape) {
      return BadInput(keys[i], " is ", ShapeText(found->second), " but this input needs ",
                      ShapeText(wanted[i].shape),
                      "; a variable's shape cannot depend on the batch size");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Shape> OutputShape(const Node& node, const ShapeMap& shapes) {
  const auto operands = absl::MakeConstSpan(node.inputs);
  std::vector<Shape> inputs;
  for (const std::string& key : operands.subspan(0, node.data_inputs)) {
    const auto found = shapes.find(key);
    if (found == shapes.end()) return BadInput("nothing gives its input ", key);
    inputs.push_back(found->second);
  }
  QP_ASSIGN_OR_RETURN(const Signature signature, SignatureOf(node.op, inputs));
  QP_RETURN_IF_ERROR(CheckVariables(operands.subspan(inputs.size()), signature.parameters, shapes));
  QP_RETURN_IF_ERROR(CheckVariables(node.buffers, signature.buffers, shapes));
  return signature.output;
}

}  // namespace

const Node* Graph::FindNode(absl::string_view name) const {
  const auto found =
      std::find_if(nodes.begin(), nodes.end(), [&](const Node& node) { return node.name == name; });
  return found == nodes.end() ? nullptr : &*found;
}

Node* Graph::FindNode(absl::string_view name) {
  return const_cast<Node*>(std::as_const(*this).FindNode(name));
}

const Variable* Graph::FindVariable(absl::string_view key) const {
  const auto found = std::find_if(variables.begin(), variables.end(),
                                  [&](const Variable& variable) { return variable.key == key; });
  return found == variables.end() ? nullptr : &*found;
}

absl::StatusOr<ShapeMap> InferShapes(const Graph& graph, const ShapeMap& inputs) {
  ShapeMap shapes = inputs;
  for (const Variable& variable : graph.variables) shapes[variable.key] = variable.shape;
  for (const Node& node : graph.nodes) {
    QP_ASSIGN_OR_RETURN(Shape output, At("layer " + node.name, OutputShape(node, shapes)));
    shapes[node.output()] = std::move(output);
  }
  return shapes;
}

ShapeMap InputShapes(const Graph& graph, int64_t batch_size) {
  ShapeMap shapes;
  for (const ModelInput& input : graph.inputs) {
    Shape& shape = shapes[InputKey(input.name)] = input.shape;
    std::replace(shape.begin(), shape.end(), kBatch, batch_size);
  }
  return shapes;
}

std::vector<const Variable*> TrainedParameters(const Graph& graph) {
  const GradientKeys gradients(graph);
  std::vector<const Variable*> trained;
  for (const Variable& variable : graph.variables) {
    if (gradients.Total(variable.key) != nullptr) trained.push_back(&variable);
  }
  return trained;
}

Tensor StartValue(const Variable& variable, uint64_t seed) {
  const Initializer& start = variable.initializer;
  const RandomStream stream(seed, variable.key);
  Tensor value = Tensor::Uninitialized(variable.shape);
  for (int64_t i = 0; i < value.size(); ++i) {
    switch (start.kind) {
      case Initializer::Kind::kGiven:
        value[i] = start.given[start.given.size() == 1 ? 0 : i];
        break;
      case Initializer::Kind::kUniform:
        value[i] = (2 * stream.Uniform(i) - 1) * start.spread;
        break;
      case Initializer::Kind::kNormal:
        value[i] = stream.Normal(i) * start.spread;
        break;
    }
  }
  return value;
}

TensorMap InitialState(const Graph& graph, uint64_t seed) {
  TensorMap state;
  for (const Variable& variable : graph.variables) state[variable.key] = StartValue(variable, seed);
  for (const Variable* parameter : TrainedParameters(graph)) {
    for (const OptimizerSlot& slot : OptimizerSlots(graph.optimizer)) {
      state[SlotKey(parameter->key, slot.name)] = Tensor(slot.scalar ? Shape{} : parameter->shape);
    }
  }
  return state;
}

}  // namespace qparity
