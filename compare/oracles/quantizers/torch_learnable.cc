#include "compare/oracles/quantizers/torch.h"
#include "compare/oracles/quantizers/torch_levels.h"

namespace qparity::referee {
namespace pytorch {
namespace {

struct Learnable final : TorchFormula {
  bool use_grad_scaling = false;

  void Fields(SettingsReader& visit) {
    TorchFormula::Fields(visit);
    visit("use_grad_scaling", use_grad_scaling);
    // The start values reach a formula in the parameters.
    double unused = 0;
    for (const char* name : {"scale", "zero_point"}) visit(name, unused);
  }

  std::vector<Grid> Grids(const std::vector<Array>& parameters, bool backward) const {
    std::vector<Grid> grids;
    for (int64_t c = 0; c < parameters[0].size(); ++c) {
      double zero = scheme == "symmetric" ? 0 : parameters[1][c];
      if (backward && !per_channel) zero = std::trunc(F32(zero + 0.5));
      grids.push_back(
          {Max(parameters[0][c], kEpsilon), Levels().Clip(Integer(zero)), Levels(), backward});
    }
    return grids;
  }

  std::vector<Expected> Observe(const QuantizerOperands&) const override { return {}; }

  Rounding Apply(const QuantizerOperands& observed) const override {
    const Array& x = observed.x;
    const std::vector<Grid> grids = Grids(observed.parameters, /*backward=*/false);
    const std::vector<int64_t> channels = Channels(x);
    Rounding r = BlankRounding(x.shape);
    for (int64_t i = 0; i < x.size(); ++i) grids[channels[i]].Quantize(x[i], i, r);
    return r;
  }

  std::vector<Expected> Gradients(Role, const QuantizerOperands& observed,
                                  const Array& dy) const override {
    const Array& x = observed.x;
    const std::vector<Grid> grids = Grids(observed.parameters, /*backward=*/true);
    const std::vector<int64_t> channels = Channels(x);
    const double factor = use_grad_scaling ? F32(1 / std::sqrt(x.size() * Levels().high)) : 1;
    // The terms are exact, so only the order of their sum is free.
    const double share = kEpsilon * std::sqrt(static_cast<double>(x.size()) / grids.size());
    const auto add = [&](Expected& sum, int64_t channel, double term) {
      term = F32(F32(term) * factor);
      sum.value[channel] += term;
      sum.bound[channel] += share * std::abs(term);
    };
    Expected dx(x.shape);
    Expected dscale(observed.parameters[0].shape);
    Expected dzero(observed.parameters[1].shape);
    for (int64_t i = 0; i < x.size(); ++i) {
      const Grid& grid = grids[channels[i]];
      const double steps = grid.levels.Clip(grid.UnclippedLevel(x[i])) - grid.zero_point;
      dx.value[i] = dy[i] * grid.Covers(x[i]);
      if (grid.Covers(x[i])) {
        add(dscale, channels[i], F32(dy[i] * Fma32(steps, grid.scale, -x[i])) * grid.Inverse());
      } else {
        add(dscale, channels[i], dy[i] * steps);
        add(dzero, channels[i], -dy[i] * grid.scale);
      }
    }
    return {dx, dscale, dzero};
  }
};

}  // namespace
}  // namespace pytorch

FormulaTable TorchLearnableFormulas() {
  return {{"torch.learnable", FromFields<pytorch::Learnable>}};
}

}  // namespace qparity::referee
