#include <algorithm>
#include <cmath>
#include <functional>

#include "eager/ops/math.h"
#include "eager/ops/rules.h"
#include "engine/core/text.h"
#include "engine/kernels/elementwise.h"
#include "qparity/core.h"

namespace qparity::eager {
namespace {

// Along the middle axis of [outer, classes, inner].
struct Distribution {
  Value probabilities;
  // The largest score, and the sum of exp(score - peak): [outer, 1, inner].
  Value peak;
  Value total;
};

Distribution Distribute(Kernels& kernels, const Value& x) {
  const int64_t outer = x.shape()[0];
  const int64_t classes = x.shape()[1];
  const int64_t inner = x.shape()[2];
  Value peak = Value::Uninitialized({outer, 1, inner});
  float* next = peak.Mutable().data;
  for (int64_t row = 0; row < outer; ++row) {
    for (int64_t column = 0; column < inner; ++column) {
      const float* scores = x.data() + row * classes * inner + column;
      float most = scores[0];
      for (int64_t i = 1; i < classes; ++i) most = std::max(most, scores[i * inner]);
      *next++ = most;
    }
  }
  Value p = Combine(x.shape(), std::minus(), x, peak);
  kernels::Exp(p.data(), p.Mutable().data, p.size());
  Value total = SumTo(kernels, p, peak.shape());
  CombineInto(p, std::divides(), total);
  return {std::move(p), std::move(peak), std::move(total)};
}

absl::Status CheckIndices(const char* noun, const Value& indices, int64_t limit) {
  for (int64_t i = 0; i < indices.size(); ++i) {
    const double index = indices[i];
    if (index >= 0 && index < static_cast<double>(limit) && index == std::floor(index)) continue;
    return BadInput("the ", noun, " at ", ShapeText(Coordinates(indices.shape(), i)), " is ",
                    NumberText(indices[i]), "; each must be a whole number from 0 to ", limit - 1);
  }
  return absl::OkStatus();
}

int64_t IndexAt(const Value& indices, int64_t i) { return static_cast<int64_t>(indices[i]); }

}  // namespace

Outcome Forward(const ops::Softmax& op, const Invocation& in) {
  const Shape& shape = in.output_shape();
  const Value x = in[0].Reshaped(AroundAxis(shape, FromStart(op.axis, shape.size())));
  const Value y = Distribute(in.kernels(), x).probabilities;
  auto backward = [y](const Value& dy, Gradients& out) {
    const Value expected =
        SumTo(out.kernels(), Map(std::multiplies(), y, dy), {y.shape()[0], 1, y.shape()[2]});
    Value dx = Combine(y.shape(), std::minus(), dy.Reshaped(y.shape()), expected);
    Update(dx, std::multiplies(), y);
    out[0] = dx.Reshaped(dy.shape());
  };
  return Result{y.Reshaped(shape), backward};
}

Outcome Forward(const ops::CrossEntropy& /*op*/, const Invocation& in) {
  const Value& scores = in[0];
  const Value& labels = in[1];
  const int64_t classes = scores.shape().back();
  QP_RETURN_IF_ERROR(CheckIndices("label", labels, classes));
  const Distribution softmax =
      Distribute(in.kernels(), scores.Reshaped({labels.size(), classes, 1}));
  Value losses = Value::Uninitialized({labels.size()});
  float* loss = losses.Mutable().data;
  kernels::Log(softmax.total.data(), loss, labels.size());
  for (int64_t row = 0; row < labels.size(); ++row) {
    loss[row] -= scores[row * classes + IndexAt(labels, row)] - softmax.peak[row];
  }
  auto backward = [p = softmax.probabilities.Reshaped(scores.shape()), labels, classes](
                      const Value& dy, Gradients& out) {
    const float weight = dy[0] / static_cast<float>(labels.size());
    out[0] = Map([weight](float probability) { return probability * weight; }, p);
    float* dx = out[0].Mutable().data;
    for (int64_t row = 0; row < labels.size(); ++row) {
      const int64_t right = row * classes + IndexAt(labels, row);
      dx[right] = (p[right] - 1) * weight;
    }
  };
  return Result{MeanTo(in.kernels(), losses, {}), backward};
}

Outcome Forward(const ops::Embedding& op, const Invocation& in) {
  const Value& ids = in[0];
  QP_RETURN_IF_ERROR(CheckIndices("id", ids, op.count));
  Value y = in.NewOutput();
  float* next = y.Mutable().data;
  for (int64_t i = 0; i < ids.size(); ++i) {
    next = std::copy_n(in[1].data() + IndexAt(ids, i) * op.size, op.size, next);
  }
  auto backward = [ids, op](const Value& dy, Gradients& out) {
    out[1] = Value::Zeros({op.count, op.size});
    float* table = out[1].Mutable().data;
    for (int64_t i = 0; i < ids.size(); ++i) {
      float* row = table + IndexAt(ids, i) * op.size;
      std::transform(row, row + op.size, dy.data() + i * op.size, row, std::plus());
    }
  };
  return Result{y, backward};
}

}  // namespace qparity::eager
