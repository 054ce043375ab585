// PyTorch's _LearnableFakeQuantize after enable_param_learning(): learned step size quantization.
#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "engine/kernels/affine_grid.h"
#include "engine/quant/from_options.h"
#include "engine/quant/torch.h"
#include "engine/quant/torch_qparams.h"
#include "engine/quant/torch_settings.h"

namespace qparity {
namespace pytorch {
namespace {

enum Parameter { kLearnedScale, kLearnedZeroPoint };

struct LearnableOptions {
  Levels levels;
  Granularity granularity;
  std::string scheme = "affine";
  double scale = 1;
  double zero_point = 0;
  bool use_grad_scaling = false;

  template <typename Visit>
  void Fields(Visit& visit) {
    levels.Fields(visit);
    granularity.Fields(visit);
    visit("scheme", scheme, {"affine", "symmetric"});
    visit("scale", scale);
    visit("zero_point", zero_point);
    visit("use_grad_scaling", use_grad_scaling);
  }

  bool symmetric() const { return scheme == "symmetric"; }

  absl::Status Check() const {
    QP_RETURN_IF_ERROR(levels.Check(symmetric()));
    QP_RETURN_IF_ERROR(granularity.Check());
    QP_RETURN_IF_ERROR(CheckPositive("scale", scale));
    return CheckBetween("zero_point", zero_point, levels.lowest(), levels.highest());
  }
};

class Learnable final : public Quantizer {
 public:
  using Options = LearnableOptions;

  explicit Learnable(const Options& options)
      : options_(options),
        ends_{static_cast<float>(options.levels.lowest()),
              static_cast<float>(options.levels.highest())} {}

  QuantizerSpec spec() const override { return {"torch.learnable", WriteFields(options_)}; }

  absl::StatusOr<QuantizerState> InitialState(const Shape& input) const override {
    QP_ASSIGN_OR_RETURN(const Shape shape, options_.granularity.ScaleShape(input));
    return QuantizerState{
        .parameters = {{"scale", Tensor(shape, static_cast<float>(options_.scale))},
                       {"zero_point", Tensor(shape, static_cast<float>(options_.zero_point))}}};
  }

  void Observe(const QuantizerCall&, absl::Span<const View>) const override {}

  void Apply(const QuantizerCall& call, const View& y) const override {
    options_.granularity.ForEachRun(call.x.shape, [&](int64_t channel, int64_t start,
                                                      int64_t count) {
      kernels::SnapToGrid(ForwardGrid(call, channel), call.x.data + start, y.data + start, count);
    });
  }

  void InputGradient(const QuantizerCall& call, const ConstView& dy,
                     const QuantizerGradients& out) const override {
    LearnedGradient(call, dy, out);
  }
  void WeightGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    LearnedGradient(call, dy, out);
  }
  void OutputGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    LearnedGradient(call, dy, out);
  }

 private:
  float ZeroPoint(const QuantizerCall& call, int64_t channel) const {
    return options_.symmetric() ? 0 : call.parameters[kLearnedZeroPoint][channel];
  }

  AffineGrid ForwardGrid(const QuantizerCall& call, int64_t channel) const {
    return {
        Greatest(call.parameters[kLearnedScale][channel], std::numeric_limits<float>::epsilon()),
        NearestLevel(ZeroPoint(call, channel), ends_), ends_.lowest, ends_.highest};
  }

  // Per tensor, PyTorch's backward pass rounds the zero point otherwise than its forward pass.
  AffineGrid BackwardGrid(const QuantizerCall& call, int64_t channel) const {
    AffineGrid grid = ForwardGrid(call, channel);
    if (!options_.granularity.per_channel) {
      grid.zero_point = NearestLevel(std::trunc(ZeroPoint(call, channel) + 0.5F), ends_);
    }
    return grid;
  }

  void LearnedGradient(const QuantizerCall& call, const ConstView& dy,
                       const QuantizerGradients& out) const {
    const double terms = static_cast<double>(call.x.size()) * ends_.highest;
    const auto factor = static_cast<float>(options_.use_grad_scaling ? 1 / std::sqrt(terms) : 1);
    const Granularity::Layout layout = options_.granularity.LayoutOf(call.x.shape);
    for (int64_t channel = 0; channel < layout.channels; ++channel) {
      const AffineGrid grid = BackwardGrid(call, channel);
      kernels::GridGradient sum;
      for (int64_t row = 0; row < layout.outer; ++row) {
        const int64_t start = layout.Start(row, channel);
        kernels::AddGridGradient(grid, factor, sum, call.x.data + start, dy.data + start,
                                 out.x.data + start, layout.inner);
      }
      out.parameters[kLearnedScale][channel] = static_cast<float>(sum.scale);
      out.parameters[kLearnedZeroPoint][channel] = static_cast<float>(sum.zero_point);
    }
  }

  LearnableOptions options_;
  Ends ends_;
};

}  // namespace
}  // namespace pytorch

QuantizerTable TorchLearnableQuantizers() {
  return {{"torch.learnable", FromOptions<pytorch::Learnable>}};
}

}  // namespace qparity
