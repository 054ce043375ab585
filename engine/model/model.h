#pragma once  // Public API.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/core/step_context.h"
#include "engine/core/tensor.h"
#include "engine/ops/op.h"
#include "engine/quant/quantizer.h"

namespace qparity {

// In the shape of a model's input, stands for the batch size.
inline constexpr int64_t kBatch = -1;

struct ModelInput {
  std::string name;
  Shape shape;
};

enum class When { kPre, kPost };

inline const char* WhenName(When when) { return when == When::kPre ? "pre" : "post"; }

// It becomes the layer `<layer>.pre.<name>` or `<layer>.post.<name>`. A pre hook sees an input
// before the layer's quantizer does, and a post hook sees the output after it.
struct LayerHook {
  When when = When::kPost;
  std::string name;
  HookPtr hook;
  // For a pre hook: an index into Layer::inputs.
  int port = 0;
};

// How a layer is fused into the one that gives its input. Both stay in the model under their own
// names, and no hook or quantizer may sit between them.
enum class Fusion {
  kNone,
  // They are quantized as one. A convolution's weight quantizer sees the weight with a joined batch
  // norm folded in, between the layers `<name>.fold` and `<name>.unfold`.
  kJoined,
  // A batch norm that the convolution's weight and bias have absorbed. It has no variables and
  // computes nothing.
  kFolded,
};

struct Layer {
  // Unique. Dots make a tree: "block1.conv2".
  std::string name;
  Op op;
  // Names of earlier layers or of the model's inputs.
  std::vector<std::string> inputs;
  // They become the layers `<name>.input_quant` (`.input2_quant` for a second input),
  // `<name>.weight_quant` and `<name>.output_quant`.
  std::map<Role, QuantizerPtr> quantizers;
  // Makes this a further call of an earlier layer: parameters, buffers and quantizer state are its.
  std::string shares;
  // Takes the weight, and nothing else, from an earlier layer.
  std::string tied_to;
  // Keeps the op (not its quantizers) in one mode whatever the step's: a frozen batch norm.
  std::optional<Mode> mode;
  // False keeps the optimizer away from the layer's own parameters.
  bool trainable = true;
  // In the order that they run in. They run in each further call of the layer too.
  std::vector<LayerHook> hooks;
  Fusion fusion = Fusion::kNone;
};

// A model as plain data, which rewrites take and return.
struct Model {
  std::vector<ModelInput> inputs;
  // In an order that they can run in.
  std::vector<Layer> layers;
  // The layer that gives the prediction.
  std::string output;
  // The layer that gives the scalar to minimize. A model without one can only be evaluated.
  std::string loss;
  // Start values by key ("conv1/weight"). The rest are drawn from the seed.
  TensorMap weights;
};

}  // namespace qparity
