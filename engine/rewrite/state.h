#pragma once  // Public API.

#include "absl/status/statusor.h"
#include "engine/model/graph.h"

// Model::weights carries a model's state from an engine through a rewrite to the next engine.
namespace qparity {

// Takes the model's variables from Engine::ExportState or InitialState, and leaves out the
// optimizer's slots. Fails if one is missing.
absl::StatusOr<Model> WithState(Model model, const TensorMap& state);

// A variable's start value. Fails if that is still to be drawn from a seed.
absl::StatusOr<Tensor> KnownValue(const Graph& graph, absl::string_view key);

// Removes the start values of one layer of the graph, such as "fc.input_quant".
void ForgetState(Model& model, absl::string_view layer);

}  // namespace qparity
