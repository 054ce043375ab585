#include "static/lower/lower_op.h"

#include <cmath>
#include <numbers>

#include "qparity/core.h"

namespace qparity::compiled {
namespace {

Shape Collapsed(Shape shape, int64_t axis) {
  shape[axis] = 1;
  return shape;
}

class OpLowering {
 public:
  using Result = absl::StatusOr<Sym>;

  OpLowering(Builder& builder, const Node& node, const std::vector<Sym>& inputs, const Shape& shape,
             std::vector<Sym>& buffers)
      : builder_(builder), node_(node), inputs_(inputs), shape_(shape), buffers_(buffers) {}

  Result operator()(const ops::Conv2d& op) { return Convolve(op, prim::Conv::Gives::kOutput); }
  Result operator()(const ops::ConvTranspose2d& op) {
    return Convolve(op, prim::Conv::Gives::kInput);
  }
  Result operator()(const ops::Linear& op) {
    const Sym product =
        builder_.Emit(prim::MatMul{.transpose_b = true, .flat = true}, {x(), inputs_[1]}, shape_);
    return op.bias ? product + inputs_[2] : product;
  }
  Result operator()(const ops::MatMul& /*op*/) { return Emit(prim::MatMul{}); }

  Result operator()(const ops::Embedding& op) {
    builder_.EmitMany(prim::CheckIndices{op.count, "id"}, {x()}, {});
    return builder_.Emit(prim::Gather{}, {inputs_[1], x()}, shape_);
  }
  Result operator()(const ops::Parameter& /*op*/) { return x(); }

  Result operator()(const ops::BatchNorm& op) {
    if (mode() == Mode::kEval) {
      for (size_t i = 0; i < buffers_.size(); ++i) Update(i, buffers_[i]);
      const Sym centered = x() - PerChannel(buffers_[0]);
      return ScaleChannels(centered, PerChannel(buffers_[1]), op.eps);
    }
    const int64_t count = ElementCount(shape_) / shape_[1];
    if (count == 1) {
      return BadInput("batch norm cannot train on ", ShapeText(shape_),
                      ", which has one value per channel; use a larger batch, or keep the layer "
                      "in eval mode");
    }
    const Sym mean = MeanTo(x(), ChannelShape());
    const Sym centered = x() - mean;
    const Sym squares = SumTo(centered * centered, ChannelShape());
    MoveTowards(0, mean, op.momentum);
    MoveTowards(1, squares / static_cast<double>(count - 1), op.momentum);
    return ScaleChannels(centered, squares / static_cast<double>(count), op.eps);
  }

  Result operator()(const ops::LayerNorm& op) {
    const Shape rows = Collapsed(shape_, std::ssize(shape_) - 1);
    const Sym centered = x() - MeanTo(x(), rows);
    const Sym variance = MeanTo(centered * centered, rows);
    return centered * (1 / Sqrt(variance + op.eps)) * inputs_[1] + inputs_[2];
  }

  Result operator()(const ops::Relu& /*op*/) { return Apply(Function::kRelu, {x()}); }
  Result operator()(const ops::LeakyRelu& op) {
    return Apply(Function::kLeakyRelu, {x(), op.slope});
  }
  Result operator()(const ops::Clip& op) { return Apply(Function::kClip, {x(), op.min, op.max}); }
  Result operator()(const ops::HardSwish& /*op*/) { return Apply(Function::kHardSwish, {x()}); }
  Result operator()(const ops::Sigmoid& /*op*/) { return Apply(Function::kSigmoid, {x()}); }
  Result operator()(const ops::Tanh& /*op*/) { return Apply(Function::kTanh, {x()}); }

  Result operator()(const ops::Gelu& op) {
    const Sym half = x() * 0.5;
    if (!op.approximate) return half * (Apply(Function::kErf, {x() * std::sqrt(0.5)}) + 1);
    const Sym inner = (x() * x() * x() * 0.044715 + x()) * std::sqrt(2 / std::numbers::pi);
    return half * (Apply(Function::kTanh, {inner}) + 1);
  }

  Result operator()(const ops::Softmax& op) {
    const int64_t axis = FromStart(op.axis, shape_.size());
    const Sym powers = Exp(BelowMax(axis));
    return powers / SumTo(powers, Collapsed(shape_, axis));
  }

  Result operator()(const ops::Dropout& op) {
    if (mode() == Mode::kEval) return x();
    const Sym kept = builder_.Emit(prim::DropoutMask{node_.name, op.rate}, {}, shape_);
    return Apply(Function::kSelect, {kept, x() * (1 / (1 - op.rate)), 0});
  }

  Result operator()(const ops::MaxPool2d& op) { return Pool(op, prim::Pooling::Kind::kMax); }
  Result operator()(const ops::AvgPool2d& op) {
    return Pool(op, op.count_padding ? prim::Pooling::Kind::kAverage
                                     : prim::Pooling::Kind::kAverageWithoutPadding);
  }
  Result operator()(const ops::GlobalAvgPool& /*op*/) { return MeanTo(x(), shape_); }

  Result operator()(const ops::Add& /*op*/) { return x() + inputs_[1]; }
  Result operator()(const ops::Multiply& /*op*/) { return x() * inputs_[1]; }
  Result operator()(const ops::Scale& op) { return x() * op.factor; }

  Result operator()(const ops::Concat& op) {
    return Emit(prim::Concat{FromStart(op.axis, shape_.size())});
  }
  Result operator()(const ops::Identity& /*op*/) { return x(); }
  Result operator()(const ops::Flatten& /*op*/) { return Reshape(x(), shape_); }
  Result operator()(const ops::Reshape& /*op*/) { return Reshape(x(), shape_); }
  Result operator()(const ops::Transpose& op) {
    return Emit(prim::Permute{Shape(op.order.begin(), op.order.end())});
  }

  Result operator()(const ops::CrossEntropy& /*op*/) {
    const Shape scores = x().shape();
    const int64_t axis = std::ssize(scores) - 1;
    const Shape rows = Collapsed(scores, axis);
    const Sym labels = inputs_[1];
    builder_.EmitMany(prim::CheckIndices{scores.back(), "label"}, {labels}, {});
    const Sym shifted = BelowMax(axis);
    const Sym chosen = builder_.Emit(prim::Gather{.within_rows = true}, {shifted, labels}, rows);
    return MeanTo(Apply(Function::kLog, {SumTo(Exp(shifted), rows)}) - chosen, shape_);
  }

  Result operator()(const ops::MeanSquaredError& /*op*/) {
    const Sym error = x() - inputs_[1];
    return MeanTo(error * error, shape_);
  }

  Result operator()(const ops::Quantize& op) {
    const prim::QuantizerUse use{op.quantizer, op.role, mode(), static_cast<int>(buffers_.size()),
                                 static_cast<int>(inputs_.size()) - 1};
    const auto operands = [&] {
      std::vector<Sym> all = inputs_;
      all.insert(all.begin() + 1, buffers_.begin(), buffers_.end());
      return all;
    };
    if (!buffers_.empty()) {
      std::vector<Shape> shapes;
      for (const Sym& buffer : buffers_) shapes.push_back(buffer.shape());
      buffers_ = builder_.EmitMany(prim::Observe{use}, operands(), shapes);
      for (size_t i = 0; i < buffers_.size(); ++i) {
        builder_.program().values[buffers_[i].id].key = node_.BufferRecord(i);
      }
    }
    return builder_.Emit(prim::Quantize{use}, operands(), shape_);
  }

  Result operator()(const ops::Hook& op) {
    QP_RETURN_IF_ERROR(op.hook->CheckRunnable());
    const std::vector<Sym> outputs = builder_.EmitMany(
        prim::CallHook{{op.hook, node_.name, mode()}}, {x(), buffers_[0]}, {Shape{}, shape_});
    buffers_[0] = outputs[0];
    builder_.program().values[buffers_[0].id].key = node_.BufferRecord(0);
    return outputs[1];
  }

  Result operator()(const ops::FoldNorm& op) {
    Shape column(shape_.size() - op.channel_axis(), 1);
    column[0] = shape_[op.channel_axis()];
    const Sym factor = Reshape(inputs_[1] / Sqrt(inputs_[2] + op.eps), column);
    if (!op.undo) return x() * factor;
    const Sym unscaled = x() / factor;
    return inputs_.size() > 3 ? unscaled + Reshape(inputs_[3], column) : unscaled;
  }

 private:
  Sym x() const { return inputs_[0]; }
  Mode mode() const { return node_.mode.value_or(builder_.program().mode); }
  Sym Emit(Primitive op) { return builder_.Emit(std::move(op), inputs_, shape_); }

  // [C, 1, ...], which broadcasts along the output's channel axis.
  Shape ChannelShape() const {
    Shape shape(shape_.size() - 1, 1);
    shape[0] = shape_[1];
    return shape;
  }
  Sym PerChannel(Sym vector) const { return Reshape(vector, ChannelShape()); }

  template <typename Convolution>
  Sym Convolve(const Convolution& op, prim::Conv::Gives gives) {
    const prim::Conv conv{gives, {op.stride, op.padding, op.dilation, op.groups}};
    const Sym product = builder_.Emit(conv, {x(), inputs_[1]}, shape_);
    return op.bias ? product + PerChannel(inputs_[2]) : product;
  }

  template <typename Pooling>
  Sym Pool(const Pooling& op, prim::Pooling::Kind kind) {
    return Emit(prim::Pool{{kind, {op.kernel, PoolStride(op), op.padding}}});
  }

  void Update(size_t buffer, Sym value) {
    buffers_[buffer] = builder_.Name(value, node_.BufferRecord(buffer));
  }

  void MoveTowards(size_t buffer, Sym target, double momentum) {
    const Sym pull = Reshape(target, buffers_[buffer].shape()) * momentum;
    Update(buffer, buffers_[buffer] * (1 - momentum) + pull);
  }

  Sym ScaleChannels(Sym centered, Sym variance, double eps) const {
    const Sym deviation = Sqrt(variance + eps);
    const Sym scaled = centered * (PerChannel(inputs_[1]) / deviation);
    return scaled + PerChannel(inputs_[2]);
  }

  // Shifts x so that no power of it overflows.
  Sym BelowMax(int64_t axis) {
    return x() - builder_.Emit(prim::Max{axis}, {x()}, Collapsed(x().shape(), axis));
  }

  Builder& builder_;
  const Node& node_;
  const std::vector<Sym>& inputs_;
  const Shape& shape_;
  std::vector<Sym>& buffers_;
};

}  // namespace

absl::StatusOr<Sym> LowerOp(Builder& builder, const Node& node, const std::vector<Sym>& inputs,
                            const Shape& shape, std::vector<Sym>& buffers) {
  return std::visit(OpLowering(builder, node, inputs, shape, buffers), node.op);
}

}  // namespace qparity::compiled
