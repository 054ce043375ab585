// The ops that a model is made of.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "qparity/core.h"
#include "qparity/quantizer.h"

// ---- Hooks ----

namespace qparity {

struct HookCall {
  // Where the hook sits: "conv1.pre.log".
  absl::string_view name;
  ConstView x;
  StepContext context;
};

// The user's code in a forward pass. One object serves both engines, and each calls it once for
// each call of its layer. What it gives must follow from its arguments alone.
struct Hook {
  using Observe = std::function<void(const HookCall&)>;
  // Each overwrites every element of its last argument, which has the shape of x.
  using Replace = std::function<void(const HookCall&, const View& y)>;
  using Gradient = std::function<void(const HookCall&, const ConstView& dy, const View& dx)>;

  // Every hook that only observes is of this kind. It hands on the value and its gradient.
  static constexpr char kWatch[] = "watch";
  // A replacing hook that is not built in. A dump holds its place, but not its code.
  static constexpr char kCustom[] = "custom";

  std::string kind = kWatch;
  Settings settings;
  Observe observe;
  Replace replace;
  Gradient gradient;

  bool replaces() const { return kind != kWatch; }
  // Fails if it replaces and lacks the code for that.
  absl::Status CheckRunnable() const;
  void Forward(const HookCall& call, const View& y) const;
  void Backward(const HookCall& call, const ConstView& dy, const View& dx) const;
};

using HookPtr = std::shared_ptr<const Hook>;

HookPtr ObservingHook(Hook::Observe observe);
// There is no default gradient rule, as no engine can differentiate the user's code.
HookPtr ReplacingHook(Hook::Replace replace, Hook::Gradient gradient);
// The gradient rule dx = dy.
void StraightThrough(const HookCall& call, const ConstView& dy, const View& dx);

// "watch", "scale" (factor), "shift" (offset) and "clamp" (min, max).
std::vector<std::string> HookKinds();
// One of HookKinds, or a stand-in for a custom hook, which no engine will run.
absl::StatusOr<HookPtr> MakeHook(const std::string& kind, const Settings& settings = {});

}  // namespace qparity

// ---- Attributes ----

// An op is its attributes. It has no gradient rule: each engine and the referee derive their own,
// and visit Op with no catch-all, so the compiler names every place that a new op is missing from.
namespace qparity::ops {

struct NoFields {
  template <typename Visit>
  void Fields(Visit& /*visit*/) {}
};

// x [N, C, H, W], weight [out_channels, C / groups, kh, kw], bias [out_channels].
struct Conv2d {
  static constexpr char kType[] = "conv2d";
  int64_t out_channels = 0;
  Pair kernel = {0, 0};
  Pair stride = {1, 1};
  Pair padding = {0, 0};
  Pair dilation = {1, 1};
  int64_t groups = 1;
  bool bias = true;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("out_channels", out_channels);
    visit("kernel", kernel);
    visit("stride", stride);
    visit("padding", padding);
    visit("dilation", dilation);
    visit("groups", groups);
    visit("bias", bias);
  }
};

// x [N, C, H, W], weight [C, out_channels / groups, kh, kw], bias [out_channels].
struct ConvTranspose2d {
  static constexpr char kType[] = "conv_transpose2d";
  int64_t out_channels = 0;
  Pair kernel = {0, 0};
  Pair stride = {1, 1};
  Pair padding = {0, 0};
  Pair output_padding = {0, 0};
  Pair dilation = {1, 1};
  int64_t groups = 1;
  bool bias = true;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("out_channels", out_channels);
    visit("kernel", kernel);
    visit("stride", stride);
    visit("padding", padding);
    visit("output_padding", output_padding);
    visit("dilation", dilation);
    visit("groups", groups);
    visit("bias", bias);
  }
};

// x [..., in], weight [out_features, in], bias [out_features].
struct Linear {
  static constexpr char kType[] = "linear";
  int64_t out_features = 0;
  bool bias = true;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("out_features", out_features);
    visit("bias", bias);
  }
};

// a [..., m, k] times b [..., k, n]; the leading sizes are equal.
struct MatMul : NoFields {
  static constexpr char kType[] = "matmul";
};

// ids [...], weight [count, size]. An id that is not a row is an error at run time.
struct Embedding {
  static constexpr char kType[] = "embedding";
  int64_t count = 0;
  int64_t size = 0;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("count", count);
    visit("size", size);
  }
};

// A tensor of the model's own, such as a position table: its output is its weight.
struct Parameter {
  static constexpr char kType[] = "parameter";
  std::vector<int64_t> shape;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("shape", shape);
  }
};

// x [N, C, ...], weight [C], bias [C]; buffers running_mean and running_var. Training normalizes
// by the batch's biased variance, and moves the buffers `momentum` of the way to the batch's mean
// and unbiased variance. A frozen batch norm is a layer pinned to eval mode.
struct BatchNorm {
  static constexpr char kType[] = "batch_norm";
  double eps = 1e-5;
  double momentum = 0.1;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("eps", eps);
    visit("momentum", momentum);
  }
};

// x [..., size], weight [size], bias [size]; over the last axis.
struct LayerNorm {
  static constexpr char kType[] = "layer_norm";
  double eps = 1e-5;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("eps", eps);
  }
};

// The gradient passes where the output is above 0. NaN stays NaN.
struct Relu : NoFields {
  static constexpr char kType[] = "relu";
};

// The gradient passes where the output is above 0, and is scaled elsewhere.
struct LeakyRelu {
  static constexpr char kType[] = "leaky_relu";
  double slope = 0.01;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("slope", slope);
  }
};

// The defaults give ReLU6. The gradient passes where min < output < max. NaN stays NaN.
struct Clip {
  static constexpr char kType[] = "clip";
  double min = 0;
  double max = 6;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("min", min);
    visit("max", max);
  }
};

// x * clip(x + 3, 0, 6) / 6. The gradient is 0 for x <= -3 and 1 for x >= 3.
struct HardSwish : NoFields {
  static constexpr char kType[] = "hard_swish";
};

struct Sigmoid : NoFields {
  static constexpr char kType[] = "sigmoid";
};

struct Tanh : NoFields {
  static constexpr char kType[] = "tanh";
};

// The erf form, or with `approximate` the tanh form.
struct Gelu {
  static constexpr char kType[] = "gelu";
  bool approximate = false;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("approximate", approximate);
  }
};

struct Softmax {
  static constexpr char kType[] = "softmax";
  int64_t axis = -1;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("axis", axis);
  }
};

// Training keeps element i, times 1 / (1 - rate), where
// RandomStream(seed, layer name, step).Uniform(i) >= float(rate).
struct Dropout {
  static constexpr char kType[] = "dropout";
  double rate = 0.5;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("rate", rate);
  }
};

// Of equal values the first in row-major order wins; NaN beats every number. A stride of 0
// means the kernel's size.
struct MaxPool2d {
  static constexpr char kType[] = "max_pool2d";
  Pair kernel = {0, 0};
  Pair stride = {0, 0};
  Pair padding = {0, 0};

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("kernel", kernel);
    visit("stride", stride);
    visit("padding", padding);
  }
};

// A stride of 0 means the kernel's size.
struct AvgPool2d {
  static constexpr char kType[] = "avg_pool2d";
  Pair kernel = {0, 0};
  Pair stride = {0, 0};
  Pair padding = {0, 0};
  bool count_padding = true;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("kernel", kernel);
    visit("stride", stride);
    visit("padding", padding);
    visit("count_padding", count_padding);
  }
};

// [N, C, H, W] to [N, C, 1, 1].
struct GlobalAvgPool : NoFields {
  static constexpr char kType[] = "global_avg_pool";
};

// Two inputs, broadcast as in NumPy.
struct Add : NoFields {
  static constexpr char kType[] = "add";
};

// Two inputs, broadcast as in NumPy.
struct Multiply : NoFields {
  static constexpr char kType[] = "multiply";
};

// x * float(factor).
struct Scale {
  static constexpr char kType[] = "scale";
  double factor = 1;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("factor", factor);
  }
};

struct Concat {
  static constexpr char kType[] = "concat";
  int64_t axis = 1;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("axis", axis);
  }
};

struct Identity : NoFields {
  static constexpr char kType[] = "identity";
};

// To two axes: those before `axis`, and the rest.
struct Flatten {
  static constexpr char kType[] = "flatten";
  int64_t axis = 1;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("axis", axis);
  }
};

// The batch axis is part of `shape`. 0 keeps the input's size, and one -1 takes what is left.
struct Reshape {
  static constexpr char kType[] = "reshape";
  std::vector<int64_t> shape;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("shape", shape);
  }
};

// Output axis i is input axis order[i].
struct Transpose {
  static constexpr char kType[] = "transpose";
  std::vector<int64_t> order;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("order", order);
  }
};

// Softmax cross-entropy of logits [..., classes] and labels [...], averaged to a scalar. A label
// that is not a class is an error at run time.
struct CrossEntropy : NoFields {
  static constexpr char kType[] = "cross_entropy";
};

// Two inputs of one shape, averaged to a scalar.
struct MeanSquaredError : NoFields {
  static constexpr char kType[] = "mean_squared_error";
};

// x, then the quantizer's parameters.
struct Quantize {
  static constexpr char kType[] = "quantize";
  QuantizerPtr quantizer;
  Role role = Role::kOutput;
};

// x; the buffer `calls` counts the times that it ran.
struct Hook {
  static constexpr char kType[] = "hook";
  HookPtr hook;
};

// Folds a batch norm into the convolution before it, so that a quantizer sees the weight that
// inference will use. With f = gamma / sqrt(variance + eps) for each channel:
//   weight [C, ...], gamma, variance give weight * f; and with `undo`,
//   y [N, C, ...], gamma, variance and perhaps a bias give y / f + bias.
// The variance takes no gradient.
struct FoldNorm {
  static constexpr char kType[] = "fold_norm";
  double eps = 1e-5;
  bool undo = false;

  int64_t channel_axis() const { return undo ? 1 : 0; }
  template <typename Visit>
  void Fields(Visit& visit) {
    visit("eps", eps);
    visit("undo", undo);
  }
};

}  // namespace qparity::ops

namespace qparity {

using OpVariant =
    std::variant<ops::Conv2d, ops::ConvTranspose2d, ops::Linear, ops::MatMul, ops::Embedding,
                 ops::Parameter, ops::BatchNorm, ops::LayerNorm, ops::Relu, ops::LeakyRelu,
                 ops::Clip, ops::HardSwish, ops::Sigmoid, ops::Tanh, ops::Gelu, ops::Softmax,
                 ops::Dropout, ops::MaxPool2d, ops::AvgPool2d, ops::GlobalAvgPool, ops::Add,
                 ops::Multiply, ops::Scale, ops::Concat, ops::Identity, ops::Flatten, ops::Reshape,
                 ops::Transpose, ops::CrossEntropy, ops::MeanSquaredError, ops::Quantize, ops::Hook,
                 ops::FoldNorm>;

// The variant, with its special members out of line: they take seconds to compile in each file.
class Op : public OpVariant {
  // The number of types, if `Type` is not among them.
  template <typename Type, typename... Types>
  static constexpr size_t IndexIn(const std::variant<Types...>* /*variant*/) {
    size_t index = 0;
    static_cast<void>(((!std::is_same_v<Type, Types> && ++index > 0) && ...));
    return index;
  }
  template <typename Type>
  static constexpr size_t kIndexOf = IndexIn<Type>(static_cast<const OpVariant*>(nullptr));

 public:
  static constexpr size_t kTypeCount = std::variant_size_v<OpVariant>;
  struct Index {
    size_t value;
  };

  Op();
  // The type at that index, with its default attributes.
  explicit Op(Index index);
  template <typename Type, std::enable_if_t<(kIndexOf<Type> < kTypeCount), int> = 0>
  Op(Type attributes) : Op(Index{kIndexOf<Type>}) {
    *std::get_if<kIndexOf<Type>>(this) = std::move(attributes);
  }
  Op(const Op& other);
  Op(Op&& other) noexcept;
  Op& operator=(const Op& other);
  Op& operator=(Op&& other) noexcept;
  ~Op();
};

// The name that scenarios use: "conv2d".
const char* OpType(const Op& op);
std::vector<std::string> OpTypes();

// Every attribute. For a quantizer: its own settings, "kind" and "role". For a hook: its own, and
// "kind".
Settings OpSettings(const Op& op);
// The inverse of OpType and OpSettings. It also knows "relu6", a clip from 0 to 6.
absl::StatusOr<Op> MakeOp(absl::string_view type, const Settings& settings);

// A pool's stride, with 0 resolved.
template <typename Pool>
Pair PoolStride(const Pool& pool) {
  return pool.stride == Pair{0, 0} ? pool.kernel : pool.stride;
}

// An axis that may count from the end, as one that counts from the start.
inline int64_t FromStart(int64_t axis, size_t rank) {
  return axis < 0 ? axis + static_cast<int64_t>(rank) : axis;
}

// ---- Shapes and variables ----

// How a variable starts.
struct Initializer {
  enum class Kind { kGiven, kUniform, kNormal };
  Kind kind = Kind::kGiven;
  // The half-width of a uniform draw, or the deviation of a normal one.
  float spread = 0;
  // For kGiven: one value for every element, or a single value for all.
  Tensor given = Tensor::Scalar(0);
};

struct VariableSpec {
  std::string name;
  Shape shape;
  Initializer initializer;
};

// What an op needs and gives for data inputs of given shapes.
struct Signature {
  Shape output;
  // They follow the data inputs among the op's operands.
  std::vector<VariableSpec> parameters;
  std::vector<VariableSpec> buffers;
};

// `inputs` are the data inputs alone. Fails, with the fix, on attributes or shapes that don't fit.
absl::StatusOr<Signature> SignatureOf(const Op& op, absl::Span<const Shape> inputs);

// As in NumPy.
absl::StatusOr<Shape> Broadcast(const Shape& a, const Shape& b);

// False for labels, ids and running statistics, which take no gradient.
bool IsDifferentiable(const Op& op, int port);

}  // namespace qparity
