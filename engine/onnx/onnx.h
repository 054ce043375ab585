#pragma once  // Public API.

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model/graph.h"
#include "engine/onnx/file.h"

// Between our models and ONNX's. docs/onnx.md lists the ops.
namespace qparity::onnx {

// The inference model: the layers that the graph's output needs, in eval mode, with a free batch
// size. `state` is a trained engine's. An activation's scale is frozen as it stands there, and a
// weight gets the levels that an eval step `next_step` would give it. Tensors are named by their
// keys, but for the inputs, which keep their own names, and "output".
absl::StatusOr<File> Export(const Graph& graph, const TensorMap& state, int64_t next_step);

struct ImportOptions {
  // Makes the first axis of each input the batch, even where the file fixes its size.
  bool free_batch = true;
  // Gives the other sizes that the file leaves open in its first input.
  std::optional<Shape> example_shape;
  // Refuses a file that might train unlike the model that it was exported from. Without it, only
  // eval steps are sure to be right.
  bool trains = true;
  // Patterns for the stored tensors that train, where the file does not say, and for those that
  // do not, whatever it says.
  std::vector<std::string> parameters;
  std::vector<std::string> buffers;
};

// A model without a loss, whose output is the file's first. One error lists every op that cannot
// be imported.
absl::StatusOr<Model> Import(File file, const ImportOptions& options = {});

struct ImportedModel {
  Model model;
  // The layer that gives each of the file's outputs.
  std::vector<std::string> outputs;
};
absl::StatusOr<ImportedModel> ImportWithOutputs(File file, const ImportOptions& options = {});

// The op types that Import knows.
std::vector<std::string> ImportedTypes();

}  // namespace qparity::onnx
