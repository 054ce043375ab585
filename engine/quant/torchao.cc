// The two halves of torchao's int8-activation, int4-weight QAT. Both take their scales afresh from
// each input, so they keep no state.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "engine/kernels/affine_grid.h"
#include "engine/kernels/blocks.h"
#include "engine/quant/from_options.h"
#include "engine/quant/torch.h"
#include "engine/quant/torch_qparams.h"

namespace qparity {
namespace pytorch {
namespace {

using Grids = absl::Span<const AffineGrid>;

constexpr float kEps = std::numeric_limits<float>::epsilon();

// Cuts the last axis into blocks, each with a grid of its own.
class BlockQuantizer : public Quantizer {
 public:
  explicit BlockQuantizer(int64_t bits)
      : ends_{-std::ldexp(0.5F, static_cast<int>(bits)),
              std::ldexp(0.5F, static_cast<int>(bits)) - 1} {}

  absl::StatusOr<QuantizerState> InitialState(const Shape& input) const final {
    if (input.empty()) return BadInput("it cannot take a scalar; use a per-tensor quantizer");
    if (const int64_t size = BlockSize(input); input.back() % size != 0) {
      return BadSetting("group_size",
                        absl::StrCat("groups of ", size,
                                     " do not divide the last "
                                     "axis of ",
                                     ShapeText(input), "; pick a group_size that does"));
    }
    return QuantizerState{};
  }

  void Observe(const QuantizerCall&, absl::Span<const View>) const final {}

  void Apply(const QuantizerCall& call, const View& y) const final {
    const kernels::BlockRule rule = {
        .element = kernels::ElementType::Integers(ends_.lowest, ends_.highest),
        .target = (ends_.highest - ends_.lowest) / 2,
        .min_scale = kEps,
        .arithmetic = kernels::BlockRule::Arithmetic::kReciprocal,
        .zero_point = ZeroPoint()};
    kernels::QuantizeBlocks(rule, {call.x.data, y.size(), BlockSize(call.x.shape)}, y.data);
  }

  void InputGradient(const QuantizerCall& call, const ConstView& dy,
                     const QuantizerGradients& out) const final {
    ChainedGradient(call.x, dy, out.x);
  }
  void WeightGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const final {
    ChainedGradient(call.x, dy, out.x);
  }
  void OutputGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const final {
    ChainedGradient(call.x, dy, out.x);
  }

 private:
  virtual int64_t BlockSize(const Shape& input) const = 0;
  virtual kernels::BlockRule::ZeroPoint ZeroPoint() const = 0;
  virtual AffineGrid Qparams(Range range, Ends ends) const = 0;

  // Calls body(grids, first element, block size) for as many blocks at a time as stay in the cache.
  template <typename Body>
  void ForEachBatch(const ConstView& x, Body body) const {
    constexpr int64_t kMostBlocks = 64;
    constexpr int64_t kCachedElements = 4096;
    std::array<Range, kMostBlocks> ranges;
    std::array<AffineGrid, kMostBlocks> grids;
    const int64_t size = BlockSize(x.shape);
    const int64_t batch = std::clamp<int64_t>(kCachedElements / size, 1, kMostBlocks);
    for (int64_t start = 0, end = x.size(); start < end; start += batch * size) {
      const auto count = static_cast<size_t>(std::min(batch, (end - start) / size));
      kernels::MinMaxOfBlocks(x.data + start, size, {ranges.data(), count});
      for (size_t i = 0; i < count; ++i) grids[i] = Qparams(ranges[i], ends_);
      body(Grids(grids.data(), count), start, size);
    }
  }

  void ChainedGradient(const ConstView& x, const ConstView& dy, const View& dx) const {
    ForEachBatch(x, [&](Grids grids, int64_t start, int64_t size) {
      kernels::ChainThroughBlocks(grids, x.data + start, dy.data + start, dx.data + start, size);
    });
  }

  Ends ends_;
};

struct PerGroupOptions {
  int64_t bits = 4;
  int64_t group_size = 32;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("bits", bits);
    visit("group_size", group_size);
  }

  absl::Status Check() const {
    QP_RETURN_IF_ERROR(CheckBetween("bits", bits, 2, 8));
    return CheckBetween("group_size", group_size, 2, kMaxElements);
  }
};

class PerGroup final : public BlockQuantizer {
 public:
  using Options = PerGroupOptions;

  explicit PerGroup(const Options& options) : BlockQuantizer(options.bits), options_(options) {}

  QuantizerSpec spec() const override { return {"torchao.per_group", WriteFields(options_)}; }

 private:
  int64_t BlockSize(const Shape&) const override { return options_.group_size; }
  kernels::BlockRule::ZeroPoint ZeroPoint() const override {
    return kernels::BlockRule::ZeroPoint::kNone;
  }
  AffineGrid Qparams(Range range, Ends ends) const override {
    return SymmetricQparams(range, ends, kEps, 0);
  }

  PerGroupOptions options_;
};

struct PerTokenOptions {
  int64_t bits = 8;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("bits", bits);
  }

  absl::Status Check() const { return CheckBetween("bits", bits, 2, 8); }
};

class PerToken final : public BlockQuantizer {
 public:
  using Options = PerTokenOptions;

  explicit PerToken(const Options& options) : BlockQuantizer(options.bits), options_(options) {}

  QuantizerSpec spec() const override { return {"torchao.per_token", WriteFields(options_)}; }

 private:
  int64_t BlockSize(const Shape& input) const override {
    return std::max<int64_t>(input.back(), 1);
  }
  kernels::BlockRule::ZeroPoint ZeroPoint() const override {
    return kernels::BlockRule::ZeroPoint::kInteger;
  }
  AffineGrid Qparams(Range range, Ends ends) const override {
    AffineGrid grid = AffineQparams(range, ends, kEps);
    // torchao's zero point is a float, so an undefined one stays NaN.
    if (std::isinf(range.min) && range.min < 0) grid.zero_point = std::nanf("");
    return grid;
  }

  PerTokenOptions options_;
};

}  // namespace
}  // namespace pytorch

QuantizerTable TorchaoQuantizers() {
  return {{"torchao.per_group", FromOptions<pytorch::PerGroup>},
          {"torchao.per_token", FromOptions<pytorch::PerToken>}};
}

}  // namespace qparity
