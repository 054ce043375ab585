#pragma once  // Public API.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model/keys.h"
#include "engine/model/model.h"
#include "engine/model/optimizer.h"
#include "engine/ops/signature.h"

namespace qparity {

// One call of one op.
struct Node {
  std::string name;
  Op op;
  // Keys of its operands: the data inputs, then the parameters.
  std::vector<std::string> inputs;
  int data_inputs = 0;
  // Keys of the variables that it reads and may update.
  std::vector<std::string> buffers;
  std::optional<Mode> mode;

  std::string output() const { return OutputKey(name); }
  // The key under which buffer `index` is recorded after this call. It is the variable's own key,
  // except in a further call of a shared layer.
  std::string BufferRecord(size_t index) const { return Key(name, NameOf(buffers[index])); }
  // The step as this op sees it.
  StepContext ContextIn(StepContext step) const {
    step.mode = mode.value_or(step.mode);
    return step;
  }
};

// A tensor that lives from step to step.
struct Variable {
  enum class Kind { kParameter, kFrozenParameter, kBuffer };
  std::string key;
  Kind kind = Kind::kParameter;
  Shape shape;
  Initializer initializer;
};

// A model spelt out for the engines and the referee: each quantizer is a node of its own, and
// each tensor has a key.
struct Graph {
  std::vector<ModelInput> inputs;
  // In an order that they can run in. Calls that share a buffer must keep this order.
  std::vector<Node> nodes;
  // Parameters and buffers. The optimizer's slots follow from TrainedParameters().
  std::vector<Variable> variables;
  Optimizer optimizer;
  // Keys. `loss` may be empty.
  std::string output;
  std::string loss;

  // Null if there is none.
  const Node* FindNode(absl::string_view name) const;
  Node* FindNode(absl::string_view name);
  const Variable* FindVariable(absl::string_view key) const;
};

// Fails with "layer <name>: ..." on a name, attribute or shape that does not fit.
absl::StatusOr<Graph> BuildGraph(const Model& model, const Optimizer& optimizer = Sgd{});
// The model's layer that an error of BuildGraph is about.
std::optional<std::string> LayerAtFault(const absl::Status& status);

using ShapeMap = std::map<std::string, Shape, std::less<>>;

// The shape of every input, variable and output, by key. `inputs` are by input key.
absl::StatusOr<ShapeMap> InferShapes(const Graph& graph, const ShapeMap& inputs);
// The inputs' shapes, by key, for one batch size.
ShapeMap InputShapes(const Graph& graph, int64_t batch_size);

// The parameters that the optimizer updates: those that are trainable and reach the loss.
std::vector<const Variable*> TrainedParameters(const Graph& graph);

Tensor StartValue(const Variable& variable, uint64_t seed);
// Every variable and optimizer slot before step 0.
TensorMap InitialState(const Graph& graph, uint64_t seed);

}  // namespace qparity
