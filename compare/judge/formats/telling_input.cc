#include "compare/judge/formats/telling_input.h"

#include <algorithm>
#include <cmath>

namespace qparity::formats {
namespace {

enum class BlockKind { kExactScale, kAnyScale, kZeros, kJustAbove, kWellAbove, kNearTop };

constexpr std::array<BlockKind, kKindsOfBlock> kBlockKinds = {
    BlockKind::kExactScale, BlockKind::kAnyScale, BlockKind::kExactScale, BlockKind::kZeros,
    BlockKind::kJustAbove,  BlockKind::kAnyScale, BlockKind::kNearTop,    BlockKind::kWellAbove};
static_assert(kBlockKinds[kSeedOfZeros] == BlockKind::kZeros);

// Magnitudes stay from 1/4 to 64, where no epsilon in a scale matters.
constexpr int kBinades = 7;
constexpr int kTopBinade = 5;
// Beyond any margin that a delayed scale may leave.
constexpr double kOverflow = 64;

class InputBuilder {
 public:
  InputBuilder(const referee::LowBitFormat& format, const Shape& shape, int seed, double amax)
      : format_(format),
        blocks_(format.BlocksOf(shape)),
        stream_(seed, "telling"),
        seed_(seed),
        amax_(amax),
        x_(shape) {
    // It is 448 times the target times a power of two, so that the tensor's scale is exact. Or it
    // is not, but the products of the two scales have so few digits that bfloat16 holds their ties.
    const double top = seed % 2 == 0 ? 448 * format.target() : 3 * (10 + seed);
    tensor_amax_ = std::ldexp(top, kTopBinade - std::ilogb(top));
  }

  referee::Array Build() {
    std::vector<bool> done(x_.size());
    std::vector<int64_t> block;
    for (int64_t start = 0, count = 0; start < x_.size(); ++start) {
      if (done[start]) continue;
      block.clear();
      blocks_.ForEachIn(start, [&](int64_t i) {
        block.push_back(i);
        done[i] = true;
      });
      const bool sets_tensor_amax = count == 0 && format_.has_tensor_scale();
      const BlockKind kind = kBlockKinds[(count++ + seed_) % kKindsOfBlock];
      if (sets_tensor_amax) {
        Fill(block, {-tensor_amax_, tensor_amax_});
      } else if (kind != BlockKind::kZeros) {
        Fill(block, RangeFor(kind));
      }
    }
    return std::move(x_);
  }

 private:
  double Uniform() { return stream_.Uniform(draws_++); }
  int Below(int64_t limit) { return static_cast<int>(stream_.Below(draws_++, limit)); }

  referee::Extremes RangeFor(BlockKind kind) {
    if (amax_ != 0) return {-kOverflow * amax_, kOverflow * amax_};
    const double exact = format_.has_tensor_scale() ? tensor_amax_ : format_.target();
    double span = std::ldexp(exact, kTopBinade - std::ilogb(exact) - Below(kBinades));
    if (kind == BlockKind::kAnyScale) span *= 1 - Uniform() / 2;
    if (kind == BlockKind::kJustAbove && format_.has_power_of_two_scale()) {
      // A rounded log2 misses that it is above, once the logarithm is large enough.
      span =
          std::nextafter(static_cast<float>(std::ldexp(format_.target(), -8 - Below(4))), INFINITY);
    }
    // No rounding explains a scale that misses this. Under a tensor's scale, it is another of few
    // digits.
    if (kind == BlockKind::kWellAbove)
      span *= format_.has_tensor_scale() ? (8 + Below(6)) / 14.0 : 1.04;
    // Where rounding amax carries into its exponent.
    if (kind == BlockKind::kNearTop && format_.has_power_of_two_scale())
      span = 1.96 / (1 + Below(2));
    if (!format_.has_zero_point()) return {-span, span};
    const double below = 3 + Below(10) + (kind == BlockKind::kAnyScale ? Uniform() : 0);
    const double least = -span / format_.target() * below;
    return {least, least + span};
  }

  void Fill(const std::vector<int64_t>& block, referee::Extremes range) {
    range = {static_cast<float>(range.least), static_cast<float>(range.greatest)};
    const referee::BlockScale scale =
        format_.ScaleOf(amax_ != 0 ? referee::Extremes{amax_, amax_} : range, tensor_amax_);
    const referee::ElementGrid& grid = format_.grid();
    const double lowest = grid.LevelOf(format_.Scaled(range.least, scale));
    const double highest = grid.LevelOf(format_.Scaled(range.greatest, scale));
    if (!std::isfinite(highest - lowest)) return;
    for (const int64_t i : block) {
      double level = lowest + (highest - lowest) * Uniform();
      if (Below(2) == 0) level = std::floor(level) + 0.5;
      const double x = format_.Dequantized(grid.ValueOf(level), scale);
      x_[i] = std::clamp(x, range.least, range.greatest);
    }
    const int64_t size = std::ssize(block);
    const int64_t at = Below(size);
    const bool negative = Below(2) == 0;
    x_[block[at]] = negative ? range.least : range.greatest;
    if (format_.has_zero_point())
      x_[block[(at + 1) % size]] = negative ? range.greatest : range.least;
  }

  const referee::LowBitFormat& format_;
  referee::Blocking blocks_;
  RandomStream stream_;
  int seed_;
  double amax_;
  double tensor_amax_;
  int64_t draws_ = 0;
  referee::Array x_;
};

}  // namespace

referee::Array TellingInput(const referee::LowBitFormat& format, const Shape& shape, int seed,
                            double amax) {
  return InputBuilder(format, shape, seed, amax).Build();
}

}  // namespace qparity::formats
