#include "engine/quant/low_bit.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "engine/quant/low_bit_settings.h"

namespace qparity {
namespace low_bit {
namespace {

// A tensor as planes of rows by columns, cut into tiles that are its blocks.
struct Tiling {
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t height = 1;
  int64_t width = 1;

  bool is_in_order() const {
    return (height == 1 && columns % width == 0) || (width == columns && rows % height == 0);
  }

  // The elements, block after block. A short block repeats its last row or column, which leaves its
  // range as it is.
  std::vector<int64_t> Order(int64_t count) const {
    std::vector<int64_t> order;
    order.reserve(count);
    for (int64_t plane = 0; plane < count; plane += rows * columns) {
      for (int64_t top = 0; top < rows; top += height) {
        for (int64_t left = 0; left < columns; left += width) {
          for (int64_t i = 0; i < height * width; ++i) {
            order.push_back(plane + std::min(top + i / width, rows - 1) * columns +
                            std::min(left + i % width, columns - 1));
          }
        }
      }
    }
    return order;
  }
};

class LowBitQuantizer final : public Quantizer {
 public:
  LowBitQuantizer(std::string kind, Options options)
      : kind_(std::move(kind)), options_(std::move(options)), rule_(options_.Rule()) {}

  QuantizerSpec spec() const override { return {kind_, WriteFields(options_)}; }

  absl::StatusOr<QuantizerState> InitialState(const Shape& input) const override {
    const int64_t rank = std::ssize(input);
    if (options_.per == "tile" && rank < 2) {
      return BadSetting("per", absl::StrCat("tiles need two axes, and the input is ",
                                            ShapeText(input), "; use per = \"block\""));
    }
    if (options_.per != "tensor" && (options_.axis < -rank || options_.axis >= rank)) {
      return BadSetting("axis", absl::StrCat("the input ", ShapeText(input), " has no axis ",
                                             options_.axis, "; pick one that it has"));
    }
    if (options_.history == 0) return QuantizerState{};
    return QuantizerState{
        .buffers = {{"amax_history", Tensor({options_.history}, 0)}, {"amax", Tensor::Scalar(0)}}};
  }

  void Observe(const QuantizerCall& call, absl::Span<const View> buffers) const override {
    if (options_.history == 0 || !call.context.training()) return;
    const View& history = buffers[0];
    const float current = kernels::LargestMagnitude(call.x.data, call.x.size());
    const float earlier = kernels::LargestMagnitude(history.data, history.size());
    std::shift_right(history.begin(), history.end(), 1);
    history[0] = current;
    buffers[1][0] = options_.delayed && earlier != 0
                        ? earlier
                        : kernels::LargestMagnitude(history.data, history.size());
  }

  void Apply(const QuantizerCall& call, const View& y) const override {
    Run(kernels::QuantizeBlocks, call, y);
  }

  void InputGradient(const QuantizerCall& call, const ConstView& dy,
                     const QuantizerGradients& out) const override {
    PassGradient(call, dy, out.x);
  }
  void WeightGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    PassGradient(call, dy, out.x);
  }
  void OutputGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    PassGradient(call, dy, out.x);
  }

 private:
  using Kernel = decltype(kernels::QuantizeBlocks);

  void PassGradient(const QuantizerCall& call, const ConstView& dy, const View& dx) const {
    if (options_.gradient != "masked") {
      std::copy(dy.begin(), dy.end(), dx.data);
      return;
    }
    Run(kernels::MarkUnclipped, call, dx);
    for (int64_t i = 0, size = dx.size(); i < size; ++i) dx[i] = dx[i] == 0 ? 0 : dy[i];
  }

  Tiling TilingOf(const Shape& shape) const {
    if (options_.per == "tensor") return {1, ElementCount(shape), 1, ElementCount(shape)};
    const int64_t size = options_.block_size;
    if (options_.per == "tile") {
      const int64_t rows = shape[shape.size() - 2];
      return {rows, shape.back(), std::min(size, rows), std::min(size, shape.back())};
    }
    const auto along = (options_.axis < 0 ? shape.end() : shape.begin()) + options_.axis;
    return {*along, ElementCount(Shape(along + 1, shape.end())),
            options_.per == "row" ? *along : std::min(size, *along), 1};
  }

  // A quantizer does not know its layer, so an element's value tells the layers' draws apart.
  std::vector<float> Draws(const QuantizerCall& call) const {
    if (rule_.rounding != kernels::BlockRule::Rounding::kStochastic) return {};
    const RandomStream stream(call.context.seed, "rounding", call.context.step);
    std::vector<float> draws(call.x.size());
    for (int64_t i = 0; i < std::ssize(draws); ++i) {
      draws[i] = stream.Uniform(i + (int64_t{std::bit_cast<int32_t>(std::abs(call.x[i]))} << 31));
    }
    return draws;
  }

  void Run(Kernel& kernel, const QuantizerCall& call, const View& y) const {
    if (y.size() == 0) return;
    const Tiling tiling = TilingOf(call.x.shape);
    const std::vector<float> draws = Draws(call);
    kernels::Blocks blocks{.x = call.x.data,
                           .count = y.size(),
                           .size = tiling.height * tiling.width,
                           .draws = draws.empty() ? nullptr : draws.data()};
    // Before any training step there is only the input to go by.
    if (options_.history > 0 && call.buffers[1][0] != 0) blocks.amax = call.buffers[1][0];
    if (tiling.is_in_order()) return kernel(rule_, blocks, y.data);

    const std::vector<int64_t> order = tiling.Order(y.size());
    const auto gathered = [&](const float* from) {
      std::vector<float> values(from == nullptr ? 0 : order.size());
      for (size_t i = 0; i < values.size(); ++i) values[i] = from[order[i]];
      return values;
    };
    const std::vector<float> x = gathered(blocks.x);
    const std::vector<float> ordered_draws = gathered(blocks.draws);
    blocks.x = x.data();
    blocks.count = std::ssize(x);
    if (!draws.empty()) blocks.draws = ordered_draws.data();
    std::vector<float> results(order.size());
    kernel(rule_, blocks, results.data());
    for (size_t i = 0; i < order.size(); ++i) y[order[i]] = results[i];
  }

  std::string kind_;
  Options options_;
  kernels::BlockRule rule_;
};

std::pair<std::string, QuantizerFactory> Kind(const std::string& kind, const Options& defaults) {
  return {kind, [=](const Settings& settings) -> absl::StatusOr<QuantizerPtr> {
            Options options = defaults;
            // A size that is given asks for blocks, also of a kind that has none by default.
            if (settings.contains("block_size")) options.per = "block";
            QP_RETURN_IF_ERROR(ReadFields(settings, options));
            QP_RETURN_IF_ERROR(options.Check());
            return QuantizerPtr(std::make_shared<LowBitQuantizer>(kind, options));
          }};
}

}  // namespace
}  // namespace low_bit

QuantizerTable LowBitQuantizers() {
  using low_bit::Kind;
  return {Kind("float8", {.per = "tensor"}), Kind("mx", {.scale = "floor"}),
          Kind("nvfp4", {.element = "e2m1",
                         .block_size = 16,
                         .scale = "e4m3",
                         .min_scale = 0x1p-6,
                         .tensor_scale = "joint"}),
          Kind("int4", {.element = "int4", .min_scale = 0x1p-23, .arithmetic = "reciprocal"})};
}

}  // namespace qparity
