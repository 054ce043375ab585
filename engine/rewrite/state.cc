#include "qparity/core.h"
#include "qparity/rewrite.h"

namespace qparity {

absl::StatusOr<Model> WithState(Model model, const TensorMap& state) {
  model.weights.clear();
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(model));
  for (const Variable& variable : graph.variables) {
    const auto found = state.find(variable.key);
    if (found == state.end()) return BadInput("the state lacks ", variable.key);
    model.weights.insert(*found);
  }
  return model;
}

absl::StatusOr<Tensor> KnownValue(const Graph& graph, absl::string_view key) {
  const Variable* variable = graph.FindVariable(key);
  if (variable == nullptr || variable->initializer.kind != Initializer::Kind::kGiven) {
    return BadInput("the model has no value for ", key, "; give it an engine's with WithState");
  }
  return StartValue(*variable, /*seed=*/0);
}

void ForgetState(Model& model, absl::string_view layer) {
  std::erase_if(model.weights, [&](const auto& entry) { return LayerOf(entry.first) == layer; });
}

}  // namespace qparity
