// ONNX's QuantizeLinear followed by its DequantizeLinear. The scale and the zero point stay fixed.
#include "engine/quant/onnx.h"

#include <algorithm>
#include <cmath>

#include "engine/quant/from_options.h"
#include "engine/quant/nearest_even.h"
#include "engine/quant/torch_settings.h"

namespace qparity {
namespace {

class Qdq final : public Quantizer {
 public:
  struct Options {
    int64_t quant_min = 0;
    int64_t quant_max = 255;
    pytorch::Granularity granularity;
    int64_t block_size = 0;
    double scale = 1;
    int64_t zero_point = 0;

    template <typename Visit>
    void Fields(Visit& visit) {
      visit("quant_min", quant_min);
      visit("quant_max", quant_max);
      granularity.Fields(visit);
      visit("block_size", block_size);
      visit("scale", scale);
      visit("zero_point", zero_point);
    }
    absl::Status Check() const {
      QP_RETURN_IF_ERROR(CheckBetween("quant_min", quant_min, kLowest, kHighest));
      QP_RETURN_IF_ERROR(CheckBetween("quant_max", quant_max, quant_min, kHighest));
      QP_RETURN_IF_ERROR(CheckBetween("zero_point", zero_point, kLowest, kHighest));
      QP_RETURN_IF_ERROR(pytorch::CheckPositive("scale", scale));
      QP_RETURN_IF_ERROR(CheckBetween("block_size", block_size, 0, kMaxElements));
      if (block_size > 0 && granularity.per_channel) {
        return BadSetting("block_size", "set either block_size or per_channel, not both");
      }
      return granularity.Check();
    }
  };
  explicit Qdq(const Options& options) : options_(options) {}

  QuantizerSpec spec() const override { return {"onnx.qdq", WriteFields(options_)}; }

  absl::StatusOr<QuantizerState> InitialState(const Shape& input) const override {
    QP_ASSIGN_OR_RETURN(Shape shape, options_.granularity.ScaleShape(input));
    if (const int64_t block = options_.block_size; block > 0) {
      if (ElementCount(input) % block != 0) {
        return BadInput("blocks of ", block, " do not fill ", ShapeText(input),
                        "; change block_size");
      }
      shape = {ElementCount(input) / block};
    }
    return QuantizerState{
        .buffers = {{"scale", Tensor(shape, static_cast<float>(options_.scale))},
                    {"zero_point", Tensor(shape, static_cast<float>(options_.zero_point))}}};
  }

  void Observe(const QuantizerCall&, absl::Span<const View>) const override {}

  void Apply(const QuantizerCall& call, const View& y) const override {
    ForEachLevel(call, [&](int64_t i, float level, const Grid& grid) {
      y[i] = (std::clamp(level, grid.low, grid.high) - grid.fraction) * grid.scale;
    });
  }

  void InputGradient(const QuantizerCall& call, const ConstView& dy,
                     const QuantizerGradients& out) const override {
    MaskClipped(call, dy, out.x);
  }
  void WeightGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    MaskClipped(call, dy, out.x);
  }
  void OutputGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    MaskClipped(call, dy, out.x);
  }

 private:
  static constexpr int64_t kLowest = -32768;
  static constexpr int64_t kHighest = 65535;

  // One channel's. Levels are counted from the whole part of the zero point, which has a fraction
  // where a file adds an offset to the values.
  struct Grid {
    float scale;
    float fraction;
    float low;
    float high;
  };

  // Levels lie at most one beyond the range. NaN is below it.
  template <typename Body>
  void ForEachLevel(const QuantizerCall& call, const Body& body) const {
    const auto run = [&](int64_t channel, int64_t start, int64_t count) {
      const float whole = std::floor(call.buffers[1][channel]);
      const Grid grid = {call.buffers[0][channel], call.buffers[1][channel] - whole,
                         static_cast<float>(options_.quant_min) - whole,
                         static_cast<float>(options_.quant_max) - whole};
      for (int64_t i = start; i < start + count; ++i) {
        const float position = call.x[i] / grid.scale + grid.fraction;
        body(i, NearestEven(std::min(std::max(grid.low - 1, position), grid.high + 1)), grid);
      }
    };
    const int64_t block = options_.block_size;
    if (block == 0) return options_.granularity.ForEachRun(call.x.shape, run);
    for (int64_t start = 0; start < call.x.size(); start += block) run(start / block, start, block);
  }

  // ONNX has no gradient. This is the usual one, which PyTorch's fake quantizers have too.
  void MaskClipped(const QuantizerCall& call, const ConstView& dy, const View& dx) const {
    ForEachLevel(call, [&](int64_t i, float level, const Grid& grid) {
      dx[i] = level < grid.low || level > grid.high ? 0 : dy[i];
    });
  }

  const Options options_;
};

}  // namespace

QuantizerTable OnnxQuantizers() { return {{"onnx.qdq", FromOptions<Qdq>}}; }

}  // namespace qparity
