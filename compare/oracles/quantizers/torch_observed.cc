// torch.fake_quantize and torch.fused.
#include "compare/oracles/numbers/extremes.h"
#include "compare/oracles/quantizers/torch.h"
#include "compare/oracles/quantizers/torch_histogram.h"
#include "compare/oracles/quantizers/torch_levels.h"

namespace qparity::referee {
namespace pytorch {
namespace {

enum Buffer { kMinVal, kMaxVal, kObserverOn, kFakeQuantOn, kScale, kZeroPoint, kCounts };

struct Observed : TorchFormula {
  double averaging_constant = 0.01;
  int64_t observer_start = 0;
  int64_t observer_stop = -1;
  int64_t fake_quant_start = 0;
  int64_t fake_quant_stop = -1;
  bool observe_in_eval = true;

  void Fields(SettingsReader& visit) {
    TorchFormula::Fields(visit);
    visit("averaging_constant", averaging_constant);
    visit("observer_start", observer_start);
    visit("observer_stop", observer_stop);
    visit("fake_quant_start", fake_quant_start);
    visit("fake_quant_stop", fake_quant_stop);
    visit("observe_in_eval", observe_in_eval);
  }

  // Moves the range, the scale and the zero point.
  virtual void Update(const Array& x, bool observing, std::vector<Array>& buffers) const = 0;

  std::vector<Expected> Observe(const QuantizerOperands& before) const final {
    const auto on = [&](int64_t start, int64_t stop) {
      return start <= before.context.step && (stop < 0 || before.context.step < stop);
    };
    std::vector<Array> buffers = before.buffers;
    buffers[kObserverOn][0] = on(observer_start, observer_stop);
    buffers[kFakeQuantOn][0] = on(fake_quant_start, fake_quant_stop);
    const bool paused = !observe_in_eval && before.context.mode == Mode::kEval;
    Update(before.x, buffers[kObserverOn][0] == 1 && !paused && before.x.size() > 0, buffers);
    return Unchanged(buffers);
  }

  Rounding Apply(const QuantizerOperands& observed) const final {
    const Array& x = observed.x;
    if (observed.buffers[kFakeQuantOn][0] == 0) return WithoutRounding(x);
    const std::vector<Grid> grids = Grids(observed.buffers);
    const std::vector<int64_t> channels = Channels(x);
    Rounding r = BlankRounding(x.shape);
    for (int64_t i = 0; i < x.size(); ++i) grids[channels[i]].Quantize(x[i], i, r);
    return r;
  }

  std::vector<Expected> Gradients(Role, const QuantizerOperands& observed,
                                  const Array& dy) const final {
    if (observed.buffers[kFakeQuantOn][0] == 0) return {Exactly(dy)};
    const std::vector<Grid> grids = Grids(observed.buffers);
    const std::vector<int64_t> channels = Channels(observed.x);
    Array dx = dy;
    for (int64_t i = 0; i < dx.size(); ++i) dx[i] *= grids[channels[i]].Covers(observed.x[i]);
    return {Exactly(dx)};
  }

  std::vector<Grid> Grids(const std::vector<Array>& buffers) const {
    std::vector<Grid> grids;
    for (int64_t c = 0; c < buffers[kScale].size(); ++c) {
      grids.push_back(
          {buffers[kScale][c], buffers[kZeroPoint][c], Levels(), scheme == "float_qparams"});
    }
    return grids;
  }

  std::vector<Interval> Seen(const Array& x, int64_t channel_count) const {
    std::vector<Interval> seen(channel_count);
    const int64_t run = RunLength(x);
    for (int64_t start = 0; start < x.size(); start += run) {
      const Extremes found = ExtremesOf(absl::MakeSpan(x.values).subspan(start, run));
      Interval& range = seen[start / run % channel_count];
      range.Include(found.has_nan ? NAN : found.least);
      range.Include(found.has_nan ? NAN : found.greatest);
    }
    return seen;
  }

  double Towards(double held, double seen) const {
    return F32(held + F32(F32(averaging_constant) * F32(seen - held)));
  }

  static void Keep(const Grid& grid, int64_t channel, std::vector<Array>& buffers) {
    buffers[kScale][channel] = grid.scale;
    buffers[kZeroPoint][channel] = grid.zero_point;
  }
};

struct FakeQuantize final : Observed {
  std::string observer = "moving_average";
  double eps = kEpsilon;
  int64_t bins = 2048;

  void Fields(SettingsReader& visit) {
    Observed::Fields(visit);
    visit("observer", observer, {"min_max", "moving_average", "histogram"});
    visit("eps", eps);
    visit("bins", bins);
  }

  void Update(const Array& x, bool observing, std::vector<Array>& buffers) const override {
    if (!observing) return;
    const std::vector<Interval> seen = Seen(x, buffers[kMinVal].size());
    for (int64_t c = 0; c < std::ssize(seen); ++c) {
      Interval range = {buffers[kMinVal][c], buffers[kMaxVal][c]};
      if (observer == "histogram") {
        Histogram histogram = {range, buffers[kCounts]};
        histogram.Add(x);
        range = histogram.range;
        buffers[kCounts] = histogram.counts;
        if (range != Interval{})
          Keep(GridFor(histogram.Search(bits > 8 ? 65536 : 256)), c, buffers);
      } else {
        range = observer == "min_max" || range == Interval{}
                    ? Interval{Min(range.low, seen[c].low), Max(range.high, seen[c].high)}
                    : Interval{Towards(range.low, seen[c].low), Towards(range.high, seen[c].high)};
        Keep(GridFor(range), c, buffers);
      }
      buffers[kMinVal][c] = range.low;
      buffers[kMaxVal][c] = range.high;
    }
  }

  Grid GridFor(Interval range) const {
    const Interval levels = Levels();
    if (scheme == "float_qparams") {
      double scale = F32(F32(range.high - range.low) / (levels.high - levels.low));
      if (!(scale > F32(eps))) scale = 1;
      return {scale, F32(-range.low / scale)};
    }
    if (scheme == "affine") {
      const Grid grid = AffineGridOver(range, levels, F32(eps));
      return {grid.scale, levels.Clip(grid.zero_point)};
    }
    Grid grid = SymmetricGridOver(range, levels, F32(eps));
    if (!is_signed) {
      const bool whole_type = quant_max == 0 && (bits == 8 || bits == 16);
      grid.zero_point = whole_type ? std::exp2(bits - 1) : std::floor(levels.high / 2);
    }
    return grid;
  }
};

struct Fused final : Observed {
  void Update(const Array& x, bool observing, std::vector<Array>& buffers) const override {
    const std::vector<Interval> seen = Seen(x, buffers[kMinVal].size());
    for (int64_t c = 0; c < std::ssize(seen); ++c) {
      double& low = buffers[kMinVal][c];
      double& high = buffers[kMaxVal][c];
      if (observing) low = std::isinf(low) ? seen[c].low : Towards(low, seen[c].low);
      if (observing) high = std::isinf(high) ? seen[c].high : Towards(high, seen[c].high);
      if (buffers[kFakeQuantOn][0] == 1) Keep(GridFor(low, high), c, buffers);
    }
  }

  // FBGEMM's ChooseQuantizationParams.
  Grid GridFor(double low, double high) const {
    const double smallest = F32(6.1e-5);
    const Interval levels = Levels();
    const double steps = levels.high - levels.low;
    const bool centred = scheme == "symmetric" && low < 0 && high > 0;
    if (centred) {
      const double half = std::floor(steps / 2);
      const double step = std::max(F32(-low / (half + 1)), F32(high / half));
      low = F32(-step * (half + 1));
      high = F32(step * half);
    }
    low = Min(low, 0);
    high = Max(high, 0);
    double scale = F32((high - low) / steps);
    if (std::isinf(F32(1 / scale))) scale = F32(0.1);
    if (scale < smallest) {
      const double gain = F32(smallest / scale);
      const bool two_sided = low != 0 && high != 0;
      const auto widened = [&](double end) {
        if (two_sided) return F32(end * gain);
        return end == 0 ? 0 : std::copysign(F32(smallest * steps), end);
      };
      low = widened(low);
      high = widened(high);
      scale = smallest;
    }
    double zero = levels.high - high / scale;
    if (std::abs(levels.low) + std::abs(low / scale) < levels.high + std::abs(high / scale)) {
      zero = levels.low - low / scale;
    }
    if (centred) zero = (levels.low + levels.high) / 2;
    return {scale, levels.Clip(Integer(zero))};
  }
};

}  // namespace
}  // namespace pytorch

FormulaTable TorchObservedFormulas() {
  return {{"torch.fake_quantize", FromFields<pytorch::FakeQuantize>},
          {"torch.fused", FromFields<pytorch::Fused>}};
}

}  // namespace qparity::referee
