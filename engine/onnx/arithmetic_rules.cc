// How activations, norms, products and arithmetic are imported.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "engine/onnx/importer.h"
#include "engine/ops/signature.h"

namespace qparity::onnx {
namespace {

using Result = absl::StatusOr<Value>;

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
  if (x.constant != nullptr && x.type != Type::kFloat) {
    QP_RETURN_IF_ERROR(call.Known(0).status());
    Constant clipped = *x.constant;
    for (double& value : clipped.values) value = std::clamp(value, op.min, op.max);
    return Value::Of(std::move(clipped), x.source);
  }
  if (x.constant != nullptr || !x.qparams) return Unary(call, op);
  // Between a QuantizeLinear and its DequantizeLinear it narrows the range of levels.
  for (int64_t* end : {&x.qparams->lowest, &x.qparams->highest}) {
    *end = static_cast<int64_t>(
        std::clamp(std::clamp(static_cast<double>(*end), op.min, op.max), -0x1p20, 0x1p20));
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

Value Filled(int64_t size, double value) {
  return Value::Of({Type::kFloat, {size}, std::vector<double>(size, value)});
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

Result LayerNorm(Call& call) {
  call.Int("stash_type", 1);
  QP_ASSIGN_OR_RETURN(const Value x, call.Float(0));
  QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(call.Int("axis", -1), x.rank()));
  const auto flat = [&](const Value& vector) {
    const Shape shape = {ElementCount(vector.shape())};
    return call.Reshape(vector, {shape, shape});
  };
  QP_ASSIGN_OR_RETURN(const Value rows, call.Reshape(x, MergedFrom(x, axis)));
  QP_ASSIGN_OR_RETURN(const Value weight, flat(call[1]));
  QP_ASSIGN_OR_RETURN(const Value y,
                      call.AddWeighted(ops::LayerNorm{call.Get("epsilon", 1e-5)}, rows, weight));
  QP_ASSIGN_OR_RETURN(const Value bias, flat(call.Has(2) ? call[2] : Filled(weight.shape()[0], 0)));
  QP_RETURN_IF_ERROR(call.builder.Give(y, "bias", bias));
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

// Whether the constant has one number for each of the last axis's elements, and no more.
bool IsBiasFor(const Value& bias, const Value& y) {
  return bias.constant != nullptr && bias.rank() >= 1 && bias.rank() <= y.rank() &&
         bias.shape().back() == y.shape().back() && ElementCount(bias.shape()) == y.shape().back();
}

Result JoinBias(Call& call, Value y, const Value& bias) {
  std::get<ops::Linear>(call.builder.LayerGiving(y).op).bias = true;
  const Shape flat = {y.shape().back()};
  QP_ASSIGN_OR_RETURN(const Value vector, call.Reshape(bias, {flat, flat}));
  QP_RETURN_IF_ERROR(call.builder.Give(y, "bias", vector));
  y.takes_bias = false;
  return y;
}

// `weight` is [out, in].
Result Linear(Call& call, const Value& x, const Value& weight) {
  QP_ASSIGN_OR_RETURN(Value y, call.AddWeighted(ops::Linear{weight.shape()[0], false}, x, weight));
  y.takes_bias = true;
  return y;
}

Result MatMul(Call& call) {
  QP_ASSIGN_OR_RETURN(const Value a, call.Float(0));
  QP_ASSIGN_OR_RETURN(const Value b, call.Float(1));
  return IsMatrix(b) ? Linear(call, a, Transposed(b, {1, 0})) : call.Add(ops::MatMul{}, {a, b});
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
  QP_ASSIGN_OR_RETURN(a, turned(a, call.Int("transA", 0) != 0));
  QP_ASSIGN_OR_RETURN(b, turned(b, turn_b && !IsMatrix(b)));
  QP_ASSIGN_OR_RETURN(Value y, IsMatrix(b) ? Linear(call, a, turn_b ? b : Transposed(b, {1, 0}))
                                           : call.Add(ops::MatMul{}, {a, b}));
  QP_ASSIGN_OR_RETURN(y, scaled(y, call.Get("alpha", 1.0)));
  const double beta = call.Get("beta", 1.0);
  if (!call.Has(2)) return y;
  QP_ASSIGN_OR_RETURN(Value c, call.Float(2));
  QP_ASSIGN_OR_RETURN(c, scaled(c, beta));
  return y.takes_bias && IsBiasFor(c, y) ? JoinBias(call, y, c)
                                         : call.AddHelper(ops::Add{}, {y, c});
}

// Arithmetic on constants alone is done here, once. Most of it works out shapes.
Result Fold(Call& call, const std::function<double(double, double)>& apply) {
  QP_ASSIGN_OR_RETURN(const Value a, call.Known(0));
  QP_ASSIGN_OR_RETURN(const Value b, call.Known(1));
  if (a.type != Type::kInt64) QP_RETURN_IF_ERROR(call.Float(0).status());
  QP_ASSIGN_OR_RETURN(const Shape shape, Broadcast(a.shape(), b.shape()));
  const auto count =
      static_cast<double>(std::max(ElementCount(a.shape()), ElementCount(b.shape())));
  if (std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies()) >
      std::max(count, 0x1p24)) {
    return BadInput("it would make a constant of shape ", ShapeText(shape), "; store it instead");
  }
  if (a.constant->values.empty() || b.constant->values.empty())
    return BadInput("an input is empty");
  const auto at = [&](const Value& x, const Shape& place) {
    int64_t index = 0;
    for (int64_t axis = 0; axis < x.rank(); ++axis) {
      const int64_t size = x.shape()[axis];
      index = index * size + place[place.size() - x.rank() + axis] % size;
    }
    return x.constant->values[index];
  };
  Constant result = {a.type, shape, std::vector<double>(ElementCount(shape))};
  for (int64_t i = 0; i < std::ssize(result.values); ++i) {
    const Shape place = Coordinates(shape, i);
    const double value = apply(at(a, place), at(b, place));
    if (a.type == Type::kInt64 && !std::isfinite(value)) return BadInput("it divides by zero");
    result.values[i] = a.type == Type::kInt64 ? std::trunc(value) : static_cast<float>(value);
  }
  return Value::Of(std::move(result), a.shape() == shape ? a.source : "");
}

bool BothConstant(const Call& call) { return call.IsConstant(0) && call.IsConstant(1); }

bool IsScalarFor(const Value& factor, const Value& x) {
  return factor.constant != nullptr && factor.constant->values.size() == 1 &&
         factor.rank() <= x.rank();
}

Result Add(Call& call) {
  if (BothConstant(call)) return Fold(call, std::plus());
  QP_ASSIGN_OR_RETURN(const Value a, call.Float(0));
  QP_ASSIGN_OR_RETURN(const Value b, call.Float(1));
  if (a.takes_bias && IsBiasFor(b, a)) return JoinBias(call, a, b);
  if (b.takes_bias && IsBiasFor(a, b)) return JoinBias(call, b, a);
  return call.Add(ops::Add{}, {a, b});
}

Result Sub(Call& call) {
  if (BothConstant(call)) return Fold(call, std::minus());
  QP_ASSIGN_OR_RETURN(const Value a, call.Float(0));
  QP_ASSIGN_OR_RETURN(const Value b, call.Float(1));
  QP_ASSIGN_OR_RETURN(const Value negated, call.AddHelper(ops::Scale{-1}, {b}));
  return call.Add(ops::Add{}, {a, negated});
}

Result Product(Call& call, const Value& a, const Value& b) {
  if (IsScalarFor(b, a)) return call.Add(ops::Scale{b.constant->values[0]}, {a});
  if (IsScalarFor(a, b)) return call.Add(ops::Scale{a.constant->values[0]}, {b});
  return call.Add(ops::Multiply{}, {a, b});
}

Result Mul(Call& call) {
  if (BothConstant(call)) return Fold(call, std::multiplies());
  QP_ASSIGN_OR_RETURN(const Value a, call.Float(0));
  QP_ASSIGN_OR_RETURN(const Value b, call.Float(1));
  return Product(call, a, b);
}

Result Div(Call& call) {
  if (BothConstant(call)) return Fold(call, std::divides());
  QP_ASSIGN_OR_RETURN(const Value a, call.Float(0));
  QP_RETURN_IF_ERROR(call.Float(1).status());
  QP_ASSIGN_OR_RETURN(const Value b, call.Known(1));
  Constant reciprocal = *b.constant;
  for (double& value : reciprocal.values) value = 1 / value;
  return Product(call, a, Value::Of(std::move(reciprocal)));
}

// Attention works out its scale from a shape.
Result Sqrt(Call& call) {
  QP_RETURN_IF_ERROR(call.Float(0).status());
  QP_ASSIGN_OR_RETURN(const Value x, call.Known(0));
  Constant root = *x.constant;
  for (double& value : root.values) value = std::sqrt(static_cast<float>(value));
  return Value::Of(std::move(root));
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

RuleTable ArithmeticRules() {
  return {{"Add", {Add, 2, 2}},
          {"BatchNormalization", {BatchNorm, 5, 5}},
          {"Clip", {Clip, 1, 3}},
          {"Div", {Div, 2, 2}},
          {"Dropout", {Dropout, 1, 3}},
          {"Gelu", {Gelu}},
          {"Gemm", {Gemm, 2, 3}},
          {"GlobalAveragePool", {GlobalAveragePool}},
          {"HardSwish", {Simply<ops::HardSwish>}},
          {"LayerNormalization", {LayerNorm, 2, 3}},
          {"LeakyRelu", {LeakyRelu}},
          {"MatMul", {MatMul, 2, 2}},
          {"Mul", {Mul, 2, 2}},
          {"ReduceMean", {ReduceMean, 1, 2}},
          {"Relu", {Simply<ops::Relu>}},
          {"Sigmoid", {Simply<ops::Sigmoid>}},
          {"Softmax", {Softmax}},
          {"SoftmaxCrossEntropyLoss", {CrossEntropy, 2, 3}},
          {"Sqrt", {Sqrt}},
          {"Sub", {Sub, 2, 2}},
          {"Tanh", {Simply<ops::Tanh>}}};
}

}  // namespace qparity::onnx
