#include "engine/onnx/qparams.h"

#include <algorithm>
#include <numeric>

namespace qparity::onnx {

int64_t RunLength(const Qparams& qparams, const Shape& shape) {
  return std::max<int64_t>(qparams.axis ? StrideOf(shape, *qparams.axis) : qparams.block, 1);
}

ElementQparams ElementQparams::Of(const Qparams& qparams, const Shape& shape) {
  ElementQparams each = {{Type::kFloat, shape}, {Type::kFloat, shape}};
  const int64_t run = RunLength(qparams, shape);
  const int64_t count = ElementCount(shape);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t channel = i / run % std::ssize(qparams.scale);
    each.scale.values.push_back(qparams.scale[channel]);
    each.zero_point.values.push_back(qparams.zero_point[channel]);
  }
  return each;
}

void ElementQparams::CompactInto(Qparams& qparams) const {
  const Shape& shape = scale.shape;
  const int64_t count = std::ssize(scale.values);
  if (count == 0) return;
  const auto same = [&](int64_t a, int64_t b) {
    return scale.values[a] == scale.values[b] && zero_point.values[a] == zero_point.values[b];
  };
  int64_t run = count;
  for (int64_t i = 1; i < count; ++i) {
    if (!same(i - 1, i)) run = std::gcd(run, i);
  }
  int64_t channels = count / run;
  qparams.axis.reset();
  qparams.block = channels > 1 ? run : 0;
  for (int64_t axis = 0; axis < std::ssize(shape) && qparams.block > 0; ++axis) {
    const int64_t stride = StrideOf(shape, axis);
    int64_t i = 0;
    while (i < count && same(i, i / stride % shape[axis] * stride)) ++i;
    if (i < count) continue;
    qparams.axis = axis;
    qparams.block = 0;
    run = stride;
    channels = shape[axis];
  }
  qparams.scale.resize(channels);
  qparams.zero_point.resize(channels);
  for (int64_t channel = 0; channel < channels; ++channel) {
    qparams.scale[channel] = scale.values[channel * run];
    qparams.zero_point[channel] = zero_point.values[channel * run];
  }
}

}  // namespace qparity::onnx
