// Batch norm and layer norm: one formula, over different sets of elements.

#include "compare/oracles/ops/indexing.h"
#include "compare/oracles/ops/rules.h"

namespace qparity::referee {
namespace {

enum Buffer { kRunningMean, kRunningVariance };

// The elements that are normalized together, and their statistics.
struct Group {
  Sources members;
  Bounded mean;
  Bounded variance;
  // 1 / sqrt(variance + eps)
  Bounded gain;

  Bounded Normalized(double x) const { return (x - mean) * gain; }
  // x - mean without the error that the mean gives to all members alike. It keeps a rounding at
  // the size of the mean, for programs that update the mean as they go.
  Bounded Centered(double x) const { return x - Rounded(mean.value); }
};

void Measure(const Array& x, Group& group) {
  Sum values;
  for (const int64_t at : group.members) values.Add(x[at]);
  group.mean = values.Mean();
  Sum squares;
  for (const int64_t at : group.members) {
    const Bounded centered = group.Centered(x[at]);
    squares.Add(centered * centered);
  }
  // A mean that is off by d adds d * d to the variance, and nothing of the first order.
  group.variance = squares.Mean() + Bounded(0, group.mean.bound * group.mean.bound);
}

// The sum of g, and of g times the normalized x, over a group.
struct Moments {
  template <typename Gradient>
  Moments(const Array& x, const Group& group, Gradient g) {
    Sum plain;
    Sum centered;
    for (const int64_t at : group.members) {
      plain.Add(g(at));
      centered.Add(g(at) * group.Centered(x[at]));
    }
    sum = plain.Total();
    // The errors of mean and gain are common to all terms, so they count once, outside the sum.
    const Bounded shift(0, group.mean.bound * (std::abs(sum.value) + sum.bound));
    projection = (centered.Total() + shift) * group.gain;
  }

  Bounded sum;
  Bounded projection;
};

// The gradient of x through the group's own statistics, where g(at) is that of the normalized x.
template <typename Gradient>
void ThroughStatistics(const Array& x, const Group& group, Gradient g, Expected& dx) {
  const auto count = static_cast<double>(group.members.size());
  const Moments moments(x, group, g);
  const Bounded mean = moments.sum / count;
  const Bounded slope = moments.projection / count;
  // This mean is 0, so the closed form leaves it out. A mechanical derivative computes it.
  Sum normalized;
  for (const int64_t at : group.members) normalized.Add(group.Normalized(x[at]));
  const Bounded offset = mean - normalized.Mean() * slope;
  for (const int64_t at : group.members) {
    Store(dx, at, (g(at) - group.Normalized(x[at]) * slope - offset) * group.gain);
  }
}

Group Channel(const ops::BatchNorm& op, const Call& call, int64_t channel) {
  const AroundAxis around(call.x().shape, 1);
  Group group;
  group.members.reserve(around.outer * around.inner);
  for (int64_t o = 0; o < around.outer; ++o) {
    for (int64_t j = 0; j < around.inner; ++j) group.members.push_back(around.Index(o, channel, j));
  }
  if (call.context.training()) {
    Measure(call.x(), group);
  } else {
    // The mean is exact, but x * a + (bias - mean * a) rounds at its size.
    group.mean = Rounded(call.buffers[kRunningMean][channel], 3);
    group.variance = call.buffers[kRunningVariance][channel];
  }
  group.gain = Rsqrt(group.variance + Rounded(op.eps));
  return group;
}

Group Row(const ops::LayerNorm& op, const Array& x, int64_t start) {
  Group group;
  for (int64_t i = 0; i < x.shape.back(); ++i) group.members.push_back(start + i);
  Measure(x, group);
  group.gain = Rsqrt(group.variance + Rounded(op.eps));
  return group;
}

Bounded Affine(Bounded normalized, double weight, double bias) {
  return normalized * weight + Rounded(bias);
}

std::vector<Expected> RunningStatistics(const ops::BatchNorm& op, const Call& call) {
  std::vector<Expected> after;
  for (const Array& before : call.buffers) {
    after.push_back(Tabulate(before.shape, [&](int64_t i) { return before[i]; }));
  }
  if (!call.context.training()) return after;
  const Bounded momentum = Rounded(op.momentum);
  for (int64_t channel = 0; channel < call.x().shape[1]; ++channel) {
    const auto move = [&](Buffer buffer, Bounded target) {
      const Bounded old = call.buffers[buffer][channel];
      Store(after[buffer], channel,
            Either((1 - momentum) * old + momentum * target, old + momentum * (target - old)));
    };
    const Group group = Channel(op, call, channel);
    const auto count = static_cast<double>(group.members.size());
    move(kRunningMean, group.mean);
    move(kRunningVariance, group.variance * count / std::max(count - 1, 1.0));
  }
  return after;
}

Expected BatchNormForward(const ops::BatchNorm& op, const Call& call) {
  const Array& x = call.x();
  Expected y(x.shape);
  for (int64_t channel = 0; channel < x.shape[1]; ++channel) {
    const Group group = Channel(op, call, channel);
    const double weight = call.inputs[kWeight][channel];
    const double bias = call.inputs[kBias][channel];
    for (const int64_t at : group.members) {
      Store(y, at, Affine(group.Normalized(x[at]), weight, bias));
    }
  }
  return y;
}

Expected BatchNormBackward(const ops::BatchNorm& op, const Call& call, const Array& dy, int port) {
  const Array& x = call.x();
  if (port == kBias) {
    Shape channels(x.shape.size() - 1, 1);
    channels[0] = x.shape[1];
    return SumInto({x.shape[1]}, BroadcastSources(channels, x.shape),
                   [&](int64_t at) { return dy[at]; });
  }
  Expected gradient(call.inputs[port].shape);
  for (int64_t channel = 0; channel < x.shape[1]; ++channel) {
    const Group group = Channel(op, call, channel);
    const auto g = [&](int64_t at) { return Bounded(dy[at]) * call.inputs[kWeight][channel]; };
    if (port == kWeight) {
      Store(gradient, channel, Moments(x, group, [&](int64_t at) { return dy[at]; }).projection);
    } else if (call.context.training()) {
      ThroughStatistics(x, group, g, gradient);
    } else {
      for (const int64_t at : group.members) Store(gradient, at, g(at) * group.gain);
    }
  }
  return gradient;
}

Expected LayerNormForward(const ops::LayerNorm& op, const Call& call) {
  const Array& x = call.x();
  Expected y(x.shape);
  for (int64_t start = 0; start < x.size(); start += x.shape.back()) {
    const Group group = Row(op, x, start);
    for (const int64_t at : group.members) {
      Store(y, at,
            Affine(group.Normalized(x[at]), call.inputs[kWeight][at - start],
                   call.inputs[kBias][at - start]));
    }
  }
  return y;
}

Expected LayerNormBackward(const ops::LayerNorm& op, const Call& call, const Array& dy, int port) {
  const Array& x = call.x();
  const int64_t size = x.shape.back();
  if (port == kInput) {
    Expected dx(x.shape);
    for (int64_t start = 0; start < x.size(); start += size) {
      const auto g = [&](int64_t at) { return Bounded(dy[at]) * call.inputs[kWeight][at - start]; };
      ThroughStatistics(x, Row(op, x, start), g, dx);
    }
    return dx;
  }
  if (port == kBias) {
    return SumInto({size}, BroadcastSources({size}, x.shape), [&](int64_t at) { return dy[at]; });
  }
  std::vector<Sum> sums(size);
  for (int64_t start = 0; start < x.size(); start += size) {
    const Group group = Row(op, x, start);
    for (const int64_t at : group.members) sums[at - start].Add(dy[at] * group.Normalized(x[at]));
  }
  return Totals({size}, sums);
}

}  // namespace

Rule RuleFor(const ops::BatchNorm& op, const Call& call) {
  return {[&] { return BatchNormForward(op, call); },
          [&](const Array& dy, int port) { return BatchNormBackward(op, call, dy, port); },
          [&] { return RunningStatistics(op, call); }};
}

Rule RuleFor(const ops::LayerNorm& op, const Call& call) {
  return {[&] { return LayerNormForward(op, call); },
          [&](const Array& dy, int port) { return LayerNormBackward(op, call, dy, port); }};
}

Rule RuleFor(const ops::FoldNorm& op, const Call& call) {
  const AroundAxis layout(call.output, op.channel_axis());
  const auto channel = [layout](int64_t i) { return i / layout.inner % layout.size; };
  std::vector<Bounded> deviations;
  std::vector<Bounded> factors;
  for (int64_t c = 0; c < layout.size; ++c) {
    deviations.push_back(Sqrt(call.inputs[2][c] + Rounded(op.eps)));
    factors.push_back(call.inputs[1][c] / deviations[c]);
  }
  const auto scale = [=, undo = op.undo](int64_t i, Bounded x) {
    return undo ? x / factors[channel(i)] : x * factors[channel(i)];
  };
  const auto forward = [=, &call] {
    return Tabulate(call.output, [&](int64_t i) {
      const Bounded y = scale(i, call.x()[i]);
      return call.inputs.size() > 3 ? y + call.inputs[3][channel(i)] : y;
    });
  };
  const auto backward = [=, &call, undo = op.undo](const Array& dy, int port) {
    if (port == 0) return Tabulate(call.output, [&](int64_t i) { return scale(i, dy[i]); });
    std::vector<Sum> sums(layout.size);
    for (int64_t i = 0; i < dy.size(); ++i) {
      const Bounded x = undo ? scale(i, call.x()[i]) : Bounded(call.x()[i]);
      sums[channel(i)].Add(port == 1 ? dy[i] * x : Bounded(dy[i]));
    }
    return Tabulate({layout.size}, [&](int64_t c) {
      const Bounded sum = sums[c].Total();
      return port == 1 ? (undo ? -sum / factors[c] : sum) / deviations[c] : sum;
    });
  };
  return {forward, backward};
}

}  // namespace qparity::referee
