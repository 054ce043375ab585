// Models, the graphs that spell them out, and what an engine that runs one must do.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "qparity/core.h"
#include "qparity/ops.h"
#include "qparity/quantizer.h"

// ---- Keys ----

// A tensor's key is `<layer>/<name>`. It comes from the model, never from a counter.
namespace qparity {

// The layer name under which a model's inputs are kept.
inline constexpr char kDataLayer[] = "data";

inline std::string Key(absl::string_view layer, absl::string_view name) {
  return absl::StrCat(layer, "/", name);
}
inline std::string InputKey(absl::string_view input) { return Key(kDataLayer, input); }
inline std::string OutputKey(absl::string_view layer) { return Key(layer, "output"); }
// "conv1/weight.momentum"
inline std::string SlotKey(absl::string_view parameter, absl::string_view slot) {
  return absl::StrCat(parameter, ".", slot);
}

inline absl::string_view LayerOf(absl::string_view key) {
  const size_t slash = key.rfind('/');
  return slash == absl::string_view::npos ? absl::string_view() : key.substr(0, slash);
}
inline absl::string_view NameOf(absl::string_view key) { return key.substr(key.rfind('/') + 1); }

// ---- Models ----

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

// ---- Optimizers ----

// As torch.optim.SGD: g += weight_decay * w; v = momentum * v + g; w -= learning_rate * v.
// The slot "momentum" holds v, and exists only when momentum is above 0.
struct Sgd {
  static constexpr char kType[] = "sgd";
  double learning_rate = 0.01;
  double momentum = 0;
  double weight_decay = 0;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("learning_rate", learning_rate);
    visit("momentum", momentum);
    visit("weight_decay", weight_decay);
  }
};

// As torch.optim.Adam, with weight decay added to the gradient. The slots are "step" (a scalar
// that counts updates), "exp_avg" and "exp_avg_sq". Factors such as 1 - beta2 and the bias
// corrections are computed in float64 and rounded to float32 once.
struct Adam {
  static constexpr char kType[] = "adam";
  double learning_rate = 0.001;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("learning_rate", learning_rate);
    visit("beta1", beta1);
    visit("beta2", beta2);
    visit("eps", eps);
    visit("weight_decay", weight_decay);
  }
};

using Optimizer = std::variant<Sgd, Adam>;

const char* OptimizerType(const Optimizer& optimizer);
Settings OptimizerSettings(const Optimizer& optimizer);
absl::StatusOr<Optimizer> MakeOptimizer(absl::string_view type, const Settings& settings);

// A tensor that the optimizer keeps for each parameter. It starts at zero.
struct OptimizerSlot {
  std::string name;
  bool scalar = false;
};
std::vector<OptimizerSlot> OptimizerSlots(const Optimizer& optimizer);

// ---- Graphs ----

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

// The part of a step that makes a tensor.
enum class Phase {
  kStart,      // state as the step finds it
  kObserve,    // a buffer after its op updated it
  kForward,    // an op's output
  kBackward,   // a gradient that one op gives
  kSum,        // the sum of a value's gradient parts
  kOptimizer,  // a slot or parameter after its update
  kEnd,        // state as the step leaves it
};

const char* PhaseName(Phase phase);

// One tensor that an engine reports in a step.
struct Entry {
  std::string key;
  // The layer whose arithmetic made it.
  std::string layer;
  Phase phase = Phase::kForward;
  // kObserve, kForward, kBackward: an index into Graph::nodes.
  int node = -1;
  // kObserve: an index into Node::buffers. kBackward: an index into Node::inputs.
  int port = -1;
  // kBackward, kSum: the value that it is a gradient of. kOptimizer: the parameter.
  std::string subject;
};

// Every tensor that an engine reports in a step of this mode, causes before effects.
std::vector<Entry> Outline(const Graph& graph, Mode mode);

// ---- Engines ----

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

// ---- What is recorded of a step ----

// One of a thing for each side of a comparison. In lockstep the second side leads: it runs first
// and untouched, and the first side adopts its values.
template <typename T>
using Both = std::array<T, 2>;

inline constexpr int kFollower = 0;
inline constexpr int kLeader = 1;

// What one side did in one step: the batch, the tensors that it reported, and their companions.
struct StepRecord {
  StepContext context;
  TensorMap tensors;

  // Null if it is not there.
  const Tensor* Find(absl::string_view key) const {
    const auto found = tensors.find(key);
    return found == tensors.end() ? nullptr : &found->second;
  }
  // The value that later ops read: the adopted one if there is one, else the side's own.
  const Tensor* Used(absl::string_view key) const;
};

inline constexpr char kBeforeSuffix[] = "@before";
inline constexpr char kAfterSuffix[] = "@after";

// A variable as the step found it, and as the step left it.
inline std::string BeforeKey(absl::string_view key) { return absl::StrCat(key, kBeforeSuffix); }
inline std::string AfterKey(absl::string_view key) { return absl::StrCat(key, kAfterSuffix); }
// The other side's value, where it differed and this side went on from it.
inline std::string AdoptedKey(absl::string_view key) { return absl::StrCat(key, "@adopted"); }
// How far the two sides may be apart: one bound for each element, or a scalar, the largest.
inline std::string BoundKey(absl::string_view key) { return absl::StrCat(key, "@bound"); }

// The key without its `@` suffix.
inline absl::string_view BaseKey(absl::string_view key) { return key.substr(0, key.find('@')); }

inline const Tensor* StepRecord::Used(absl::string_view key) const {
  const Tensor* adopted = Find(AdoptedKey(key));
  return adopted != nullptr ? adopted : Find(key);
}

// Texts that describe a run, by name: the side, the graph, the scenario, where it ran.
using DumpProperties = std::map<std::string, std::string, std::less<>>;

}  // namespace qparity
