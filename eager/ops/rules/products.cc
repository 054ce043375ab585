#include <functional>

#include "eager/ops/math.h"
#include "eager/ops/rules.h"

namespace qparity::eager {
namespace {

template <typename Convolution>
ConvGeometry GeometryOf(const Convolution& op) {
  return {op.stride, op.padding, op.dilation, op.groups};
}

void AddChannelBias(const Value& bias, Value& y) {
  CombineInto(y, std::plus(), bias.Reshaped({bias.size(), 1, 1}));
}

Value ChannelBiasGradient(Kernels& kernels, const Value& dy) {
  const int64_t channels = dy.shape()[1];
  return SumTo(kernels, dy, {channels, 1, 1}).Reshaped({channels});
}

}  // namespace

Outcome Forward(const ops::Conv2d& op, const Invocation& in) {
  const ConvGeometry geometry = GeometryOf(op);
  Value y = in.NewOutput();
  in.kernels().Conv(geometry, in[kX].view(), in[kWeight].view(), y.Mutable());
  if (op.bias) AddChannelBias(in[kBias], y);
  auto backward = [geometry, x = in.Save(kX, kWeight), x_shape = in[kX].shape(), w = in[kWeight]](
                      const Value& dy, Gradients& out) {
    Kernels& kernels = out.kernels();
    if (out.wanted(kX)) kernels.ConvInput(geometry, dy.view(), w.view(), out.New(kX, x_shape));
    if (out.wanted(kWeight)) {
      kernels.ConvWeight(geometry, x.view(), dy.view(), out.New(kWeight, w.shape()));
    }
    if (out.wanted(kBias)) out[kBias] = ChannelBiasGradient(kernels, dy);
  };
  return Result{y, backward};
}

Outcome Forward(const ops::ConvTranspose2d& op, const Invocation& in) {
  const ConvGeometry geometry = GeometryOf(op);
  Value y = in.NewOutput();
  in.kernels().ConvInput(geometry, in[kX].view(), in[kWeight].view(), y.Mutable());
  if (op.bias) AddChannelBias(in[kBias], y);
  auto backward = [geometry, x = in.Save(kX, kWeight), x_shape = in[kX].shape(), w = in[kWeight]](
                      const Value& dy, Gradients& out) {
    Kernels& kernels = out.kernels();
    if (out.wanted(kX)) kernels.Conv(geometry, dy.view(), w.view(), out.New(kX, x_shape));
    if (out.wanted(kWeight)) {
      kernels.ConvWeight(geometry, dy.view(), x.view(), out.New(kWeight, w.shape()));
    }
    if (out.wanted(kBias)) out[kBias] = ChannelBiasGradient(kernels, dy);
  };
  return Result{y, backward};
}

Outcome Forward(const ops::Linear& op, const Invocation& in) {
  Value y = AsRows(in.NewOutput());
  in.kernels().MatMul(AsRows(in[kX]).view(), false, in[kWeight].view(), true, y.Mutable());
  if (op.bias) CombineInto(y, std::plus(), in[kBias]);
  auto backward = [x = in.Save(kX, kWeight), x_shape = in[kX].shape(), w = in[kWeight]](
                      const Value& dy, Gradients& out) {
    Kernels& kernels = out.kernels();
    const Value rows = AsRows(dy);
    if (out.wanted(kX)) {
      kernels.MatMul(rows.view(), false, w.view(), false,
                     {out.New(kX, x_shape).data, {rows.shape()[0], x_shape.back()}});
    }
    if (out.wanted(kWeight)) {
      kernels.MatMul(rows.view(), true, AsRows(x).view(), false, out.New(kWeight, w.shape()));
    }
    if (out.wanted(kBias)) out[kBias] = SumTo(kernels, rows, {w.shape()[0]});
  };
  return Result{y.Reshaped(in.output_shape()), backward};
}

Outcome Forward(const ops::MatMul& /*op*/, const Invocation& in) {
  Value y = in.NewOutput();
  in.kernels().MatMul(in[0].view(), false, in[1].view(), false, y.Mutable());
  auto backward = [a = in.Save(0, 1), b = in.Save(1, 0), a_shape = in[0].shape(),
                   b_shape = in[1].shape()](const Value& dy, Gradients& out) {
    if (out.wanted(0)) out.kernels().MatMul(dy.view(), false, b.view(), true, out.New(0, a_shape));
    if (out.wanted(1)) out.kernels().MatMul(a.view(), true, dy.view(), false, out.New(1, b_shape));
  };
  return Result{y, backward};
}

}  // namespace qparity::eager
