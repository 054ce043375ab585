#include "compare/oracles/quantizers/onnx.h"

#include <algorithm>
#include <cmath>

namespace qparity::referee {
namespace {

struct Qdq final : QuantizerFormula {
  int64_t quant_min = 0;
  int64_t quant_max = 255;
  bool per_channel = false;
  int64_t axis = 0;
  int64_t block_size = 0;
  // They only start the buffers.
  double scale = 1;
  int64_t zero_point = 0;

  void Fields(SettingsReader& visit) {
    visit("quant_min", quant_min);
    visit("quant_max", quant_max);
    visit("per_channel", per_channel);
    visit("axis", axis);
    visit("block_size", block_size);
    visit("scale", scale);
    visit("zero_point", zero_point);
  }

  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    return Unchanged(before.buffers);
  }

  Rounding Apply(const QuantizerOperands& observed) const override {
    const Shape& shape = observed.x.shape;
    const int64_t at = axis < 0 ? axis + std::ssize(shape) : axis;
    const int64_t stride = per_channel ? ElementCount(Shape(shape.begin() + at + 1, shape.end()))
                                       : std::max<int64_t>(block_size, 1);
    Rounding r = BlankRounding(shape);
    for (int64_t i = 0; i < observed.x.size(); ++i) {
      const int64_t channel = i / stride % observed.buffers[0].size();
      r.spacing[i] = observed.buffers[0][channel];
      const double whole = std::floor(observed.buffers[1][channel]);
      const double fraction = F32(observed.buffers[1][channel] - whole);
      r.position[i] = F32(F32(observed.x[i] / r.spacing[i]) + fraction);
      r.lowest[i] = static_cast<double>(quant_min) - whole;
      r.highest[i] = static_cast<double>(quant_max) - whole;
      // NaN takes the lowest level. A level is an integer, so it is never -0.
      r.level[i] =
          std::fmin(std::fmax(std::nearbyint(r.position[i]), r.lowest[i]), r.highest[i]) + 0.0;
      r.output.value[i] = F32(F32(r.level[i] - fraction) * r.spacing[i]);
    }
    return r;
  }

  std::vector<Expected> Gradients(Role, const QuantizerOperands& observed,
                                  const Array& dy) const override {
    const Rounding r = Apply(observed);
    Array dx(dy.shape);
    for (int64_t i = 0; i < dx.size(); ++i) {
      if (std::nearbyint(r.position[i]) == r.level[i]) dx[i] = dy[i];
    }
    return {Exactly(dx)};
  }
};

}  // namespace

FormulaTable OnnxFormulas() { return {{"onnx.qdq", FromFields<Qdq>}}; }

}  // namespace qparity::referee
