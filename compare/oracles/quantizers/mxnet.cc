#include "compare/oracles/quantizers/mxnet.h"

#include <cmath>
#include <limits>

namespace qparity::referee {
namespace {

template <int kLowest, int kHighest>
struct MinMax final : QuantizerFormula {
  static constexpr bool kSigned = kLowest < 0;

  double min = 0;
  double max = 0;
  std::string gradient = "straight_through";

  void Fields(SettingsReader& visit) {
    visit("min", min);
    visit("max", max);
    visit("gradient", gradient, {"straight_through", "zero"});
  }

  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    double low = F32(min);
    double high = F32(max);
    if (min == 0 && max == 0) {
      low = std::numeric_limits<float>::max();
      high = -low;
      for (const double value : before.x.values) {
        if (value < low) low = value;
        if (value > high) high = value;
      }
    }
    if (kSigned) {
      high = std::fmax(std::abs(low), std::abs(high));
      low = -high;
    }
    return Unchanged({Array({}, low), Array({}, high)});
  }

  Rounding Apply(const QuantizerOperands& observed) const override {
    const double reach =
        std::fmax(std::abs(observed.buffers[0][0]), std::abs(observed.buffers[1][0]));
    Rounding r = BlankRounding(observed.x.shape);
    for (int64_t i = 0; i < observed.x.size(); ++i) {
      r.position[i] = F32(observed.x[i] * F32((kHighest + 0.5) / reach));
      r.lowest[i] = kLowest;
      r.highest[i] = kHighest;
      // Whichever limit is applied first takes a NaN. The level is an integer, so it is never -0.
      const double rounded = std::nearbyint(r.position[i]);
      r.level[i] = static_cast<int>(kSigned ? std::fmax(std::fmin(rounded, kHighest), kLowest)
                                            : std::fmin(std::fmax(rounded, kLowest), kHighest));
      r.spacing[i] = F32(reach / (kHighest + 0.5));
      r.output.value[i] = F32(r.level[i] * r.spacing[i]);
    }
    return r;
  }

  std::vector<Expected> Gradients(Role, const QuantizerOperands&, const Array& dy) const override {
    return {Exactly(gradient == "zero" ? Array(dy.shape) : dy)};
  }
};

}  // namespace

FormulaTable MxnetFormulas() {
  return {{"mxnet.int8", FromFields<MinMax<-128, 127>>},
          {"mxnet.uint8", FromFields<MinMax<0, 255>>}};
}

}  // namespace qparity::referee
