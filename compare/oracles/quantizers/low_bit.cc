#include "compare/oracles/quantizers/low_bit.h"

#include <bit>
#include <cmath>

namespace qparity::referee {
namespace {

class LowBitFormula final : public QuantizerFormula {
 public:
  explicit LowBitFormula(LowBitFormat format) : format_(std::move(format)) {}

  std::vector<Expected> Observe(const QuantizerOperands& before) const override {
    if (format_.history() == 0 || !before.context.training()) return Unchanged(before.buffers);
    Array history = before.buffers[0];
    const double earlier = AmaxOf(ExtremesOf(history.values));
    history.values.insert(history.values.begin(), AmaxOf(ExtremesOf(before.x.values)));
    history.values.pop_back();
    const bool waits = format_.delayed() && earlier != 0;
    const Array amax(before.buffers[1].shape, waits ? earlier : AmaxOf(ExtremesOf(history.values)));
    return {Exactly(history), Exactly(amax)};
  }

  Rounding Apply(const QuantizerOperands& observed) const override {
    const double amax = format_.history() > 0 ? observed.buffers[1][0] : 0;
    return InFormat(format_, observed.x, amax, observed.context);
  }

  std::vector<Expected> Gradients(Role /*role*/, const QuantizerOperands& observed,
                                  const Array& dy) const override {
    Array dx = dy;
    if (!format_.masks_gradient()) return {Exactly(dx)};
    const Rounding r = Apply(observed);
    for (int64_t i = 0; i < dx.size(); ++i) {
      if (!(r.position[i] >= r.lowest[i] && r.position[i] <= r.highest[i])) dx[i] = 0;
    }
    return {Exactly(dx)};
  }

 private:
  LowBitFormat format_;
};

absl::StatusOr<std::unique_ptr<QuantizerFormula>> MakeLowBitFormula(const Settings& settings) {
  QP_ASSIGN_OR_RETURN(LowBitFormat format, LowBitFormat::From(settings));
  return std::make_unique<LowBitFormula>(std::move(format));
}

}  // namespace

FormulaTable LowBitFormulas() {
  FormulaTable table;
  for (const char* kind : {"float8", "mx", "nvfp4", "int4"}) table[kind] = MakeLowBitFormula;
  return table;
}

std::optional<LowBitFormat> LowBitFormatOf(const QuantizerSpec& spec) {
  static const FormulaTable kinds = LowBitFormulas();
  if (!kinds.contains(spec.kind)) return std::nullopt;
  absl::StatusOr<LowBitFormat> format = LowBitFormat::From(spec.settings);
  return format.ok() ? std::optional(*std::move(format)) : std::nullopt;
}

Rounding InFormat(const LowBitFormat& format, const Array& x, double amax,
                  const StepContext& context) {
  const ElementGrid& grid = format.grid();
  const Blocking blocks = format.BlocksOf(x.shape);
  const double tensor_amax = AmaxOf(ExtremesOf(x.values));
  const RandomStream stream(context.seed, "rounding", context.step);
  Rounding r = BlankRounding(x.shape);
  r.block_scale = r.scaled = r.code = Array(x.shape);
  std::vector<bool> done(x.size());
  for (int64_t start = 0; start < x.size(); ++start) {
    if (done[start]) continue;
    Extremes seen;
    blocks.ForEachIn(start, [&](int64_t i) { seen.Include(amax != 0 ? amax : x[i]); });
    const BlockScale scale = format.ScaleOf(seen, tensor_amax);
    const double lowest = grid.LevelOf(scale.lowest);
    const double highest = grid.LevelOf(scale.highest);
    blocks.ForEachIn(start, [&](int64_t i) {
      const int64_t bits = std::bit_cast<int32_t>(std::abs(static_cast<float>(x[i])));
      const double draw = format.is_stochastic() ? stream.Uniform(i + (bits << 31)) : 0;
      r.block_scale[i] = scale.whole();
      r.scaled[i] = format.Scaled(x[i], scale);
      r.code[i] = format.Code(r.scaled[i], scale, draw);
      r.output.value[i] = format.Dequantized(r.code[i], scale);
      r.position[i] = grid.LevelOf(r.scaled[i]);
      r.level[i] = grid.LevelOf(r.code[i]);
      r.lowest[i] = lowest;
      r.highest[i] = highest;
      r.spacing[i] = scale.whole() * grid.StepAt(std::fmin(std::abs(r.scaled[i]), grid.highest));
      done[i] = true;
    });
  }
  return r;
}

}  // namespace qparity::referee
