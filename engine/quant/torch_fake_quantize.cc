// PyTorch's FakeQuantize and FusedMovingAvgObsFakeQuantize. They have the same buffers, rounding
// and gradient, and differ in how the buffers follow the input.
#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "engine/kernels/affine_grid.h"
#include "engine/quant/from_options.h"
#include "engine/quant/torch.h"
#include "engine/quant/torch_histogram.h"
#include "engine/quant/torch_qparams.h"
#include "engine/quant/torch_settings.h"
#include "qparity/core.h"

namespace qparity {
namespace pytorch {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum Buffer { kMin, kMax, kObserverEnabled, kFakeQuantEnabled, kScale, kZeroPoint, kHistogram };

struct CommonOptions {
  Levels levels;
  Granularity granularity;
  Switches switches;
  std::string scheme = "affine";
  double averaging_constant = 0.01;

  template <typename Visit>
  void Fields(Visit& visit) {
    levels.Fields(visit);
    granularity.Fields(visit);
    switches.Fields(visit);
    visit("averaging_constant", averaging_constant);
  }

  bool symmetric() const { return scheme == "symmetric"; }
  bool float_qparams() const { return scheme == "float_qparams"; }

  absl::Status Check() const {
    QP_RETURN_IF_ERROR(levels.Check(symmetric()));
    QP_RETURN_IF_ERROR(granularity.Check());
    QP_RETURN_IF_ERROR(CheckBetween("averaging_constant", averaging_constant, 0, 1));
    return switches.Check();
  }
};

class ObservedQuantizer : public Quantizer {
 public:
  explicit ObservedQuantizer(const CommonOptions& options)
      : granularity_(options.granularity),
        switches_(options.switches),
        ends_{static_cast<float>(options.levels.lowest()),
              static_cast<float>(options.levels.highest())},
        averaging_constant_(static_cast<float>(options.averaging_constant)),
        float_zero_point_(options.float_qparams()) {}

  absl::StatusOr<QuantizerState> InitialState(const Shape& input) const override {
    QP_ASSIGN_OR_RETURN(const Shape shape, granularity_.ScaleShape(input));
    return QuantizerState{.buffers = {{"min_val", Tensor(shape, kInfinity)},
                                      {"max_val", Tensor(shape, -kInfinity)},
                                      {"observer_enabled", Tensor::Scalar(1)},
                                      {"fake_quant_enabled", Tensor::Scalar(1)},
                                      {"scale", Tensor(shape, 1)},
                                      {"zero_point", Tensor(shape, 0)}}};
  }

  void Observe(const QuantizerCall& call, absl::Span<const View> buffers) const final {
    buffers[kObserverEnabled][0] = switches_.ObserverOn(call.context.step) ? 1 : 0;
    buffers[kFakeQuantEnabled][0] = switches_.FakeQuantOn(call.context.step) ? 1 : 0;
    Follow(call.x, switches_.Observes(call.context) && call.x.size() > 0, buffers);
  }

  void Apply(const QuantizerCall& call, const View& y) const final {
    if (call.buffers[kFakeQuantEnabled][0] == 0) {
      std::copy(call.x.begin(), call.x.end(), y.data);
      return;
    }
    ForEachRun(call, [&](const AffineGrid& grid, int64_t start, int64_t count) {
      const auto snap = float_zero_point_ ? kernels::SnapToFloatGrid : kernels::SnapToGrid;
      snap(grid, call.x.data + start, y.data + start, count);
    });
  }

  void InputGradient(const QuantizerCall& call, const ConstView& dy,
                     const QuantizerGradients& out) const final {
    MaskedGradient(call, dy, out.x);
  }
  void WeightGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const final {
    MaskedGradient(call, dy, out.x);
  }
  void OutputGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const final {
    MaskedGradient(call, dy, out.x);
  }

 protected:
  // Moves the range, the scale and the zero point.
  virtual void Follow(const ConstView& x, bool observing, absl::Span<const View> buffers) const = 0;

  Ends ends() const { return ends_; }

  Range ChannelRange(const ConstView& x, int64_t channel) const {
    const Granularity::Layout layout = granularity_.LayoutOf(x.shape);
    Range range = {kInfinity, -kInfinity};
    for (int64_t row = 0; row < layout.outer; ++row) {
      const Range run = kernels::MinMax(x.data + layout.Start(row, channel), layout.inner);
      range = {Least(range.min, run.min), Greatest(range.max, run.max)};
    }
    return range;
  }

  float Averaged(float held, float seen) const {
    return held + averaging_constant_ * (seen - held);
  }

  static void Store(const AffineGrid& grid, int64_t channel, absl::Span<const View> buffers) {
    buffers[kScale][channel] = grid.scale;
    buffers[kZeroPoint][channel] = grid.zero_point;
  }

 private:
  template <typename Body>
  void ForEachRun(const QuantizerCall& call, Body body) const {
    granularity_.ForEachRun(call.x.shape, [&](int64_t channel, int64_t start, int64_t count) {
      body({call.buffers[kScale][channel], call.buffers[kZeroPoint][channel], ends_.lowest,
            ends_.highest},
           start, count);
    });
  }

  void MaskedGradient(const QuantizerCall& call, const ConstView& dy, const View& dx) const {
    if (call.buffers[kFakeQuantEnabled][0] == 0) {
      std::copy(dy.begin(), dy.end(), dx.data);
      return;
    }
    ForEachRun(call, [&](const AffineGrid& grid, int64_t start, int64_t count) {
      const auto mask = float_zero_point_ ? kernels::MaskOffFloatGrid : kernels::MaskOffGrid;
      mask(grid, call.x.data + start, dy.data + start, dx.data + start, count);
    });
  }

  Granularity granularity_;
  Switches switches_;
  Ends ends_;
  float averaging_constant_;
  bool float_zero_point_;
};

struct FakeQuantizeOptions : CommonOptions {
  std::string observer = "moving_average";
  double eps = std::numeric_limits<float>::epsilon();
  int64_t bins = 2048;

  template <typename Visit>
  void Fields(Visit& visit) {
    CommonOptions::Fields(visit);
    visit("observer", observer, {"min_max", "moving_average", "histogram"});
    visit("scheme", scheme, {"affine", "symmetric", "float_qparams"});
    visit("eps", eps);
    visit("bins", bins);
  }

  bool histogram() const { return observer == "histogram"; }

  absl::Status Check() const {
    QP_RETURN_IF_ERROR(CommonOptions::Check());
    QP_RETURN_IF_ERROR(CheckPositive("eps", eps));
    QP_RETURN_IF_ERROR(CheckBetween("bins", bins, kFewestBins, kMostBins));
    if (histogram() && (granularity.per_channel || float_qparams())) {
      return BadSetting("observer",
                        "the histogram observer is per tensor only; for per_channel "
                        "or float_qparams use \"min_max\" or \"moving_average\"");
    }
    if (float_qparams() && !granularity.per_channel) {
      return BadSetting("scheme", "float_qparams is per channel only; set per_channel = true");
    }
    return absl::OkStatus();
  }
};

class FakeQuantize final : public ObservedQuantizer {
 public:
  using Options = FakeQuantizeOptions;

  explicit FakeQuantize(const Options& options) : ObservedQuantizer(options), options_(options) {}

  QuantizerSpec spec() const override { return {"torch.fake_quantize", WriteFields(options_)}; }

  absl::StatusOr<QuantizerState> InitialState(const Shape& input) const override {
    QP_ASSIGN_OR_RETURN(QuantizerState state, ObservedQuantizer::InitialState(input));
    if (options_.histogram()) state.buffers.push_back({"histogram", Tensor(Shape{options_.bins})});
    return state;
  }

 private:
  void Follow(const ConstView& x, bool observing, absl::Span<const View> buffers) const override {
    if (!observing) return;
    if (options_.histogram()) return FollowHistogram(x, buffers);
    const bool averages = options_.observer == "moving_average";
    for (int64_t channel = 0, channels = buffers[kMin].size(); channel < channels; ++channel) {
      float& min = buffers[kMin][channel];
      float& max = buffers[kMax][channel];
      const Range seen = ChannelRange(x, channel);
      const bool blend = averages && !Unobserved({min, max});
      min = blend ? Averaged(min, seen.min) : Least(min, seen.min);
      max = blend ? Averaged(max, seen.max) : Greatest(max, seen.max);
      Store(Qparams({min, max}), channel, buffers);
    }
  }

  void FollowHistogram(const ConstView& x, absl::Span<const View> buffers) const {
    const absl::Span<float> counts(buffers[kHistogram].data, options_.bins);
    const Range range = AddToHistogram({x.data, static_cast<size_t>(x.size())},
                                       {buffers[kMin][0], buffers[kMax][0]}, counts);
    buffers[kMin][0] = range.min;
    buffers[kMax][0] = range.max;
    if (Unobserved(range)) return;
    // PyTorch searches with the levels of the storage type, whatever range is in use.
    const int64_t levels = options_.levels.bits <= 8 ? 256 : 65536;
    Store(Qparams(LeastErrorRange(counts, range, levels)), 0, buffers);
  }

  static bool Unobserved(Range range) { return range.min == kInfinity && range.max == -kInfinity; }

  AffineGrid Qparams(Range range) const {
    const auto eps = static_cast<float>(options_.eps);
    if (options_.symmetric()) return SymmetricQparams(range, ends(), eps, SymmetricZeroPoint());
    if (options_.float_qparams()) return FloatQparams(range, ends(), eps);
    return AffineQparams(range, ends(), eps);
  }

  // The whole range of uint8 or uint16 has it just above the middle, any other just below.
  float SymmetricZeroPoint() const {
    const Levels& levels = options_.levels;
    if (levels.is_signed) return 0;
    const bool whole_type = levels.bits % 8 == 0 && !levels.custom();
    return whole_type ? std::ceil(ends().highest / 2) : std::floor(ends().highest / 2);
  }

  FakeQuantizeOptions options_;
};

struct FusedOptions : CommonOptions {
  template <typename Visit>
  void Fields(Visit& visit) {
    CommonOptions::Fields(visit);
    visit("scheme", scheme, {"affine", "symmetric"});
  }

  absl::Status Check() const {
    QP_RETURN_IF_ERROR(CommonOptions::Check());
    if (granularity.axis != 0) {
      return BadSetting("axis", "torch.fused takes only axis 0; use torch.fake_quantize");
    }
    if (symmetric() && levels.highest() - levels.lowest() < 2) {
      return BadSetting("scheme", "a symmetric range needs 3 levels or more");
    }
    return absl::OkStatus();
  }
};

class Fused final : public ObservedQuantizer {
 public:
  using Options = FusedOptions;

  explicit Fused(const Options& options) : ObservedQuantizer(options), options_(options) {}

  QuantizerSpec spec() const override { return {"torch.fused", WriteFields(options_)}; }

 private:
  // Here the scale follows the fake-quant switch, not the observer's.
  void Follow(const ConstView& x, bool observing, absl::Span<const View> buffers) const override {
    for (int64_t channel = 0, channels = buffers[kMin].size(); channel < channels; ++channel) {
      float& min = buffers[kMin][channel];
      float& max = buffers[kMax][channel];
      if (observing) {
        const Range seen = ChannelRange(x, channel);
        min = std::isinf(min) ? seen.min : Averaged(min, seen.min);
        max = std::isinf(max) ? seen.max : Averaged(max, seen.max);
      }
      if (buffers[kFakeQuantEnabled][0] != 0) {
        Store(FusedQparams({min, max}, ends(), options_.symmetric()), channel, buffers);
      }
    }
  }

  FusedOptions options_;
};

}  // namespace
}  // namespace pytorch

QuantizerTable TorchObservedQuantizers() {
  return {{"torch.fake_quantize", FromOptions<pytorch::FakeQuantize>},
          {"torch.fused", FromOptions<pytorch::Fused>}};
}

}  // namespace qparity
