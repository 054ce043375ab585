#include "compare/oracles/quantizers/torch.h"
#include "compare/oracles/quantizers/torch_levels.h"

namespace qparity::referee {
namespace pytorch {
namespace {

struct Blockwise : QuantizerFormula {
  int64_t bits = 0;

  virtual int64_t BlockSize(const Array& x) const = 0;
  virtual Grid GridFor(Interval seen, Interval levels) const = 0;

  std::vector<Grid> Grids(const Array& x) const {
    const double half = std::exp2(bits - 1);
    const int64_t size = BlockSize(x);
    std::vector<Grid> grids;
    for (int64_t start = 0; start < x.size(); start += size) {
      Interval seen;
      for (int64_t i = start; i < start + size; ++i) seen.Include(x[i]);
      grids.push_back(GridFor(seen, {-half, half - 1}));
    }
    return grids;
  }

  std::vector<Expected> Observe(const QuantizerOperands&) const final { return {}; }

  Rounding Apply(const QuantizerOperands& observed) const final {
    const Array& x = observed.x;
    const std::vector<Grid> grids = Grids(x);
    const int64_t size = BlockSize(x);
    Rounding r = BlankRounding(x.shape);
    for (int64_t i = 0; i < x.size(); ++i) {
      const Grid& grid = grids[i / size];
      grid.Quantize(x[i], i, r);
      // torch.clamp lets a NaN through.
      if (std::isnan(grid.UnclippedLevel(x[i]))) r.output.value[i] = kNan;
    }
    return r;
  }

  std::vector<Expected> Gradients(Role, const QuantizerOperands& observed,
                                  const Array& dy) const final {
    const Array& x = observed.x;
    const std::vector<Grid> grids = Grids(x);
    const int64_t size = BlockSize(x);
    Array dx(x.shape);
    for (int64_t i = 0; i < x.size(); ++i) {
      const Grid& grid = grids[i / size];
      dx[i] = F32((grid.Covers(x[i]) ? F32(dy[i] * grid.scale) : 0) * grid.Inverse());
    }
    return {Exactly(dx)};
  }
};

struct PerGroup final : Blockwise {
  int64_t group_size = 32;

  PerGroup() { bits = 4; }

  void Fields(SettingsReader& visit) {
    visit("bits", bits);
    visit("group_size", group_size);
  }

  int64_t BlockSize(const Array&) const override { return group_size; }
  Grid GridFor(Interval seen, Interval levels) const override {
    return SymmetricGridOver(seen, levels, kEpsilon);
  }
};

struct PerToken final : Blockwise {
  PerToken() { bits = 8; }

  void Fields(SettingsReader& visit) { visit("bits", bits); }

  int64_t BlockSize(const Array& x) const override { return x.shape.back(); }
  Grid GridFor(Interval seen, Interval levels) const override {
    Grid grid = AffineGridOver(seen, levels, kEpsilon);
    grid.zero_point = Min(Max(grid.zero_point, levels.low), levels.high);
    return grid;
  }
};

}  // namespace
}  // namespace pytorch

FormulaTable TorchaoFormulas() {
  return {{"torchao.per_group", FromFields<pytorch::PerGroup>},
          {"torchao.per_token", FromFields<pytorch::PerToken>}};
}

}  // namespace qparity::referee
