#include <numbers>

#include "eager/ops/math.h"
#include "eager/ops/rules.h"
#include "engine/kernels/elementwise.h"
#include "qparity/core.h"

namespace qparity::eager {
namespace {

using kernels::Select;

// The closure dx[i] = rule(dy[i], saved[i]...).
template <typename Rule, typename... Saved>
BackwardFunction Pointwise(Rule rule, const Saved&... saved) {
  return [rule, saved...](Value dy, Gradients& out) {
    Update(dy, rule, saved...);
    out[0] = std::move(dy);
  };
}

Value Through(void (*kernel)(const float*, float*, int64_t), const Value& x) {
  Value y = Value::Uninitialized(x.shape());
  kernel(x.data(), y.Mutable().data, x.size());
  return y;
}

float Clamp(float x, float low, float high) {
  return Select(x < low, low, Select(x > high, high, x));
}

Result ExactGelu(const Value& x) {
  constexpr float kInverseRoot2 = std::numbers::sqrt2_v<float> / 2;
  constexpr auto kPeakDensity = static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  Value below = Through(kernels::Erf, Map([](float v) { return v * kInverseRoot2; }, x));
  Update(below, [](float erf) { return 0.5F * (1 + erf); });
  auto backward = [x, below](Value dy, Gradients& out) {
    const Value bell = Through(kernels::Exp, Map([](float v) { return -0.5F * v * v; }, x));
    Update(
        dy, [](float d, float v, float p, float e) { return d * (p + v * (kPeakDensity * e)); }, x,
        below, bell);
    out[0] = std::move(dy);
  };
  return {Map([](float v, float p) { return v * p; }, x, below), backward};
}

Result ApproximateGelu(const Value& x) {
  constexpr auto kSlope = static_cast<float>(std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  constexpr float kCubic = 0.044715F;
  const Value tanh =
      Through(kernels::Tanh, Map([](float v) { return kSlope * (v + kCubic * v * v * v); }, x));
  const auto rule = [](float dy, float v, float t) {
    const float inner_slope = kSlope * (1 + 3 * kCubic * v * v);
    return dy * (0.5F * (1 + t) + 0.5F * v * (1 - t * t) * inner_slope);
  };
  return {Map([](float v, float t) { return 0.5F * v * (1 + t); }, x, tanh),
          Pointwise(rule, x, tanh)};
}

}  // namespace

Outcome Forward(const ops::Relu& /*op*/, const Invocation& in) {
  const Value y = Map([](float x) { return Select(x <= 0, 0, x); }, in[0]);
  return Result{y, Pointwise([](float dy, float out) { return Select(out > 0, dy, 0); }, y)};
}

Outcome Forward(const ops::LeakyRelu& op, const Invocation& in) {
  const auto leak = [slope = static_cast<float>(op.slope)](float value, float sign) {
    return Select(sign > 0, value, value * slope);
  };
  const Value y = Map(leak, in[0], in[0]);
  return Result{y, Pointwise(leak, y)};
}

Outcome Forward(const ops::Clip& op, const Invocation& in) {
  const auto low = static_cast<float>(op.min);
  const auto high = static_cast<float>(op.max);
  const Value y = Map([=](float x) { return Clamp(x, low, high); }, in[0]);
  const auto rule = [=](float dy, float out) { return Select((low < out) & (out < high), dy, 0); };
  return Result{y, Pointwise(rule, y)};
}

Outcome Forward(const ops::HardSwish& /*op*/, const Invocation& in) {
  const auto rule = [](float dy, float x) {
    return Select(x <= -3, 0, Select(x >= 3, dy, dy * (x / 3 + 0.5F)));
  };
  return Result{Map([](float x) { return x * Clamp(x + 3, 0, 6) / 6; }, in[0]),
                Pointwise(rule, in[0])};
}

Outcome Forward(const ops::Sigmoid& /*op*/, const Invocation& in) {
  const Value y = Through(kernels::Sigmoid, in[0]);
  return Result{y, Pointwise([](float dy, float out) { return dy * (1 - out) * out; }, y)};
}

Outcome Forward(const ops::Tanh& /*op*/, const Invocation& in) {
  const Value y = Through(kernels::Tanh, in[0]);
  return Result{y, Pointwise([](float dy, float out) { return dy * (1 - out * out); }, y)};
}

Outcome Forward(const ops::Gelu& op, const Invocation& in) {
  return op.approximate ? ApproximateGelu(in[0]) : ExactGelu(in[0]);
}

Outcome Forward(const ops::Dropout& op, const Invocation& in) {
  const StepContext context = in.context();
  if (!context.training()) return Forward(ops::Identity{}, in);
  const RandomStream stream(context.seed, in.name(), context.step);
  Value draws = in.NewOutput();
  int64_t index = 0;
  for (float& draw : draws.Mutable()) draw = stream.Uniform(index++);
  const auto drop = [rate = static_cast<float>(op.rate),
                     gain = static_cast<float>(1 / (1 - op.rate))](float value, float draw) {
    return Select(draw >= rate, value * gain, 0);
  };
  return Result{Map(drop, in[0], draws), Pointwise(drop, draws)};
}

}  // namespace qparity::eager
