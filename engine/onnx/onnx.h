#pragma once  // Public API.

#include <optional>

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
};

// A model without a loss, whose output is the file's first. One error lists every op that cannot
// be imported.
absl::StatusOr<Model> Import(File file, const ImportOptions& options = {});

// The op types that Import knows.
std::vector<std::string> ImportedTypes();

}  // namespace qparity::onnx
