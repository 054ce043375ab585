#include <cmath>
#include <functional>

#include "eager/ops/math.h"
#include "eager/ops/rules.h"
#include "qparity/core.h"

namespace qparity::eager {
namespace {

enum Buffer { kRunningMean, kRunningVariance };

struct Moments {
  Value mean;
  Value centered;
  // Biased.
  Value variance;
};

// Two passes: the mean of squares less the squared mean would cancel.
Moments MomentsOf(Kernels& kernels, const Value& x, const Shape& shape) {
  Value mean = MeanTo(kernels, x, shape);
  Value centered = Combine(x.shape(), std::minus(), x, mean);
  Value variance = MeanTo(kernels, Map([](float d) { return d * d; }, centered), shape);
  return {std::move(mean), std::move(centered), std::move(variance)};
}

Value InverseDeviation(const Value& variance, double eps) {
  return Map([eps = static_cast<float>(eps)](float v) { return 1 / std::sqrt(v + eps); }, variance);
}

// Calls visit(offset, length, channel) for each plane of a tensor [N, C, rest].
template <typename Visit>
void ForEachPlane(const Shape& shape, Visit visit) {
  const int64_t channels = shape[1];
  const int64_t length = shape[2];
  for (int64_t plane = 0, planes = shape[0] * channels; plane < planes; ++plane) {
    visit(plane * length, length, plane % channels);
  }
}

// Gives the statistics that x [N, C, rest] is normalized by, and commits the running ones.
absl::StatusOr<Moments> BatchMoments(const ops::BatchNorm& op, const Invocation& in,
                                     const Value& x) {
  const Shape per_channel = {x.shape()[1], 1};
  std::vector<Value> running = in.buffers();
  if (!in.context().training()) {
    in.CommitBuffers(running);
    const Value mean = running[kRunningMean].Reshaped(per_channel);
    return Moments{mean, Combine(x.shape(), std::minus(), x, mean), running[kRunningVariance]};
  }
  const auto count = static_cast<double>(x.shape()[0] * x.shape()[2]);
  if (count == 1) {
    return BadInput("it cannot train on ", ShapeText(in[kX].shape()),
                    ", which has one value per channel; use a batch of 2 or more");
  }
  Moments moments = MomentsOf(in.kernels(), x, per_channel);
  const auto keep = static_cast<float>(1 - op.momentum);
  const auto take = static_cast<float>(op.momentum);
  const auto unbias = static_cast<float>(count / (count - 1));
  Update(
      running[kRunningMean], [=](float old, float now) { return keep * old + take * now; },
      moments.mean);
  Update(
      running[kRunningVariance],
      [=](float old, float now) { return keep * old + take * (now * unbias); }, moments.variance);
  in.CommitBuffers(running);
  return moments;
}

}  // namespace

Outcome Forward(const ops::BatchNorm& op, const Invocation& in) {
  const Shape shape = AroundAxis(in[kX].shape(), 1);
  QP_ASSIGN_OR_RETURN(Moments moments, BatchMoments(op, in, in[kX].Reshaped(shape)));
  const Value inverse = InverseDeviation(moments.variance, op.eps);
  Value normal = std::move(moments.centered);
  Value y = in.NewOutput();
  ForEachPlane(shape, [&, unit = normal.Mutable().data, out = y.Mutable().data](
                          int64_t offset, int64_t length, int64_t channel) {
    const float factor = inverse[channel];
    const float weight = in[kWeight][channel];
    const float bias = in[kBias][channel];
    for (int64_t i = offset; i < offset + length; ++i) {
      unit[i] *= factor;
      out[i] = unit[i] * weight + bias;
    }
  });

  auto backward = [normal, gain = Map(std::multiplies(), in[kWeight], inverse),
                   training = in.context().training()](Value dy, Gradients& out) {
    const Shape y_shape = dy.shape();
    const Shape& planes = normal.shape();
    dy = dy.Reshaped(planes);
    const Value bias_sum = SumTo(out.kernels(), dy, {planes[1], 1});
    const Value weight_sum =
        SumTo(out.kernels(), Map(std::multiplies(), dy, normal), {planes[1], 1});
    out[kWeight] = weight_sum.Reshaped(gain.shape());
    out[kBias] = bias_sum.Reshaped(gain.shape());
    if (!out.wanted(kX)) return;
    if (training) {
      const auto count = static_cast<float>(planes[0] * planes[2]);
      ForEachPlane(planes, [&, unit = normal.data(), d = dy.Mutable().data](
                               int64_t offset, int64_t length, int64_t channel) {
        const float mean = bias_sum[channel] / count;
        const float slope = weight_sum[channel] / count;
        const float factor = gain[channel];
        for (int64_t i = offset; i < offset + length; ++i) {
          d[i] = (d[i] - mean - unit[i] * slope) * factor;
        }
      });
    } else {
      CombineInto(dy, std::multiplies(), gain.Reshaped({planes[1], 1}));
    }
    out[kX] = dy.Reshaped(y_shape);
  };
  return Result{y, backward};
}

Outcome Forward(const ops::LayerNorm& op, const Invocation& in) {
  const Value x = AsRows(in[kX]);
  Moments moments = MomentsOf(in.kernels(), x, {x.shape()[0], 1});
  const Value inverse = InverseDeviation(moments.variance, op.eps);
  Value normal = std::move(moments.centered);
  CombineInto(normal, std::multiplies(), inverse);
  Value y = Combine(x.shape(), std::multiplies(), normal, in[kWeight]);
  CombineInto(y, std::plus(), in[kBias]);

  auto backward = [normal, inverse, w = in[kWeight]](const Value& dy, Gradients& out) {
    Kernels& kernels = out.kernels();
    const Value rows = AsRows(dy);
    out[kWeight] = SumTo(kernels, Map(std::multiplies(), rows, normal), w.shape());
    out[kBias] = SumTo(kernels, rows, w.shape());
    if (!out.wanted(kX)) return;
    Value dx = Combine(rows.shape(), std::multiplies(), rows, w);
    const Value slope = MeanTo(kernels, Map(std::multiplies(), dx, normal), inverse.shape());
    CombineInto(dx, std::minus(), MeanTo(kernels, dx, inverse.shape()));
    Update(dx, std::minus(), Combine(rows.shape(), std::multiplies(), normal, slope));
    CombineInto(dx, std::multiplies(), inverse);
    out[kX] = dx.Reshaped(dy.shape());
  };
  return Result{y.Reshaped(in.output_shape()), backward};
}

Outcome Forward(const ops::FoldNorm& op, const Invocation& in) {
  const Shape& shape = in.output_shape();
  const Shape channels = in[1].shape();
  // [C, 1, ...], which broadcasts along the channel axis.
  Shape column(shape.size() - op.channel_axis(), 1);
  column[0] = channels[0];
  const auto eps = static_cast<float>(op.eps);
  const Value deviation = Map([eps](float variance) { return std::sqrt(variance + eps); }, in[2]);
  const Value factor = Map(std::divides(), in[1], deviation).Reshaped(column);
  const auto scale = [=, undo = op.undo](const Value& x) {
    return undo ? Combine(shape, std::divides(), x, factor)
                : Combine(shape, std::multiplies(), x, factor);
  };
  Value y = scale(in[0]);
  if (in.operand_count() > 3) CombineInto(y, std::plus(), in[3].Reshaped(column));

  auto backward = [=, undo = op.undo, x = in.Save(0, 1)](const Value& dy, Gradients& out) {
    const auto by_channel = [&](const Value& terms) {
      return SumTo(out.kernels(), terms, column).Reshaped(channels);
    };
    if (out.wanted(0)) out[0] = scale(dy);
    if (out.wanted(1)) {
      out[1] = Map([undo](float sum, float f, float d) { return (undo ? -sum / f / f : sum) / d; },
                   by_channel(Map(std::multiplies(), dy, x)), factor, deviation);
    }
    if (out.wanted(3)) out[3] = by_channel(dy);
  };
  return Result{y, backward};
}

}  // namespace qparity::eager
