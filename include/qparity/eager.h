// The define-by-run library and its engine; see docs/cpp.md.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "qparity/kernels.h"
#include "qparity/model.h"
#include "qparity/rewrite.h"

// ---- Variables ----

namespace qparity::eager {

class Tracer;

// Sees each tensor as soon as it is made. The computation goes on from what it leaves in `value`,
// and no other tensor changes with it.
class Listener {
 public:
  virtual ~Listener() = default;

  // Buffer number `index` of a call, before the call's output is computed from it.
  virtual void OnBuffer(const std::string& call, int index, const View& value) = 0;
  virtual void OnOutput(const std::string& call, const View& value) = 0;
  // What a call gives to the gradient of its operand number `port`.
  virtual void OnGradientPart(const std::string& call, int port, const View& value) = 0;
  // The gradient of a variable that had several uses.
  virtual void OnGradientSum(const std::string& variable, const View& value) = 0;
  // A parameter or one of its optimizer slots.
  virtual void OnUpdate(const std::string& key, const View& value) = 0;
};

// What the variables of one computation share. It must outlive them, and serves one thread.
class Runtime {
 public:
  // Null `kernels` means the default backend.
  explicit Runtime(uint64_t seed = 0, std::shared_ptr<Kernels> kernels = nullptr);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  // Start values and dropout are drawn from it.
  void set_seed(uint64_t seed) { seed_ = seed; }
  uint64_t seed() const { return seed_; }
  Kernels& kernels() const { return *kernels_; }

  // Dropout and quantizers with a schedule read the step's number.
  void BeginStep(int64_t step);
  int64_t step() const { return step_; }

  // Null for none.
  void set_listener(Listener* listener) { listener_ = listener; }
  Listener* listener() const { return listener_; }

  // Null unless a forward pass is being traced.
  void set_tracer(Tracer* tracer) { tracer_ = tracer; }
  Tracer* tracer() const { return tracer_; }

  // Whether ops keep what their backward pass needs. See NoGradients.
  bool recording() const { return pauses_ == 0; }

  // `name` for its first call in a step, then `name#2`, `name#3`.
  std::string NameCall(const std::string& name);
  // Grows with every call.
  int64_t NextOrder() { return ++calls_; }

 private:
  friend class NoGradients;

  uint64_t seed_;
  std::shared_ptr<Kernels> kernels_;
  Listener* listener_ = nullptr;
  Tracer* tracer_ = nullptr;
  int64_t step_ = 0;
  int64_t calls_ = 0;
  int pauses_ = 0;
  std::map<std::string, int64_t> calls_by_name_;
};

// While it lives, results take no gradient and ops save nothing.
class NoGradients {
 public:
  explicit NoGradients(Runtime& runtime) : runtime_(runtime) { ++runtime_.pauses_; }
  ~NoGradients() { --runtime_.pauses_; }
  NoGradients(const NoGradients&) = delete;
  NoGradients& operator=(const NoGradients&) = delete;

 private:
  Runtime& runtime_;
};

struct VariableState;

// A handle to a tensor and to how it was computed; copies are the same variable.
//
// An op that fails gives a variable that holds the error, and so does every op that is given such
// a variable. So a forward pass needs no checks: Read and Backward return the first error.
class Variable {
 public:
  // Takes no gradient: data, a buffer, a frozen parameter.
  static Variable Constant(Runtime& runtime, Tensor value, std::string name = "constant");
  // Backward adds to its gradient. The name is its key in an optimizer's state.
  static Variable Parameter(Runtime& runtime, Tensor value, std::string name);

  // Holds an error until it is assigned to.
  Variable();
  explicit Variable(absl::Status error);
  explicit Variable(VariableState state);

  const absl::Status& status() const;
  bool ok() const { return status().ok(); }
  const std::string& name() const;
  const Shape& shape() const;
  bool takes_gradient() const;

  // A copy of the values. It is the only way from a variable to the host's control flow.
  absl::StatusOr<Tensor> Read() const;
  // Read, for a variable of one element.
  absl::StatusOr<float> ReadScalar() const;
  // Replaces the values with others of the same shape. Earlier ops keep what they saved.
  absl::Status Assign(Tensor value);

  // Adds the gradient of this one number to each parameter that it depends on, and frees what the
  // forward pass saved.
  absl::Status Backward() const;
  // A parameter's gradient. An error if none was computed since it was last cleared.
  absl::StatusOr<Tensor> Gradient() const;
  void ClearGradient();

  // For the library's own use.
  VariableState& state() const { return *state_; }

 private:
  std::shared_ptr<VariableState> state_;
};

// ---- Ops ----

// One application of an op. Parameters and buffers come in the order of the op's Signature.
struct Call {
  Op op;
  std::vector<Variable> inputs;
  std::vector<Variable> parameters;
  // The op may give them new values.
  std::vector<Variable> buffers;
  // Errors, the listener and dropout's random stream go by it. The default is the op's type.
  std::string name;
  Mode mode = Mode::kTrain;
};

// Checks the operands, computes the output, and records the call for the backward pass. Every
// function, layer and interpreted graph goes through here.
Variable Apply(const Call& call);

// A function for each op of ops.h, which gives the shapes and the formulas.

// An attribute that the operands show (out_channels, kernel, bias) is taken from them.
Variable Conv2d(const Variable& x, const Variable& weight,
                const std::optional<Variable>& bias = std::nullopt, ops::Conv2d op = {});
Variable ConvTranspose2d(const Variable& x, const Variable& weight,
                         const std::optional<Variable>& bias = std::nullopt,
                         ops::ConvTranspose2d op = {});
Variable Linear(const Variable& x, const Variable& weight,
                const std::optional<Variable>& bias = std::nullopt);
Variable MatMul(const Variable& a, const Variable& b);
Variable Embedding(const Variable& ids, const Variable& weight);
Variable Parameter(const Variable& weight);

// In training mode it updates `running_mean` and `running_var`.
Variable BatchNorm(const Variable& x, const Variable& weight, const Variable& bias,
                   const Variable& running_mean, const Variable& running_var, Mode mode,
                   const ops::BatchNorm& op = {});
Variable LayerNorm(const Variable& x, const Variable& weight, const Variable& bias,
                   const ops::LayerNorm& op = {});

Variable Relu(const Variable& x);
Variable LeakyRelu(const Variable& x, const ops::LeakyRelu& op = {});
Variable Clip(const Variable& x, const ops::Clip& op = {});
Variable HardSwish(const Variable& x);
Variable Sigmoid(const Variable& x);
Variable Tanh(const Variable& x);
Variable Gelu(const Variable& x, const ops::Gelu& op = {});
Variable Softmax(const Variable& x, const ops::Softmax& op = {});
Variable Dropout(const Variable& x, Mode mode, const ops::Dropout& op = {});

Variable MaxPool2d(const Variable& x, const ops::MaxPool2d& op);
Variable AvgPool2d(const Variable& x, const ops::AvgPool2d& op);
Variable GlobalAvgPool(const Variable& x);

Variable Add(const Variable& a, const Variable& b);
Variable Multiply(const Variable& a, const Variable& b);
Variable Scale(const Variable& x, double factor);
inline Variable operator+(const Variable& a, const Variable& b) { return Add(a, b); }
inline Variable operator*(const Variable& a, const Variable& b) { return Multiply(a, b); }
inline Variable operator*(const Variable& x, double factor) { return Scale(x, factor); }
inline Variable operator*(double factor, const Variable& x) { return Scale(x, factor); }

Variable Concat(std::vector<Variable> parts, const ops::Concat& op = {});
Variable Identity(const Variable& x);
Variable Flatten(const Variable& x, const ops::Flatten& op = {});
Variable Reshape(const Variable& x, std::vector<int64_t> shape);
Variable Transpose(const Variable& x, std::vector<int64_t> order);

Variable CrossEntropy(const Variable& scores, const Variable& labels);
Variable MeanSquaredError(const Variable& a, const Variable& b);

// `parameters` and `buffers` are those of the quantizer's InitialState; it updates the buffers.
Variable Quantize(const Variable& x, const ops::Quantize& op, Mode mode,
                  std::vector<Variable> parameters = {}, std::vector<Variable> buffers = {});

}  // namespace qparity::eager

// ---- Modules and layers ----

namespace qparity::eager::nn {

// A named part of a model. Derive from it, and hold its parts as members:
//
//   struct Block : nn::Module {
//     using Module::Module;
//     nn::Linear up{*this, "up", {.out_features = 64}};
//   };
class Module {
 public:
  // A root, whose name is empty.
  explicit Module(Runtime& runtime) : runtime_(runtime) {}
  // A part named `<parent's name>.<name>`, in its parent's mode. The parent must outlive it.
  Module(Module& parent, const std::string& name);
  virtual ~Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  const std::string& name() const { return name_; }
  Runtime& runtime() const { return runtime_; }

  const std::vector<Module*>& parts() const { return parts_; }

  // Each reaches every part.
  void Train() { SetMode(Mode::kTrain); }
  void Eval() { SetMode(Mode::kEval); }
  Mode mode() const { return mode_; }

  // Its own, then those of its parts. A layer has none before its first call.
  std::vector<Variable> Parameters() const;
  std::vector<Variable> Buffers() const;

 protected:
  // Fails if a sibling of this module, or of one that holds it, took the same name.
  absl::Status CheckName() const;

  std::vector<Variable> parameters_;
  std::vector<Variable> buffers_;

 private:
  void SetMode(Mode mode);
  void Collect(std::vector<Variable> Module::*which, std::vector<Variable>& into) const;

  Runtime& runtime_;
  Module* parent_ = nullptr;
  std::string name_;
  Mode mode_ = Mode::kTrain;
  std::vector<Module*> parts_;
};

// What a layer fake-quantizes. Each may be null.
struct Quantizers {
  QuantizerPtr input;
  QuantizerPtr weight;
  QuantizerPtr output;
};

// An op with its own parameters and buffers. The first call makes them, sized for its input, with
// the start values that a Model's layer of the same name would get.
class Layer : public Module {
 public:
  // The quantizers become the parts `input_quant`, `weight_quant` and `output_quant`.
  Layer(Module& parent, const std::string& name, Op op, const Quantizers& quantizers = {});

  Variable operator()(const Variable& x);

  // The hook runs after those that are there already, as the part `pre.<name>` or `post.<name>`.
  absl::StatusOr<HookHandle> AddHook(When when, const std::string& name, HookPtr hook);
  // Fails if the hook is not there.
  absl::Status RemoveHook(const HookHandle& handle);

 private:
  struct HookPart {
    LayerHook hook;
    std::unique_ptr<Layer> part;
  };

  Variable RunHooks(When when, Variable x);
  Variable Traced(const Call& call);
  absl::Status MakeVariables(const Variable& x);
  std::unique_ptr<Layer> MakePart(const QuantizerPtr& quantizer, Role role);

  Op op_;
  bool has_variables_ = false;
  std::unique_ptr<Layer> input_quantizer_;
  std::unique_ptr<Layer> weight_quantizer_;
  std::unique_ptr<Layer> output_quantizer_;
  std::vector<HookPart> hooks_;
};

// A layer of one type of op, so that its attributes can be given as a braced list.
template <typename Attributes>
class Typed : public Layer {
 public:
  Typed(Module& parent, const std::string& name, const Attributes& op = {})
      : Layer(parent, name, op) {}
};

template <typename Attributes>
class Quantized : public Layer {
 public:
  Quantized(Module& parent, const std::string& name, const Attributes& op,
            const Quantizers& quantizers)
      : Layer(parent, name, op, quantizers) {}
};

using Conv2d = Typed<ops::Conv2d>;
using ConvTranspose2d = Typed<ops::ConvTranspose2d>;
using Linear = Typed<ops::Linear>;
using Embedding = Typed<ops::Embedding>;
using BatchNorm = Typed<ops::BatchNorm>;
using LayerNorm = Typed<ops::LayerNorm>;
using Dropout = Typed<ops::Dropout>;
using Quantize = Typed<ops::Quantize>;
using QuantizedConv2d = Quantized<ops::Conv2d>;
using QuantizedLinear = Quantized<ops::Linear>;

}  // namespace qparity::eager::nn

// ---- Training ----

namespace qparity::eager {

// Applies Sgd or Adam.
class Optimizer {
 public:
  explicit Optimizer(const qparity::Optimizer& rule) : rule_(rule) {}

  // Updates each parameter that has a gradient, and clears the gradient. It is an error if none
  // has one, or if two have the same name. An error changes nothing.
  absl::Status Step(const std::vector<Variable>& parameters);

  // It may be changed between steps, as a learning-rate schedule does.
  qparity::Optimizer& rule() { return rule_; }

  // By SlotKey(parameter's name, slot). A slot that is missing starts at zero.
  TensorMap& slots() { return slots_; }
  const TensorMap& slots() const { return slots_; }

 private:
  absl::Status Check(const std::vector<Variable>& parameters) const;

  qparity::Optimizer rule_;
  TensorMap slots_;
};

// ---- From a forward pass to a model, and back ----

struct Results {
  Variable output;
  std::optional<Variable> loss;
};

// It gets one variable for each input.
using ForwardPass = std::function<Results(const std::vector<Variable>& inputs)>;

// The Model that `forward` computes, with the values that its variables have now. `root` holds its
// layers; one that is in another mode than `root` is pinned to that mode.
//
// No op computes and no hook runs, so nothing changes. A pass that reads a value is refused, and so
// is one that makes other calls for another batch size, in the other mode, or the next time.
absl::StatusOr<Model> Trace(nn::Module& root, const std::vector<ModelInput>& inputs,
                            const ForwardPass& forward);

// An engine that runs the graph's nodes one by one through the define-by-run library. It keeps its
// own copy of the graph and elides nothing. A step that fails leaves the state as it was. Null
// `kernels` means the default backend.
absl::StatusOr<std::unique_ptr<Engine>> MakeEngine(const Graph& graph, uint64_t seed,
                                                   std::shared_ptr<Kernels> kernels);

}  // namespace qparity::eager
