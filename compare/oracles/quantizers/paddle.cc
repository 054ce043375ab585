#include "compare/oracles/quantizers/paddle.h"
#include "compare/oracles/numbers/extremes.h"

#include <algorithm>
#include <cmath>

namespace qparity::referee {
namespace {

double HighestLevel(int64_t bits) { return std::exp2(bits - 1) - 1; }

// As std::max_element finds it: a NaN in front is never beaten, and a later one never wins.
double LargestSize(const Array& x, int64_t start, int64_t count) {
  if (count == 0) return 0;
  if (std::isnan(x[start])) return NAN;
  const Extremes found = ExtremesOf(absl::MakeSpan(x.values).subspan(start, count));
  return std::max(std::abs(found.least), std::abs(found.greatest));
}

double LargestSize(const Array& x) { return LargestSize(x, 0, x.size()); }

double Clip(double x, double low, double high) {
  if (x < low) return low;
  return x > high ? high : x;
}

struct StraightThrough : QuantizerFormula {
  std::vector<Expected> Gradients(Role, const QuantizerOperands&, const Array& dy) const final {
    return {Exactly(dy)};
  }
};

// The kinds that round. The scale is their last buffer.
struct OnGrid : StraightThrough {
  int64_t bits = 8;
  std::string rounding = "away";
  std::string arithmetic = "reciprocal";
  bool dequantize = true;

  void Fields(SettingsReader& visit) {
    visit("bits", bits);
    visit("rounding", rounding, {"away", "even"});
    visit("arithmetic", arithmetic, {"reciprocal", "divide"});
    visit("dequantize", dequantize);
  }

  // How many neighbouring elements share a scale.
  virtual int64_t RunLength(const Array& x) const { return x.size(); }

  Rounding Apply(const QuantizerOperands& observed) const final {
    const Array& x = observed.x;
    const Array& scales = observed.buffers.back();
    const double top = HighestLevel(bits);
    const bool even = rounding == "even";
    const bool divides = arithmetic == "divide";
    const int64_t run = RunLength(x);
    Rounding r = BlankRounding(x.shape);
    for (int64_t first = 0; first < x.size(); first += run) {
      const double scale = scales[first / run % scales.size()];
      const double guarded = scale <= F32(1e-30) ? F32(scale + F32(1e-6)) : scale;
      const double gain = F32(top * F32(1 / guarded));
      const double spacing = dequantize ? scale / top : 1;
      const auto position = [&](double value) {
        return divides ? F32(F32(value / guarded) * top) : F32(gain * value);
      };
      for (int64_t i = first; i < first + run; ++i) {
        r.position[i] = position(x[i]);
        r.lowest[i] = even ? -top - 1 : -top;
        r.highest[i] = top;
        r.level[i] = even ? Clip(std::nearbyint(r.position[i]), -top - 1, top)
                          : std::round(position(Clip(x[i], -scale, scale)));
        r.spacing[i] = spacing;
        r.output.value[i] = dequantize ? F32(F32(r.level[i] * scale) / top) : r.level[i];
      }
    }
    return r;
  }
};

struct AbsMax final : OnGrid {
  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    return {Exactly(Array({}, LargestSize(before.x)))};
  }
};

struct Average {
  double rate = 0.9;

  void Fields(SettingsReader& visit) {
    visit("rate", rate);
    // The start values reach a formula in the buffers.
    double unused = 0;
    for (const char* name : {"initial_state", "initial_accum", "initial_scale"})
      visit(name, unused);
  }

  std::vector<Expected> After(const QuantizerOperands& before) const {
    if (!before.context.training()) return Unchanged(before.buffers);
    const double state = F32(F32(F32(rate) * before.buffers[0][0]) + 1);
    const double accum = F32(F32(F32(rate) * before.buffers[1][0]) + LargestSize(before.x));
    return Unchanged({Array({}, state), Array({}, accum), Array({}, F32(accum / state))});
  }
};

struct MovingAverageAbsMax final : OnGrid {
  Average average;

  void Fields(SettingsReader& visit) {
    OnGrid::Fields(visit);
    average.Fields(visit);
  }
  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    return average.After(before);
  }
};

struct OutputScale final : StraightThrough {
  Average average;

  void Fields(SettingsReader& visit) { average.Fields(visit); }
  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    return average.After(before);
  }
  Rounding Apply(const QuantizerOperands& observed) const override {
    return WithoutRounding(observed.x);
  }
};

struct ChannelWiseAbsMax final : OnGrid {
  int64_t axis = 0;

  void Fields(SettingsReader& visit) {
    OnGrid::Fields(visit);
    visit("axis", axis);
  }
  int64_t RunLength(const Array& x) const override {
    int64_t length = 1;
    for (int64_t i = axis + 1; i < std::ssize(x.shape); ++i) length *= x.shape[i];
    return length;
  }
  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    Array scales(before.buffers[0].shape);
    const int64_t run = RunLength(before.x);
    for (int64_t start = 0; start < before.x.size(); start += run) {
      double& scale = scales[start / run % scales.size()];
      const double largest = LargestSize(before.x, start, run);
      scale = axis == 0 ? largest : std::fmax(scale, largest);
    }
    return {Exactly(scales)};
  }
};

struct RangeAbsMax final : OnGrid {
  void Fields(SettingsReader& visit) {
    OnGrid::Fields(visit);
    // These reach a formula in the buffers.
    double unused = 0;
    for (const char* name : {"window", "initial_scale"}) visit(name, unused);
  }
  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    if (!before.context.training()) return Unchanged(before.buffers);
    Array scales = before.buffers[1];
    const int64_t window = scales.size();
    auto iter = static_cast<int64_t>(std::fmin(std::fmax(before.buffers[0][0], 0), 0x1p24)) + 1;
    if (iter >= (1 << 24)) iter = window + iter % window;
    const double removed = scales[iter % window];
    const double largest = LargestSize(before.x);
    scales[iter % window] = largest;
    double scale = before.buffers[2][0];
    if (scale < largest) {
      scale = largest;
    } else if (std::abs(F32(removed - scale)) < 1e-6) {
      scale = LargestSize(scales, 0, std::min(iter, window));
    }
    return Unchanged({Array({}, static_cast<double>(iter)), scales, Array({}, scale)});
  }
};

struct Dequantize final : StraightThrough {
  int64_t bits = 8;

  void Fields(SettingsReader& visit) {
    visit("bits", bits);
    double unused = 0;
    visit("scale", unused);
  }
  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    return Unchanged(before.buffers);
  }
  Rounding Apply(const QuantizerOperands& observed) const override {
    Array y = observed.x;
    const double top = HighestLevel(bits);
    for (double& value : y.values) value = F32(F32(value * observed.buffers[0][0]) / top);
    return WithoutRounding(y);
  }
};

}  // namespace

FormulaTable PaddleFormulas() {
  return {{"paddle.abs_max", FromFields<AbsMax>},
          {"paddle.moving_average_abs_max", FromFields<MovingAverageAbsMax>},
          {"paddle.output_scale", FromFields<OutputScale>},
          {"paddle.channel_wise_abs_max", FromFields<ChannelWiseAbsMax>},
          {"paddle.range_abs_max", FromFields<RangeAbsMax>},
          {"paddle.dequantize", FromFields<Dequantize>}};
}

}  // namespace qparity::referee
