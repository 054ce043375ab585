#pragma once  // Public API.

#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/model/engine.h"

namespace qparity {

// Runs eval steps of a fake-quantized graph with its convolutions and linear layers in integers.
// It reports every tensor of the graph's outline, and refuses a training step.
class Int8Engine : public Engine {
 public:
  // For each convolution and linear layer of the last step: empty if it ran in integers, else why
  // it stayed in float.
  virtual const std::map<std::string, std::string>& FloatReasons() const = 0;
};

// `state` is a trained engine's ExportState(); the optimizer's slots are dropped. `float_layers`
// makes the engines for the layers that stay in float.
absl::StatusOr<std::unique_ptr<Int8Engine>> MakeInt8Engine(const Graph& graph,
                                                           const TensorMap& state,
                                                           EngineFactory float_layers);

}  // namespace qparity
