// How activations, norms, means, products of matrices and the loss are imported.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "engine/onnx/importer.h"
#include "qparity/ops.h"

namespace qparity::onnx {
namespace {

using Result = absl::StatusOr<Value>;

// A file of a few bytes must not fill memory with a norm's ones and zeros.
constexpr int64_t kWidestNorm = int64_t{1} << 24;

constexpr char kTrainingMode[] =
    "training mode: it was exported to train whatever the step; export the model in eval mode";

Result Unary(Call& call, const Op& op) {
  QP_ASSIGN_OR_RETURN(const Value x, call.Float(0));
  return call.Add(op, {x});
}

template <typename Plain>
Result Simply(Call& call) {
  return Unary(call, Plain{});
}

Result LeakyRelu(Call& call) {
  return Unary(call, ops::LeakyRelu{call.Get("alpha", double{0.01F})});
}

Result Gelu(Call& call) {
  const auto form = call.Get<std::string>("approximate", "none");
  if (form != "none" && form != "tanh") return BadInput("attribute: its approximate is unknown");
  return Unary(call, ops::Gelu{form == "tanh"});
}

Result Clip(Call& call) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  ops::Clip op = {call.Get("min", -kLargest), call.Get("max", kLargest)};
  if (call.Has(1)) {
    QP_ASSIGN_OR_RETURN(op.min, call.Number(1));
  }
  if (call.Has(2)) {
    QP_ASSIGN_OR_RETURN(op.max, call.Number(2));
  }
  op = {std::max(op.min, -kLargest), std::min(op.max, kLargest)};
  if (!(op.min <= op.max)) return BadInput("its min is above its max");
  Value x = call[0];
  if (x.type == Type::kFloat || (x.constant == nullptr && !x.qparams)) return Unary(call, op);
  if (x.constant != nullptr) {
    QP_RETURN_IF_ERROR(call.Known(0).status());
    auto clipped = std::make_shared<Constant>(*x.constant);
    for (double& value : clipped->values) value = std::clamp(value, op.min, op.max);
    x.constant = std::move(clipped);
  }
  // On the way to a DequantizeLinear it narrows the range of levels.
  if (!x.clipped_to) x.clipped_to = RangeOf(x.type);
  if (!x.clipped_to) return x;
  for (int64_t& end : *x.clipped_to) {
    end = static_cast<int64_t>(
        std::clamp(std::clamp(static_cast<double>(end), op.min, op.max), -0x1p20, 0x1p20));
  }
  return x;
}

// Before opset 7, an op trains unless it is told not to.
bool TrainsByDefault(Call& call) { return call.opset < 7 && call.Int("is_test", 0) == 0; }

Result Dropout(Call& call) {
  ops::Dropout op = {call.Get("ratio", 0.5)};
  call.Int("seed", 0);
  if (call.Has(1)) {
    QP_ASSIGN_OR_RETURN(op.rate, call.Number(1));
  }
  QP_ASSIGN_OR_RETURN(const double training, call.Has(2) ? call.Number(2) : 0.0);
  if ((TrainsByDefault(call) || training != 0) && op.rate != 0) return BadInput(kTrainingMode);
  return Unary(call, op);
}

// The axes from `axis` on, made one.
Shapes MergedFrom(const Value& x, int64_t axis) {
  Shapes merged = x.shapes;
  for (Shape& shape : merged) {
    const int64_t size = ElementCount(Shape(shape.begin() + axis, shape.end()));
    shape.resize(axis);
    shape.push_back(size);
  }
  return merged;
}

Result Softmax(Call& call) {
  QP_ASSIGN_OR_RETURN(const Value x, call.Float(0));
  const bool old = call.opset < 13;
  QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(call.Int("axis", old ? 1 : -1), x.rank()));
  QP_ASSIGN_OR_RETURN(const Value rows, call.Reshape(x, old ? MergedFrom(x, axis) : x.shapes));
  QP_ASSIGN_OR_RETURN(const Value y, call.Add(ops::Softmax{axis}, {rows}));
  return call.Reshape(y, x.shapes);
}

Result BatchNorm(Call& call) {
  // Before opset 14, it is the outputs for the statistics that say so.
  const bool trains = call.opset < 14 ? call.output_count() > 1 || TrainsByDefault(call)
                                      : call.Int("training_mode", 0) != 0;
  if (trains) return BadInput(kTrainingMode);
  call.Int("spatial", 1);
  QP_ASSIGN_OR_RETURN(const Value x, call.Float(0));
  const ops::BatchNorm op = {call.Get("epsilon", 1e-5), 1 - call.Get("momentum", 0.9)};
  QP_ASSIGN_OR_RETURN(Value y, call.AddWeighted(op, x, call[1]));
  QP_RETURN_IF_ERROR(call.builder.Give(y, "bias", call[2]));
  QP_RETURN_IF_ERROR(call.builder.Give(y, "running_mean", call[3]));
  QP_RETURN_IF_ERROR(call.builder.Give(y, "running_var", call[4]));
  return y;
}

// Whether the constant has one number for each place on x's axes from `axis` on, and no more.
bool Spans(const Value& vector, const Value& x, int64_t axis) {
  if (vector.constant == nullptr || vector.rank() > x.rank()) return false;
  Shape own = vector.shape();
  own.insert(own.begin(), x.rank() - vector.rank(), 1);
  Shape wanted = x.shape();
  std::fill_n(wanted.begin(), axis, 1);
  return own == wanted;
}

// The engines' layer norm has a weight and a bias along its axes, and trains both or neither.
// Any other is a frozen one that does nothing but normalize, a product and a sum.
Result LayerNormInParts(Call& call, const Value& x, const Value& normalized,
                        const std::optional<Value>& bias) {
  const auto operand = [&](const Value& value, const char* role) -> Result {
    if (value.constant == nullptr) return value;
    return call.builder.AddParameter(value.AsWeight(),
                                     value.source.empty() ? call.name + role : "");
  };
  QP_ASSIGN_OR_RETURN(Value y, call.Reshape(normalized, x.shapes));
  QP_ASSIGN_OR_RETURN(const Value scale, operand(call[1], ".weight"));
  QP_ASSIGN_OR_RETURN(y, bias ? call.AddHelper(ops::Multiply{}, {y, scale})
                              : call.Add(ops::Multiply{}, {y, scale}));
  if (bias) {
    QP_ASSIGN_OR_RETURN(const Value shift, operand(*bias, ".bias"));
    QP_ASSIGN_OR_RETURN(y, call.Add(ops::Add{}, {y, shift}));
  }
  if (y.shapes == x.shapes) return y;
  return BadInput("its scale and its bias must broadcast to its input, ", ShapeText(x.shape()));
}

Result LayerNorm(Call& call) {
  call.Int("stash_type", 1);
  QP_ASSIGN_OR_RETURN(const Value x, call.Float(0));
  QP_ASSIGN_OR_RETURN(const Value scale, call.Float(1));
  if (call.Has(2)) QP_RETURN_IF_ERROR(call.Float(2).status());
  QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(call.Int("axis", -1), x.rank()));
  const ops::LayerNorm op = {call.Get("epsilon", 1e-5)};
  QP_ASSIGN_OR_RETURN(const Value rows, call.Reshape(x, MergedFrom(x, axis)));
  const Shape size = {rows.shape().back()};
  if (size[0] > kWidestNorm) return BadInput("it normalizes over ", kWidestNorm, " values at once");
  const std::optional<Value> bias = call.Bias(size[0]);
  const bool bias_trains = bias && call.builder.Trains(*bias);
  if (!Spans(scale, x, axis) || (bias && (!Spans(*bias, x, axis) || bias->qparams)) ||
      call.builder.Trains(scale.AsWeight()) != bias_trains) {
    call.name = call.builder.OwnerOf(scale).value_or(call.name);
    QP_ASSIGN_OR_RETURN(const Value normalized, call.AddHelper(op, {rows}));
    QP_RETURN_IF_ERROR(call.builder.Give(normalized, "weight", Filled(size[0], 1)));
    QP_RETURN_IF_ERROR(call.builder.Give(normalized, "bias", Filled(size[0], 0)));
    return LayerNormInParts(call, x, normalized, bias);
  }
  QP_ASSIGN_OR_RETURN(const Value weight, call.Reshape(scale, {size, size}));
  QP_ASSIGN_OR_RETURN(const Value y, call.AddWeighted(op, rows, weight));
  QP_ASSIGN_OR_RETURN(const Value shift,
                      call.Reshape(bias ? *bias : Filled(size[0], 0), {size, size}));
  QP_RETURN_IF_ERROR(call.builder.Give(y, "bias", shift));
  return call.Reshape(y, x.shapes);
}

// Any mean is a global pool, once the axes to reduce come last.
Result Mean(Call& call, const Ints& axes, bool keep) {
  QP_ASSIGN_OR_RETURN(Value x, call.Float(0));
  std::vector<bool> reduced(x.rank());
  for (const int64_t each : axes) {
    QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(each, x.rank()));
    reduced[axis] = true;
  }
  Shapes result;
  Shapes planes = {Shape(4, 1), Shape(4, 1)};
  for (const int which : {0, 1}) {
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const int64_t size = x.shapes[which][axis];
      if (keep || !reduced[axis]) result[which].push_back(reduced[axis] ? 1 : size);
      planes[which][reduced[axis] ? 3 : 0] *= size;
    }
  }
  Ints order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(), [&](int64_t axis) { return !reduced[axis]; });
  if (!std::is_sorted(order.begin(), order.end())) {
    QP_ASSIGN_OR_RETURN(x, call.AddHelper(ops::Transpose{order}, {x}));
  }
  if (reduced != std::vector{false, false, true, true}) {
    QP_ASSIGN_OR_RETURN(x, call.Reshape(x, planes));
  }
  QP_ASSIGN_OR_RETURN(const Value y, call.Add(ops::GlobalAvgPool{}, {x}));
  return call.Reshape(y, result);
}

Ints AxesFrom(int64_t first, int64_t rank) {
  Ints axes;
  for (int64_t axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

Result GlobalAveragePool(Call& call) { return Mean(call, AxesFrom(2, call[0].rank()), true); }

Result ReduceMean(Call& call) {
  QP_ASSIGN_OR_RETURN(Ints axes, call.Whole("axes", 1));
  const bool empty_means_none = call.Int("noop_with_empty_axes", 0) != 0;
  if (axes.empty() && !empty_means_none) axes = AxesFrom(0, call[0].rank());
  return Mean(call, axes, call.Int("keepdims", 1) != 0);
}

bool IsMatrix(const Value& value) { return value.constant != nullptr && value.rank() == 2; }

// `matrix` is [out, in], or with `turn` [in, out].
Result Linear(Call& call, const Value& x, const Value& matrix, bool turn) {
  QP_ASSIGN_OR_RETURN(const Value weight, turn ? Transposed(matrix, {1, 0}) : matrix);
  QP_ASSIGN_OR_RETURN(Value y, call.AddWeighted(ops::Linear{weight.shape()[0], false}, x, weight));
  y.takes_bias = true;
  return y;
}

Result MatMul(Call& call) {
  QP_ASSIGN_OR_RETURN(const Value a, call.Float(0));
  QP_ASSIGN_OR_RETURN(const Value b, call.Float(1));
  if (IsMatrix(b)) return Linear(call, a, b, /*turn=*/true);
  return call.Add(ops::MatMul{}, {a.AsWeight(), b.AsWeight()});
}

Result Gemm(Call& call) {
  QP_ASSIGN_OR_RETURN(Value a, call.Float(0));
  QP_ASSIGN_OR_RETURN(Value b, call.Float(1));
  if (a.rank() != 2 || b.rank() != 2) return BadInput("rank: both its factors must be matrices");
  const auto turned = [&](const Value& x, bool turn) -> Result {
    return turn ? call.AddHelper(ops::Transpose{{1, 0}}, {x}) : x;
  };
  const auto scaled = [&](const Value& x, double factor) -> Result {
    return factor != 1 ? call.AddHelper(ops::Scale{factor}, {x}) : x;
  };
  const bool turn_b = call.Int("transB", 0) != 0;
  QP_ASSIGN_OR_RETURN(a, turned(a.AsWeight(), call.Int("transA", 0) != 0));
  QP_ASSIGN_OR_RETURN(b, turned(b, turn_b && !IsMatrix(b)));
  QP_ASSIGN_OR_RETURN(Value y,
                      IsMatrix(b) ? Linear(call, a, b, !turn_b) : call.Add(ops::MatMul{}, {a, b}));
  QP_ASSIGN_OR_RETURN(y, scaled(y, call.Get("alpha", 1.0)));
  const double beta = call.Get("beta", 1.0);
  if (call.Has(2)) QP_RETURN_IF_ERROR(call.Float(2).status());
  const std::optional<Value> bias = call.Bias(y.shape().back());
  if (!bias || beta == 0) return y;
  QP_ASSIGN_OR_RETURN(const Value c, scaled(*bias, beta));
  return IsBiasFor(call, c, y) ? JoinBias(call, y, c) : call.AddHelper(ops::Add{}, {y, c});
}

Result CrossEntropy(Call& call) {
  QP_ASSIGN_OR_RETURN(Value scores, call.Float(0));
  if (scores.rank() < 2) return BadInput("rank: its scores must have 2 axes or more");
  // A label that is no class stops the step, so such an ignore_index can pass.
  const int64_t ignored = call.Int("ignore_index", -1);
  if (call.Get<std::string>("reduction", "mean") != "mean" || call.Has(2) ||
      (ignored >= 0 && ignored < scores.shape()[1])) {
    return BadInput("attribute: the engines' cross-entropy is a plain mean, without weights or an ",
                    "ignored class");
  }
  if (scores.rank() > 2) {
    Ints order = AxesFrom(0, scores.rank());
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
    QP_ASSIGN_OR_RETURN(scores, call.AddHelper(ops::Transpose{order}, {scores}));
  }
  return call.Add(ops::CrossEntropy{}, {scores, call[1]});
}

}  // namespace

bool IsBiasFor(Call& call, const Value& bias, const Value& y) {
  return y.takes_bias && bias.rank() >= 1 && Spans(bias, y, y.rank() - 1) && !bias.qparams &&
         call.builder.Trains(bias.AsWeight()) == call.builder.LayerGiving(y).trainable;
}

Result JoinBias(Call& call, Value y, const Value& bias) {
  std::get<ops::Linear>(call.builder.LayerGiving(y).op).bias = true;
  const Shape flat = {y.shape().back()};
  QP_ASSIGN_OR_RETURN(const Value vector, call.Reshape(bias, {flat, flat}));
  QP_RETURN_IF_ERROR(call.builder.Give(y, "bias", vector));
  y.takes_bias = false;
  return y;
}

RuleTable ArithmeticRules() {
  return {{"BatchNormalization", {BatchNorm, 5, 5}},
          {"Clip", {Clip, 1, 3}},
          {"Dropout", {Dropout, 1, 3}},
          {"Gelu", {Gelu}},
          {"Gemm", {Gemm, 2, 3}},
          {"GlobalAveragePool", {GlobalAveragePool}},
          {"HardSwish", {Simply<ops::HardSwish>}},
          {"LayerNormalization", {LayerNorm, 2, 3}},
          {"LeakyRelu", {LeakyRelu}},
          {"MatMul", {MatMul, 2, 2}},
          {"ReduceMean", {ReduceMean, 1, 2}},
          {"Relu", {Simply<ops::Relu>}},
          {"Sigmoid", {Simply<ops::Sigmoid>}},
          {"Softmax", {Softmax}},
          {"SoftmaxCrossEntropyLoss", {CrossEntropy, 2, 3}},
          {"Tanh", {Simply<ops::Tanh>}}};
}

}  // namespace qparity::onnx
