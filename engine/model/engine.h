#pragma once  // Public API.

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/core/step_context.h"
#include "engine/core/tensor.h"
#include "engine/model/graph.h"

namespace qparity {

struct Step {
  StepContext context;
  // By input key: "data/input", "data/target".
  TensorMap batch;
};

// Receives a step's tensors.
class Tap {
 public:
  virtual ~Tap() = default;

  // Called once for each entry of the graph's Outline that is not elided, as soon as the tensor
  // is made and before anything reads it. The tap may overwrite the value, and the engine goes on
  // from what it leaves: that is how one side follows the other in lockstep.
  virtual void Record(absl::string_view key, const View& value) = 0;
};

// By key: the name of the compiler pass that did away with the tensor.
using Elisions = std::map<std::string, std::string, std::less<>>;

// One side of a comparison. It starts from InitialState(graph, seed).
class Engine {
 public:
  virtual ~Engine() = default;

  // Runs forward, and in a training step backward and the optimizer. `tap` may be null, and a tap
  // that only reads changes nothing.
  virtual absl::Status RunStep(const Step& step, Tap* tap) = 0;

  // Parameters, buffers and optimizer slots.
  virtual TensorMap ExportState() const = 0;
  // Replaces the tensors named. An unknown key or another shape is an error and changes nothing.
  virtual absl::Status ImportState(const TensorMap& state) = 0;

  // The outline's entries that steps of this mode never hold in memory. Buffers, parameter
  // gradients, the optimizer's results, the graph's output and the loss cannot be elided.
  virtual Elisions Elided(Mode /*mode*/) const { return {}; }
};

using EngineFactory =
    std::function<absl::StatusOr<std::unique_ptr<Engine>>(const Graph& graph, uint64_t seed)>;

}  // namespace qparity
