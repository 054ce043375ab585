#include <algorithm>
#include <cmath>

#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/ops.h"

namespace qparity {
namespace {

// Keeps every product of two attributes far from overflow.
constexpr int64_t kLargestAttribute = int64_t{1} << 24;

absl::Status InRange(const char* name, int64_t value, int64_t least) {
  if (value >= least && value <= kLargestAttribute) return absl::OkStatus();
  return BadSetting(name, absl::StrCat("set ", name, " to a whole number from ", least, " to ",
                                       kLargestAttribute, "; it is ", value));
}

absl::Status InRange(const char* name, const Pair& pair, int64_t least) {
  QP_RETURN_IF_ERROR(InRange(name, pair[0], least));
  return InRange(name, pair[1], least);
}

absl::Status Require(bool holds, const char* name, absl::string_view rule) {
  return holds ? absl::OkStatus() : BadSetting(name, absl::StrCat(name, " must be ", rule));
}

absl::Status CheckSize(const Shape& shape) {
  double count = 1;
  for (const int64_t size : shape) count *= static_cast<double>(size);
  if (shape.size() <= kMaxRank && count <= kMaxElements) return absl::OkStatus();
  return BadInput("a tensor of shape ", ShapeText(shape), " is over the limit of ", kMaxRank,
                  " axes and ", kMaxElements, " elements; make the layer or the batch smaller");
}

VariableSpec Filled(const char* name, Shape shape, float value) {
  return {name, std::move(shape), {.given = Tensor::Scalar(value)}};
}

VariableSpec Drawn(const char* name, Shape shape, Initializer::Kind kind, double spread) {
  return {name, std::move(shape), {kind, static_cast<float>(spread)}};
}

// He initialization for the weight; PyTorch's default for the bias.
std::vector<VariableSpec> WeightAndBias(Shape weight, double fan_in, int64_t outputs, bool bias) {
  constexpr auto kUniform = Initializer::Kind::kUniform;
  std::vector<VariableSpec> specs = {
      Drawn("weight", std::move(weight), kUniform, std::sqrt(6 / fan_in))};
  if (bias) specs.push_back(Drawn("bias", {outputs}, kUniform, std::sqrt(1 / fan_in)));
  return specs;
}

std::vector<VariableSpec> Given(const std::vector<NamedTensor>& tensors) {
  std::vector<VariableSpec> specs;
  specs.reserve(tensors.size());
  for (const auto& [name, value] : tensors)
    specs.push_back({name, value.shape(), {.given = value}});
  return specs;
}

class Rules {
 public:
  using Result = absl::StatusOr<Signature>;

  explicit Rules(absl::Span<const Shape> inputs) : inputs_(inputs) {}

  Result operator()(const ops::Conv2d& op) const {
    QP_RETURN_IF_ERROR(CheckConvolution(op));
    QP_ASSIGN_OR_RETURN(Shape output, Windows(op.kernel, op.stride, op.padding, op.dilation));
    output[1] = op.out_channels;
    const int64_t channels = x()[1] / op.groups;
    return Signature{output, WeightAndBias({op.out_channels, channels, op.kernel[0], op.kernel[1]},
                                           FanIn(op), op.out_channels, op.bias)};
  }

  Result operator()(const ops::ConvTranspose2d& op) const {
    QP_RETURN_IF_ERROR(CheckConvolution(op));
    QP_RETURN_IF_ERROR(InRange("output_padding", op.output_padding, 0));
    Shape output = {x()[0], op.out_channels};
    for (const int axis : {0, 1}) {
      QP_RETURN_IF_ERROR(Require(op.output_padding[axis] < op.stride[axis], "output_padding",
                                 "smaller than stride"));
      output.push_back((x()[2 + axis] - 1) * op.stride[axis] - 2 * op.padding[axis] +
                       op.dilation[axis] * (op.kernel[axis] - 1) + op.output_padding[axis] + 1);
      QP_RETURN_IF_ERROR(Require(output.back() > 0, "padding", "small enough to leave an output"));
    }
    const Shape weight = {x()[1], op.out_channels / op.groups, op.kernel[0], op.kernel[1]};
    return Signature{output, WeightAndBias(weight, FanIn(op), op.out_channels, op.bias)};
  }

  Result operator()(const ops::Linear& op) const {
    QP_RETURN_IF_ERROR(Takes(1, /*least_rank=*/1));
    QP_RETURN_IF_ERROR(InRange("out_features", op.out_features, 1));
    Shape output = x();
    output.back() = op.out_features;
    return Signature{output,
                     WeightAndBias({op.out_features, x().back()}, static_cast<double>(x().back()),
                                   op.out_features, op.bias)};
  }

  Result operator()(const ops::MatMul& /*op*/) const {
    QP_RETURN_IF_ERROR(Takes(2, /*least_rank=*/2));
    const Shape& b = inputs_[1];
    if (x().size() != b.size() || !std::equal(b.begin(), b.end() - 2, x().begin()) ||
        x().back() != b[b.size() - 2]) {
      return Misfit("give it [..., m, k] and [..., k, n] with equal leading sizes");
    }
    Shape output = x();
    output.back() = b.back();
    return Signature{output};
  }

  Result operator()(const ops::Embedding& op) const {
    QP_RETURN_IF_ERROR(Takes(1));
    QP_RETURN_IF_ERROR(InRange("count", op.count, 1));
    QP_RETURN_IF_ERROR(InRange("size", op.size, 1));
    Shape output = x();
    output.push_back(op.size);
    return Signature{output, {Table({op.count, op.size})}};
  }

  Result operator()(const ops::Parameter& op) const {
    QP_RETURN_IF_ERROR(Takes(0));
    for (const int64_t size : op.shape) QP_RETURN_IF_ERROR(InRange("shape", size, 1));
    const Shape shape(op.shape.begin(), op.shape.end());
    return Signature{shape, {Table(shape)}};
  }

  Result operator()(const ops::BatchNorm& op) const {
    QP_RETURN_IF_ERROR(Takes(1, /*least_rank=*/2));
    QP_RETURN_IF_ERROR(Require(op.eps > 0 && op.eps < 1, "eps", "above 0 and below 1"));
    QP_RETURN_IF_ERROR(Require(op.momentum >= 0 && op.momentum <= 1, "momentum", "from 0 to 1"));
    const Shape channels = {x()[1]};
    return Signature{x(),
                     {Filled("weight", channels, 1), Filled("bias", channels, 0)},
                     {Filled("running_mean", channels, 0), Filled("running_var", channels, 1)}};
  }

  Result operator()(const ops::LayerNorm& op) const {
    QP_RETURN_IF_ERROR(Takes(1, /*least_rank=*/1));
    QP_RETURN_IF_ERROR(Require(op.eps > 0 && op.eps < 1, "eps", "above 0 and below 1"));
    return Signature{x(), {Filled("weight", {x().back()}, 1), Filled("bias", {x().back()}, 0)}};
  }

  Result operator()(const ops::Relu& /*op*/) const { return SameShape(); }
  Result operator()(const ops::HardSwish& /*op*/) const { return SameShape(); }
  Result operator()(const ops::Sigmoid& /*op*/) const { return SameShape(); }
  Result operator()(const ops::Tanh& /*op*/) const { return SameShape(); }
  Result operator()(const ops::Gelu& /*op*/) const { return SameShape(); }
  Result operator()(const ops::Scale& /*op*/) const { return SameShape(); }
  Result operator()(const ops::Identity& /*op*/) const { return SameShape(); }

  Result operator()(const ops::LeakyRelu& op) const {
    QP_RETURN_IF_ERROR(Require(op.slope >= 0 && std::isfinite(op.slope), "slope", "0 or more"));
    return SameShape();
  }

  Result operator()(const ops::Clip& op) const {
    QP_RETURN_IF_ERROR(Require(op.min <= op.max, "min", "at most max"));
    return SameShape();
  }

  Result operator()(const ops::Softmax& op) const {
    QP_RETURN_IF_ERROR(Takes(1, /*least_rank=*/1));
    QP_RETURN_IF_ERROR(CheckAxis(op.axis, x().size()));
    return Signature{x()};
  }

  Result operator()(const ops::Dropout& op) const {
    QP_RETURN_IF_ERROR(Require(op.rate >= 0 && op.rate < 1, "rate", "0 or more, and below 1"));
    return SameShape();
  }

  Result operator()(const ops::MaxPool2d& op) const { return Pool(op); }
  Result operator()(const ops::AvgPool2d& op) const { return Pool(op); }

  Result operator()(const ops::GlobalAvgPool& /*op*/) const {
    QP_RETURN_IF_ERROR(TakesImages());
    return Signature{{x()[0], x()[1], 1, 1}};
  }

  Result operator()(const ops::Add& /*op*/) const { return Broadcasting(); }
  Result operator()(const ops::Multiply& /*op*/) const { return Broadcasting(); }

  Result operator()(const ops::Concat& op) const {
    QP_RETURN_IF_ERROR(Takes(std::max<size_t>(inputs_.size(), 1), /*least_rank=*/1));
    QP_RETURN_IF_ERROR(CheckAxis(op.axis, x().size()));
    const int64_t axis = FromStart(op.axis, x().size());
    Shape output = x();
    for (Shape next : inputs_.subspan(1)) {
      if (next.size() == output.size()) next[axis] = output[axis] += next[axis];
      if (next != output) return Misfit("give it shapes that differ along `axis` alone");
    }
    return Signature{output};
  }

  Result operator()(const ops::Flatten& op) const {
    QP_RETURN_IF_ERROR(Takes(1));
    if (op.axis != std::ssize(x())) QP_RETURN_IF_ERROR(CheckAxis(op.axis, x().size()));
    const int64_t rows =
        ElementCount(Shape(x().begin(), x().begin() + FromStart(op.axis, x().size())));
    return Signature{{rows, ElementCount(x()) / rows}};
  }

  Result operator()(const ops::Reshape& op) const {
    QP_RETURN_IF_ERROR(Takes(1));
    Shape output(op.shape.begin(), op.shape.end());
    int64_t* rest = nullptr;
    for (size_t axis = 0; axis < output.size(); ++axis) {
      if (output[axis] == 0 && axis < x().size()) output[axis] = x()[axis];
      if (output[axis] == -1 && rest == nullptr) *(rest = &output[axis]) = 1;
      QP_RETURN_IF_ERROR(Require(output[axis] > 0, "shape", "sizes, 0 to keep one, and one -1"));
    }
    QP_RETURN_IF_ERROR(CheckSize(output));
    if (rest != nullptr) *rest = ElementCount(x()) / ElementCount(output);
    if (ElementCount(output) == ElementCount(x())) return Signature{output};
    return BadSetting(
        "shape", absl::StrCat("shape ", SettingText(op.shape), " does not fit the ", "input ",
                              ShapeText(x()), "; the first size is the batch, and 0 keeps it"));
  }

  Result operator()(const ops::Transpose& op) const {
    QP_RETURN_IF_ERROR(Takes(1));
    bool permutes = op.order.size() == x().size();
    for (int64_t axis = 0; axis < std::ssize(x()); ++axis) {
      permutes &= std::count(op.order.begin(), op.order.end(), axis) == 1;
    }
    QP_RETURN_IF_ERROR(Require(
        permutes, "order", absl::StrCat("each axis of ", ShapeText(x()), " once, counted from 0")));
    Shape output;
    for (size_t axis = 0; axis < x().size(); ++axis) output.push_back(x()[op.order[axis]]);
    return Signature{output};
  }

  Result operator()(const ops::CrossEntropy& /*op*/) const {
    QP_RETURN_IF_ERROR(Takes(2));
    if (x().empty() || Shape(x().begin(), x().end() - 1) != inputs_[1]) {
      return Misfit(
          "give it scores [..., classes] and one label for each row of scores; "
          "of one-hot targets, save .argmax(-1)");
    }
    return Signature{};
  }

  Result operator()(const ops::MeanSquaredError& /*op*/) const {
    QP_RETURN_IF_ERROR(Takes(2));
    if (x() != inputs_[1]) return Misfit("give it two inputs of one shape");
    return Signature{};
  }

  Result operator()(const ops::Quantize& op) const {
    QP_RETURN_IF_ERROR(Takes(1));
    if (op.quantizer == nullptr) return BadInput("it has no quantizer; give it one");
    QP_ASSIGN_OR_RETURN(const QuantizerState state, op.quantizer->InitialState(x()));
    return Signature{x(), Given(state.parameters), Given(state.buffers)};
  }

  Result operator()(const ops::Hook& op) const {
    QP_RETURN_IF_ERROR(Takes(1));
    if (op.hook == nullptr) return BadInput("it has no hook; give it one");
    return Signature{x(), {}, {Filled("calls", {}, 0)}};
  }

  Result operator()(const ops::FoldNorm& op) const {
    QP_RETURN_IF_ERROR(Takes(op.undo && inputs_.size() > 3 ? 4 : 3, /*least_rank=*/1));
    QP_RETURN_IF_ERROR(Require(op.eps > 0 && op.eps < 1, "eps", "above 0 and below 1"));
    for (const Shape& vector : inputs_.subspan(1)) {
      if (x().size() > 1 && vector == Shape{x()[op.channel_axis()]}) continue;
      return Misfit("give it a tensor, then vectors with one number for each of its channels");
    }
    return Signature{x()};
  }

 private:
  const Shape& x() const { return inputs_[0]; }

  absl::Status Misfit(absl::string_view fix) const {
    std::string shapes;
    for (const Shape& shape : inputs_) {
      absl::StrAppend(&shapes, shapes.empty() ? "" : " and ", ShapeText(shape));
    }
    return BadInput("it cannot take ", shapes, "; ", fix);
  }

  absl::Status Takes(size_t count, size_t least_rank = 0) const {
    if (inputs_.size() != count) {
      return BadSetting("inputs", absl::StrCat("it takes ", Counted(count, "input"), ", not ",
                                               inputs_.size(), "; list them in `inputs`"));
    }
    for (const Shape& shape : inputs_) {
      if (shape.size() < least_rank) {
        return Misfit(absl::StrCat("give it ", least_rank, " or more axes"));
      }
    }
    return absl::OkStatus();
  }

  absl::Status TakesImages() const {
    QP_RETURN_IF_ERROR(Takes(1));
    return x().size() == 4 ? absl::OkStatus() : Misfit("give it [batch, channels, height, width]");
  }

  static absl::Status CheckAxis(int64_t axis, size_t rank) {
    const auto limit = static_cast<int64_t>(rank);
    return Require(axis >= -limit && axis < limit, "axis",
                   absl::StrCat("from ", -limit, " to ", limit - 1));
  }

  static VariableSpec Table(Shape shape) {
    const double size = shape.empty() ? 1 : static_cast<double>(shape.back());
    return Drawn("weight", std::move(shape), Initializer::Kind::kNormal, 1 / std::sqrt(size));
  }

  template <typename Convolution>
  double FanIn(const Convolution& op) const {
    const int64_t channels = x()[1] / op.groups;
    return static_cast<double>(channels) * static_cast<double>(op.kernel[0] * op.kernel[1]);
  }

  template <typename Convolution>
  absl::Status CheckConvolution(const Convolution& op) const {
    QP_RETURN_IF_ERROR(TakesImages());
    QP_RETURN_IF_ERROR(InRange("out_channels", op.out_channels, 1));
    QP_RETURN_IF_ERROR(InRange("kernel", op.kernel, 1));
    QP_RETURN_IF_ERROR(InRange("stride", op.stride, 1));
    QP_RETURN_IF_ERROR(InRange("padding", op.padding, 0));
    QP_RETURN_IF_ERROR(InRange("dilation", op.dilation, 1));
    QP_RETURN_IF_ERROR(InRange("groups", op.groups, 1));
    return Require(x()[1] % op.groups == 0 && op.out_channels % op.groups == 0, "groups",
                   absl::StrCat("a divisor of the ", x()[1], " input channels and of the ",
                                op.out_channels, " output channels"));
  }

  absl::StatusOr<Shape> Windows(const Pair& kernel, const Pair& stride, const Pair& padding,
                                const Pair& dilation) const {
    Shape output = x();
    for (const int axis : {0, 1}) {
      const int64_t room =
          x()[2 + axis] + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1;
      if (room < 0) {
        return BadSetting("kernel", absl::StrCat("a ", kernel[0], "x", kernel[1],
                                                 " kernel does not fit the input ", ShapeText(x()),
                                                 "; use a smaller kernel or more padding"));
      }
      output[2 + axis] = room / stride[axis] + 1;
    }
    return output;
  }

  template <typename Pooling>
  Result Pool(const Pooling& op) const {
    QP_RETURN_IF_ERROR(TakesImages());
    QP_RETURN_IF_ERROR(InRange("kernel", op.kernel, 1));
    QP_RETURN_IF_ERROR(InRange("stride", PoolStride(op), 1));
    QP_RETURN_IF_ERROR(InRange("padding", op.padding, 0));
    QP_RETURN_IF_ERROR(Require(op.padding[0] < op.kernel[0] && op.padding[1] < op.kernel[1],
                               "padding", "smaller than kernel"));
    QP_ASSIGN_OR_RETURN(Shape output, Windows(op.kernel, PoolStride(op), op.padding, {1, 1}));
    return Signature{output};
  }

  Result SameShape() const {
    QP_RETURN_IF_ERROR(Takes(1));
    return Signature{x()};
  }

  Result Broadcasting() const {
    QP_RETURN_IF_ERROR(Takes(2));
    QP_ASSIGN_OR_RETURN(Shape output, Broadcast(x(), inputs_[1]));
    return Signature{output};
  }

  absl::Span<const Shape> inputs_;
};

}  // namespace

absl::StatusOr<Signature> SignatureOf(const Op& op, absl::Span<const Shape> inputs) {
  for (const Shape& shape : inputs) {
    if (std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 1; })) {
      return BadInput("its input ", ShapeText(shape), " is empty; every size must be 1 or more");
    }
    QP_RETURN_IF_ERROR(CheckSize(shape));
  }
  QP_ASSIGN_OR_RETURN(Signature signature, std::visit(Rules(inputs), op));
  QP_RETURN_IF_ERROR(CheckSize(signature.output));
  for (const VariableSpec& spec : signature.parameters) QP_RETURN_IF_ERROR(CheckSize(spec.shape));
  return signature;
}

absl::StatusOr<Shape> Broadcast(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t axis = 0; axis < shorter.size(); ++axis) {
    int64_t& size = result[result.size() - shorter.size() + axis];
    if (size != 1 && shorter[axis] != 1 && size != shorter[axis]) {
      return BadInput("the shapes ", ShapeText(a), " and ", ShapeText(b),
                      " do not broadcast; make each pair of sizes equal, or one of them 1");
    }
    size = std::max(size, shorter[axis]);
  }
  return result;
}

bool IsDifferentiable(const Op& op, int port) {
  if (std::holds_alternative<ops::Embedding>(op)) return port != 0;
  if (std::holds_alternative<ops::CrossEntropy>(op)) return port != 1;
  if (std::holds_alternative<ops::FoldNorm>(op)) return port != 2;
  return true;
}

}  // namespace qparity
