// How arithmetic on single elements is imported.
#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <numeric>
#include <utility>

#include "engine/onnx/importer.h"
#include "qparity/ops.h"

namespace qparity::onnx {
namespace {

using Result = absl::StatusOr<Value>;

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
  Constant result = Expanded(*a.constant, shape);
  const Constant other = Expanded(*b.constant, shape);
  for (int64_t i = 0; i < std::ssize(result.values); ++i) {
    const double value = apply(result.values[i], other.values[i]);
    if (a.type == Type::kInt64 && !std::isfinite(value)) return BadInput("it divides by zero");
    result.values[i] = a.type == Type::kInt64 ? std::trunc(value) : static_cast<float>(value);
  }
  return Value::Of(std::move(result), a.shape() == shape ? a.source : "");
}

// A parameter must stay one, so what is computed from it takes layers.
bool Folds(Call& call) {
  if (!call.IsConstant(0) || !call.IsConstant(1)) return false;
  const auto trains = [&](const Value& x) {
    return call.builder.Trains(x.qparams ? x.AsWeight() : x);
  };
  return !call.builder.training.wanted() || (!trains(call[0]) && !trains(call[1]));
}

// A fixed offset on a quantized constant moves its zero points, and the quantizer stays.
std::optional<Value> Shifted(Call& call, const Value& x, const Value& offset, double sign) {
  // Beyond this, float32 cannot tell a zero point's levels apart well enough.
  constexpr double kFarthest = 0x1p20;
  if (x.constant == nullptr || !x.qparams || x.type != Type::kFloat || offset.constant == nullptr ||
      offset.type != Type::kFloat ||
      Broadcast(x.shape(), offset.shape()).value_or(Shape{-1}) != x.shape() ||
      call.builder.Trains(offset)) {
    return std::nullopt;
  }
  const Constant steps = Expanded(*offset.constant, x.shape());
  const auto moved = [&](Constant constant) {
    for (size_t i = 0; i < constant.values.size(); ++i) {
      constant.values[i] = static_cast<float>(constant.values[i] + sign * steps.values[i]);
    }
    return constant;
  };
  ElementQparams each = ElementQparams::Of(*x.qparams, x.shape());
  for (size_t i = 0; i < steps.values.size(); ++i) {
    double& zero = each.zero_point.values[i];
    zero = static_cast<float>(zero - sign * steps.values[i] / each.scale.values[i]);
    if (!(std::abs(zero) <= kFarthest)) return std::nullopt;
  }
  Value y = x.With(moved(*x.constant));
  if (x.unrounded != nullptr) y.unrounded = std::make_shared<Constant>(moved(*x.unrounded));
  each.CompactInto(y.qparams.emplace(*x.qparams));
  return y;
}

// A quantized constant is a weight, whatever reads it.
absl::StatusOr<Value> Operand(const Call& call, size_t input) {
  QP_ASSIGN_OR_RETURN(const Value x, call.Float(input));
  return x.qparams && call.IsConstant(0) && call.IsConstant(1) ? x.AsWeight() : x;
}

Result Add(Call& call) {
  for (const size_t first : {0, 1}) {
    if (auto shifted = Shifted(call, call[first], call[1 - first], 1)) return *std::move(shifted);
  }
  if (Folds(call)) return Fold(call, std::plus());
  QP_ASSIGN_OR_RETURN(const Value a, Operand(call, 0));
  QP_ASSIGN_OR_RETURN(const Value b, Operand(call, 1));
  if (IsBiasFor(call, b, a)) return JoinBias(call, a, b);
  if (IsBiasFor(call, a, b)) return JoinBias(call, b, a);
  // A bias that cannot join its layer is a bias still.
  const auto beside = [](const Value& x, const Value& product) {
    return product.takes_bias && x.rank() == 1 ? x.AsWeight() : x;
  };
  return call.Add(ops::Add{}, {beside(a, b), beside(b, a)});
}

Result Sub(Call& call) {
  if (auto shifted = Shifted(call, call[0], call[1], -1)) return *std::move(shifted);
  if (Folds(call)) return Fold(call, std::minus());
  QP_ASSIGN_OR_RETURN(const Value a, Operand(call, 0));
  QP_ASSIGN_OR_RETURN(const Value b, Operand(call, 1));
  QP_ASSIGN_OR_RETURN(const Value negated, call.AddHelper(ops::Scale{-1}, {b}));
  return call.Add(ops::Add{}, {a, negated});
}

Result Product(Call& call, const Value& a, const Value& b) {
  const auto is_number_for = [&](const Value& factor, const Value& x) {
    return factor.constant != nullptr && factor.constant->values.size() == 1 &&
           factor.rank() <= x.rank() && !call.builder.Trains(factor);
  };
  if (is_number_for(b, a)) return call.Add(ops::Scale{b.constant->values[0]}, {a});
  if (is_number_for(a, b)) return call.Add(ops::Scale{a.constant->values[0]}, {b});
  return call.Add(ops::Multiply{}, {a, b});
}

Result Mul(Call& call) {
  if (Folds(call)) return Fold(call, std::multiplies());
  QP_ASSIGN_OR_RETURN(const Value a, Operand(call, 0));
  QP_ASSIGN_OR_RETURN(const Value b, Operand(call, 1));
  return Product(call, a, b);
}

Result Div(Call& call) {
  if (Folds(call)) return Fold(call, std::divides());
  QP_ASSIGN_OR_RETURN(const Value a, Operand(call, 0));
  QP_RETURN_IF_ERROR(call.Float(1).status());
  QP_ASSIGN_OR_RETURN(const Value b, call.Known(1));
  call.builder.TakeAsFixed(b);
  Constant reciprocal = *b.constant;
  for (double& value : reciprocal.values) value = 1 / value;
  return Product(call, a, Value::Of(std::move(reciprocal)));
}

// Attention works out its scale from a shape.
Result Sqrt(Call& call) {
  QP_RETURN_IF_ERROR(call.Float(0).status());
  QP_ASSIGN_OR_RETURN(const Value x, call.Known(0));
  call.builder.TakeAsFixed(x);
  Constant root = *x.constant;
  for (double& value : root.values) value = std::sqrt(static_cast<float>(value));
  return Value::Of(std::move(root));
}

}  // namespace

RuleTable ElementwiseRules() {
  return {{"Add", {Add, 2, 2}},
          {"Div", {Div, 2, 2}},
          {"Mul", {Mul, 2, 2}},
          {"Sqrt", {Sqrt}},
          {"Sub", {Sub, 2, 2}}};
}

}  // namespace qparity::onnx
