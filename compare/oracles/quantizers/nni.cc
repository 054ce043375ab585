#include "compare/oracles/quantizers/nni.h"

#include <algorithm>
#include <cmath>

namespace qparity::referee {
namespace {

// NaN wins, as in torch.min and torch.max.
double Lesser(double a, double b) { return std::isnan(b) || b < a ? b : a; }
double Greater(double a, double b) { return std::isnan(b) || b > a ? b : a; }
double Clamp(double x, double top) { return Lesser(Greater(x, 0), top); }

struct Qat final : QuantizerFormula {
  enum Buffer { kSteps, kMin, kMax, kScale, kZeroPoint, kLastWeight };

  int64_t bits = 8;
  std::string form = "output";
  double rate = 0.99;
  int64_t start_step = 0;

  void Fields(SettingsReader& visit) {
    visit("bits", bits);
    visit("form", form, {"output", "weight"});
    visit("rate", rate);
    visit("start_step", start_step);
  }

  double top() const { return std::exp2(bits) - 1; }

  bool Started(const QuantizerOperands& observed) const {
    const double done = observed.buffers[kSteps][0];
    const auto start = static_cast<double>(std::max<int64_t>(start_step, 1));
    if (form == "weight") return done >= start;
    return (observed.context.training() ? done : done + 1) >= start;
  }

  bool HoldsWeight(const QuantizerOperands& operands) const {
    return form == "weight" && operands.buffers[kLastWeight].size() == operands.x.size();
  }

  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    QuantizerOperands after = before;
    std::vector<Array>& buffers = after.buffers;
    const bool training = before.context.training();
    if (training) buffers[kSteps][0] = F32(buffers[kSteps][0] + 1);
    double low = before.x.size() > 0 ? before.x[0] : 0;
    double high = low;
    for (const double value : before.x.values) {
      low = Lesser(low, value);
      high = Greater(high, value);
    }
    const bool calibrates = training && Started(after);
    if (calibrates && form == "output") {
      const double kept = F32(rate);
      low = F32(F32(buffers[kMin][0] * kept) + F32(F32(1 - kept) * low));
      high = F32(F32(buffers[kMax][0] * kept) + F32(F32(1 - kept) * high));
    }
    if (calibrates || (form == "output" && !Started(after))) {
      buffers[kMin][0] = low;
      buffers[kMax][0] = high;
    }
    if (calibrates) {
      const double scale = F32(F32(Greater(high, 0) - Lesser(low, 0)) / top());
      buffers[kScale][0] = scale;
      buffers[kZeroPoint][0] = std::nearbyint(Clamp(0 - F32(Lesser(low, 0) / scale), top()));
      if (HoldsWeight(after)) buffers[kLastWeight].values = Apply(after).output.value.values;
    }
    return Unchanged(buffers);
  }

  double Position(const QuantizerOperands& observed, int64_t i) const {
    return F32(F32(observed.x[i] / observed.buffers[kScale][0]) + observed.buffers[kZeroPoint][0]);
  }

  Rounding Apply(const QuantizerOperands& observed) const override {
    if (!Started(observed)) return WithoutRounding(observed.x);
    if (!observed.context.training() && HoldsWeight(observed)) {
      return WithoutRounding(observed.buffers[kLastWeight]);
    }
    Rounding r = BlankRounding(observed.x.shape);
    for (int64_t i = 0; i < observed.x.size(); ++i) {
      r.position[i] = Position(observed, i);
      r.highest[i] = top();
      r.level[i] = std::nearbyint(Clamp(r.position[i], top()));
      r.spacing[i] = observed.buffers[kScale][0];
      r.output.value[i] = F32(r.spacing[i] * (r.level[i] - observed.buffers[kZeroPoint][0]));
    }
    return r;
  }

  std::vector<Expected> Gradients(Role role, const QuantizerOperands& observed,
                                  const Array& dy) const override {
    if (role == Role::kWeight && !Started(observed)) return {Exactly(dy)};
    Array dx = dy;
    for (int64_t i = 0; i < dx.size(); ++i) {
      const double level = std::nearbyint(Position(observed, i));
      if (level < 0 || level > top()) dx[i] = 0;
    }
    return {Exactly(dx)};
  }
};

struct DoReFa final : QuantizerFormula {
  int64_t bits = 8;

  void Fields(SettingsReader& visit) { visit("bits", bits); }

  std::vector<Expected> Observe(const QuantizerOperands&) const override { return {}; }

  Rounding Apply(const QuantizerOperands& observed) const override {
    const Array& x = observed.x;
    const double top = std::exp2(bits) - 1;
    double largest = 0;
    for (const double value : x.values) largest = Greater(largest, F32(std::abs(std::tanh(value))));
    // Two tanh of 4 ulp each move a quotient of at most 1/2 by 4 eps, and three roundings add
    // 1.25 eps. The same sum for this formula, whose tanh is good to 1/2 ulp, is 1.75 eps.
    const double doubt = 7 * kEpsilon * top;
    Rounding r = BlankRounding(x.shape);
    for (int64_t i = 0; i < x.size(); ++i) {
      r.position[i] = F32(F32(F32(F32(std::tanh(x[i])) / (2 * largest)) + 0.5) * top);
      r.highest[i] = top;
      r.level[i] = std::nearbyint(r.position[i]);
      r.spacing[i] = 2 / top;
      r.output.value[i] = F32(2 * F32(r.level[i] / top) - 1);
      // Only a value that close to a tie may take the other level. Every tanh is exact at 0.
      const double from_tie = 0.5 - std::abs(r.position[i] - r.level[i]);
      if (x[i] != 0 && from_tie <= doubt) r.output.bound[i] = r.spacing[i] + 2 * kEpsilon;
    }
    return r;
  }

  std::vector<Expected> Gradients(Role, const QuantizerOperands&, const Array& dy) const override {
    return {Exactly(dy)};
  }
};

struct Bnn final : QuantizerFormula {
  void Fields(SettingsReader&) {}

  std::vector<Expected> Observe(const QuantizerOperands&) const override { return {}; }

  // Levels 0 and 1 stand for -1 and +1.
  Rounding Apply(const QuantizerOperands& observed) const override {
    Rounding r = BlankRounding(observed.x.shape);
    for (int64_t i = 0; i < observed.x.size(); ++i) {
      r.position[i] = (observed.x[i] + 1) / 2;
      r.highest[i] = 1;
      r.level[i] = observed.x[i] < 0 ? 0 : 1;
      r.spacing[i] = 2;
      r.output.value[i] = 2 * r.level[i] - 1;
    }
    return r;
  }

  std::vector<Expected> Gradients(Role role, const QuantizerOperands& observed,
                                  const Array& dy) const override {
    Array dx = dy;
    for (int64_t i = 0; i < dx.size(); ++i) {
      if (role == Role::kOutput && std::abs(observed.x[i]) > 1) dx[i] = 0;
    }
    return {Exactly(dx)};
  }
};

}  // namespace

FormulaTable NniFormulas() {
  return {{"nni.qat", FromFields<Qat>},
          {"nni.dorefa", FromFields<DoReFa>},
          {"nni.bnn", FromFields<Bnn>}};
}

}  // namespace qparity::referee
