#include <numbers>

#include "compare/oracles/ops/indexing.h"
#include "compare/oracles/ops/rules.h"
#include "qparity/core.h"

namespace qparity::referee {
namespace {

// From y = forward(x) and dx = backward(x, dy) for one element.
template <typename Forward, typename Backward>
Rule Unary(const Call& call, Forward forward, Backward backward) {
  const Array& x = call.x();
  return {[&x, forward] { return Tabulate(x.shape, [&](int64_t i) { return forward(x[i]); }); },
          [&x, backward](const Array& dy, int /*port*/) {
            return Tabulate(x.shape, [&](int64_t i) { return backward(x[i], dy[i]); });
          }};
}

// An op that is its own adjoint: `map(i, x)` multiplies element i by a number of its own.
template <typename Map>
Rule Diagonal(const Call& call, Map map) {
  const auto apply = [map](const Array& x) {
    return Tabulate(x.shape, [&](int64_t i) { return map(i, x[i]); });
  };
  return {[&call, apply] { return apply(call.x()); },
          [apply](const Array& dy, int /*port*/) { return apply(dy); }};
}

template <typename Combine>
Expected Broadcasting(const Call& call, Combine combine) {
  const Array& a = call.inputs[0];
  const Array& b = call.inputs[1];
  const Sources from_a = BroadcastSources(a.shape, call.output);
  const Sources from_b = BroadcastSources(b.shape, call.output);
  return Tabulate(call.output, [&](int64_t i) { return combine(a[from_a[i]], b[from_b[i]]); });
}

// The adjoint of broadcasting input `port` to the output's shape.
template <typename Term>
Expected Unbroadcast(const Call& call, int port, Term term) {
  const Shape& shape = call.inputs[port].shape;
  if (shape == call.output) return Tabulate(shape, term);
  return SumInto(shape, BroadcastSources(shape, call.output), term);
}

// A library function, or a sum and a division around exp, which may overflow and give 0.
Bounded Logistic(Bounded x) {
  const double y = 1 / (1 + std::exp(-x.value));
  return Rounded(Library(x, y, y * (1 - y)), 3);
}

// GELU is x times a gate. In the left tail `1 + erf` and `1 + tanh` cancel, and the bound keeps
// the error that the function had near -1.
Bounded ErfGate(Bounded x) { return 0.5 * (1 + Erf(x * Rounded(1 / std::numbers::sqrt2))); }

Bounded ErfGateSlope(Bounded x) {
  return Exp(-0.5 * x * x) * Rounded(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
}

constexpr double kTanhGain = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kTanhCubic = 0.044715;

Bounded TanhOfCubic(Bounded x) {
  return Tanh(Rounded(kTanhGain) * (x + Rounded(kTanhCubic) * x * x * x));
}

Bounded TanhGate(Bounded x) { return 0.5 * (1 + TanhOfCubic(x)); }

Bounded TanhGateSlope(Bounded x) {
  const Bounded t = TanhOfCubic(x);
  return 0.5 * (1 - t * t) * Rounded(kTanhGain) * (1 + 3 * Rounded(kTanhCubic) * x * x);
}

}  // namespace

Rule RuleFor(const ops::Relu& /*op*/, const Call& call) {
  return Unary(
      call, [](double x) { return x < 0 ? 0 : x; },
      [](double x, double dy) { return x > 0 ? dy : 0; });
}

Rule RuleFor(const ops::LeakyRelu& op, const Call& call) {
  const Bounded slope = Rounded(op.slope);
  return Unary(
      call, [slope](double x) { return x > 0 ? Bounded(x) : slope * x; },
      [slope](double x, double dy) { return x > 0 ? Bounded(dy) : slope * dy; });
}

Rule RuleFor(const ops::Clip& op, const Call& call) {
  const double min = static_cast<float>(op.min);
  const double max = static_cast<float>(op.max);
  return Unary(
      call, [=](double x) { return std::clamp(x, min, max); },
      [=](double x, double dy) { return x > min && x < max ? dy : 0; });
}

Rule RuleFor(const ops::HardSwish& /*op*/, const Call& call) {
  return Unary(
      call,
      [](Bounded x) {
        const Bounded gate = x.value <= -3 ? Bounded(0) : x.value >= 3 ? Bounded(6) : x + 3;
        return x * gate / 6;
      },
      [](Bounded x, Bounded dy) {
        if (x.value <= -3) return Bounded(0);
        if (x.value >= 3) return dy;
        return Either(dy * (x / 3 + 0.5), dy * (x + 3) / 6 + dy * x / 6);
      });
}

// The adjoints of sigmoid and tanh start from an output that has its own error, which is all that
// is left of 1 - y where y saturates.
Rule RuleFor(const ops::Sigmoid& /*op*/, const Call& call) {
  return Unary(call, Logistic, [](Bounded x, Bounded dy) {
    const Bounded y = Logistic(x);
    return dy * y * (1 - y);
  });
}

Rule RuleFor(const ops::Tanh& /*op*/, const Call& call) {
  return Unary(call, Tanh, [](Bounded x, Bounded dy) {
    const Bounded y = Tanh(x);
    return dy * (1 - y * y);
  });
}

Rule RuleFor(const ops::Gelu& op, const Call& call) {
  const auto gate = op.approximate ? TanhGate : ErfGate;
  const auto slope = op.approximate ? TanhGateSlope : ErfGateSlope;
  return Unary(
      call, [=](Bounded x) { return x * gate(x); },
      [=](Bounded x, Bounded dy) { return dy * (gate(x) + x * slope(x)); });
}

Rule RuleFor(const ops::Dropout& op, const Call& call) {
  if (!call.context.training()) return Diagonal(call, [](int64_t /*i*/, double x) { return x; });
  const RandomStream stream(call.context.seed, call.layer, call.context.step);
  const auto rate = static_cast<float>(op.rate);
  const Bounded gain = 1 / (1 - Rounded(op.rate));
  return Diagonal(
      call, [=](int64_t i, double x) { return stream.Uniform(i) >= rate ? gain * x : Bounded(0); });
}

Rule RuleFor(const ops::Scale& op, const Call& call) {
  const Bounded factor = static_cast<float>(op.factor);
  return Diagonal(call, [factor](int64_t /*i*/, double x) { return factor * x; });
}

Rule RuleFor(const ops::Add& /*op*/, const Call& call) {
  return {[&] { return Broadcasting(call, std::plus<Bounded>()); },
          [&](const Array& dy, int port) {
            return Unbroadcast(call, port, [&](int64_t i) { return dy[i]; });
          }};
}

Rule RuleFor(const ops::Multiply& /*op*/, const Call& call) {
  return {[&] { return Broadcasting(call, std::multiplies<Bounded>()); },
          [&](const Array& dy, int port) {
            const Array& other = call.inputs[1 - port];
            const Sources from = BroadcastSources(other.shape, call.output);
            return Unbroadcast(call, port,
                               [&](int64_t i) { return Bounded(dy[i]) * other[from[i]]; });
          }};
}

absl::StatusOr<Rule> RuleFor(const ops::Hook& op, const Call& call) {
  const std::string& kind = op.hook->kind;
  const auto setting = [&](const char* name) {
    return std::get<double>(op.hook->settings.at(name));
  };
  Rule rule;
  if (kind == Hook::kWatch) {
    rule = Diagonal(call, [](int64_t /*i*/, double x) { return x; });
  } else if (kind == "scale") {
    rule = RuleFor(ops::Scale{setting("factor")}, call);
  } else if (kind == "clamp") {
    rule = RuleFor(ops::Clip{setting("min"), setting("max")}, call);
  } else if (kind == "shift") {
    const Bounded offset = static_cast<float>(setting("offset"));
    rule = Unary(
        call, [offset](Bounded x) { return x + offset; },
        [](double /*x*/, double dy) { return dy; });
  } else {
    return absl::NotFoundError("the referee has no formula for a custom hook");
  }
  rule.observe = [&call] {
    const float calls = static_cast<float>(call.buffers[0][0]) + 1;
    return std::vector{Tabulate(Shape{}, [calls](int64_t /*i*/) { return Bounded(calls); })};
  };
  return rule;
}

}  // namespace qparity::referee
