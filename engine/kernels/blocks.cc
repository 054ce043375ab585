#include "engine/kernels/blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "engine/kernels/affine_grid.h"
#include "engine/kernels/simd_choice.h"
#include "engine/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/blocks.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

// They must follow foreach_target.h.
#include "engine/kernels/block_scales-inl.h"
#include "engine/kernels/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace qparity::kernels::HWY_NAMESPACE {
namespace {

using Arithmetic = BlockRule::Arithmetic;

// As many as stay in the first cache between the pass for their ranges and the one that rounds.
constexpr int64_t kCachedElements = 2048;

// The bits of magnitudes are ordered as the magnitudes are, with NaN above them all.
HWY_INLINE float MagnitudeOf(const float* x, int64_t count) {
  const auto at = [x](int64_t i) HWY_ATTR { return BitsOf(hn::Abs(hn::LoadU(FloatTag(), x + i))); };
  Bits most = AllBits(0);
  // From the end, which leaves the start in the cache for the pass that follows.
  int64_t left = count;
  for (; left >= 2 * kFloatLanes; left -= 2 * kFloatLanes) {
    most = hn::Max(most, hn::Max(at(left - kFloatLanes), at(left - 2 * kFloatLanes)));
  }
  if (left >= kFloatLanes) most = hn::Max(most, at(left -= kFloatLanes));
  int32_t bits = hn::GetLane(hn::MaxOfLanes(BitsTag(), most));
  while (left > 0) bits = std::max(bits, std::bit_cast<int32_t>(std::abs(x[--left])));
  return std::bit_cast<float>(bits);
}

float MagnitudeOnTarget(const float* x, int64_t count) { return MagnitudeOf(x, count); }

// Neighbouring blocks, with their scales.
struct Batch {
  const BlockRule& rule;
  const Scales& scales;
  const float* x;
  const float* draws;
  float* y;
  int64_t blocks;
  int64_t size;
  // The output is written past the cache.
  bool streams;
};

// A `kSize` other than 0 is the blocks' size, for loops without branches.
template <int64_t kSize>
void SetMagnitudes(const float* x, int64_t blocks, int64_t size, float* magnitudes) {
  if (kSize != 0) size = kSize;
  for (int64_t i = 0; i < blocks; ++i) magnitudes[i] = MagnitudeOf(x + i * size, size);
}

void SetRanges(const BlockRule& rule, const float* x, int64_t blocks, int64_t size,
               Scales& scales) {
  if (rule.zero_point == BlockRule::ZeroPoint::kNone) {
    if (size == 16) return SetMagnitudes<16>(x, blocks, size, scales.high);
    if (size == 32) return SetMagnitudes<32>(x, blocks, size, scales.high);
    return SetMagnitudes<0>(x, blocks, size, scales.high);
  }
  std::array<Range, Scales::kMost> ranges;
  MinMaxOfBlocks(x, size, {ranges.data(), static_cast<size_t>(blocks)});
  for (int64_t i = 0; i < blocks; ++i) {
    scales.low[i] = ranges[i].min;
    scales.high[i] = ranges[i].max;
  }
}

enum class Codes { kFloats, kIntegers, kWithZeroPoint };

// The usual conventions: to the nearest, ties to even, saturating, with subnormals.
template <Arithmetic kArithmetic, Codes kCodes>
void RoundAsUsual(const Batch& batch) {
  const ElementType& type = batch.rule.element;
  const Scales& scales = batch.scales;
  const Floats min_normal = All(type.min_normal);
  const Floats lift = All(std::ldexp(1.0F, kMantissaBits - type.mantissa_bits));
  // Adding it turns -0 into 0 where the type has no other.
  const Floats zero_of_type = All(type.has_negative_zero ? -0.0F : 0.0F);
  const Floats middle = All(scales.middle);
  Floats lowest = All(type.lowest);
  Floats highest = All(type.highest);
  const int64_t size = batch.size;
  const bool whole = size % kFloatLanes == 0;
  const bool streams = batch.streams;
  const float* x = batch.x;
  float* y = batch.y;
  for (int64_t block = 0, blocks = batch.blocks; block < blocks; ++block, x += size, y += size) {
    const Floats into = All(scales.into[block]);
    const Floats back = All(scales.back[block]);
    Floats offset = All(0);
    Floats zero = offset;
    if constexpr (kCodes == Codes::kWithZeroPoint) {
      lowest = All(scales.lowest[block]);
      highest = hn::Add(lowest, All(type.highest - type.lowest));
      offset = All(scales.offset[block]);
      zero = All(scales.zero[block]);
    }
    const auto quantized = [&](Floats value, Floats) HWY_ATTR {
      if constexpr (kCodes == Codes::kWithZeroPoint) value = hn::Sub(value, offset);
      value = kArithmetic == Arithmetic::kDivide ? hn::Div(value, into) : hn::Mul(value, into);
      Floats code;
      if constexpr (kCodes == Codes::kFloats) {
        code = Narrowed(hn::Min(hn::Abs(value), highest), min_normal, lift);
        code = hn::Add(hn::CopySignToAbs(code, value), zero_of_type);
      } else {
        code = Whole(hn::Min(hn::Max(value, lowest), highest));
      }
      code = NanWhere(value, code);
      if constexpr (kCodes == Codes::kWithZeroPoint) {
        return hn::Add(hn::Mul(hn::Sub(code, middle), back), zero);
      }
      return kArithmetic == Arithmetic::kInverse ? hn::Div(code, back) : hn::Mul(code, back);
    };
    if (!whole) {
      Map<FloatTag>(x, x, y, size, quantized);
    } else if (streams) {
      for (int64_t i = 0; i < size; i += kFloatLanes) {
        // The next batch, which would otherwise wait for memory while nothing is computed.
        hwy::Prefetch(x + i + kCachedElements);
        hn::Stream(quantized(hn::LoadU(FloatTag(), x + i), into), FloatTag(), y + i);
      }
    } else {
      for (int64_t i = 0; i < size; i += kFloatLanes) {
        hn::StoreU(quantized(hn::LoadU(FloatTag(), x + i), into), FloatTag(), y + i);
      }
    }
  }
}

template <Arithmetic kArithmetic>
void RoundAsUsual(const Batch& batch) {
  if (!batch.rule.element.is_integer()) return RoundAsUsual<kArithmetic, Codes::kFloats>(batch);
  if (batch.rule.zero_point == BlockRule::ZeroPoint::kNone) {
    return RoundAsUsual<kArithmetic, Codes::kIntegers>(batch);
  }
  RoundAsUsual<kArithmetic, Codes::kWithZeroPoint>(batch);
}

bool Multiplies(const BlockRule& rule) {
  return rule.power_of_two() || rule.arithmetic != Arithmetic::kDivide;
}

// Any other convention, one element at a time.
class OneByOne {
 public:
  OneByOne(const Batch& batch, int64_t block)
      : rule_(batch.rule),
        scales_(batch.scales),
        block_(block),
        affine_(rule_.zero_point != BlockRule::ZeroPoint::kNone),
        lowest_(affine_ ? scales_.lowest[block] : rule_.element.lowest),
        highest_(lowest_ + (rule_.element.highest - rule_.element.lowest)) {}

  float Scaled(float x) const {
    if (affine_) x -= scales_.offset[block_];
    if (rule_.tensor_scale == TensorScale::kFirst) x /= scales_.of_tensor;
    x = Multiplies(rule_) ? x * scales_.into[block_] : x / scales_.into[block_];
    return rule_.tensor_scale == TensorScale::kLast ? x / scales_.of_tensor : x;
  }

  bool Covers(float scaled) const { return scaled >= lowest_ && scaled <= highest_; }

  float Code(float scaled, float draw) const {
    using Overflow = BlockRule::Overflow;
    if (rule_.overflow == Overflow::kSaturate) scaled = std::clamp(scaled, lowest_, highest_);
    float code = scaled;
    if (std::isfinite(scaled)) code = std::copysign(Magnitude(scaled, draw), scaled);
    if (rule_.overflow == Overflow::kNan && (code < lowest_ || code > highest_)) {
      code = rule_.element.has_infinity ? std::copysign(INFINITY, code) : NAN;
    }
    return rule_.element.has_negative_zero ? code : code + 0.0F;
  }

  float Dequantized(float code) const {
    const float back = scales_.back[block_];
    if (affine_) return (code - scales_.middle) * back + scales_.zero[block_];
    if (rule_.arithmetic == Arithmetic::kInverse) return code / back;
    if (rule_.tensor_scale == TensorScale::kLast) code *= scales_.of_tensor;
    return rule_.tensor_scale == TensorScale::kFirst ? code * back * scales_.of_tensor
                                                     : code * back;
  }

 private:
  using TensorScale = BlockRule::TensorScale;

  float Magnitude(float scaled, float draw) const {
    using Subnormals = BlockRule::Subnormals;
    const ElementType& type = rule_.element;
    const Subnormals subnormals = type.is_integer() ? Subnormals::kKeep : rule_.subnormals;
    const float size = std::abs(scaled);
    if (subnormals == Subnormals::kFlushFirst && size < type.min_normal) return 0;
    const float least = subnormals == Subnormals::kUnlimited ? 0x1p-126F : type.min_normal;
    const float step = std::ldexp(1.0F, std::ilogb(std::max(size, least)) - type.mantissa_bits);
    const float below = std::floor(size / step);
    const bool up = GoesUp(below, size / step - below, scaled < 0, draw);
    const float rounded = (up ? below + 1 : below) * step;
    return subnormals == Subnormals::kFlush && rounded < type.min_normal ? 0 : rounded;
  }

  // In magnitude.
  bool GoesUp(float below, float rest, bool negative, float draw) const {
    using Ties = BlockRule::Ties;
    if (rule_.rounding == BlockRule::Rounding::kTruncate) return false;
    if (rule_.rounding == BlockRule::Rounding::kStochastic) return rest > draw;
    if (rest != 0.5F) return rest > 0.5F;
    if (rule_.ties == Ties::kEven) return std::fmod(below, 2.0F) != 0;
    return rule_.ties == Ties::kAway || rule_.ties == (negative ? Ties::kDown : Ties::kUp);
  }

  const BlockRule& rule_;
  const Scales& scales_;
  int64_t block_;
  bool affine_;
  float lowest_;
  float highest_;
};

void RoundOneByOne(const Batch& batch) {
  for (int64_t block = 0; block < batch.blocks; ++block) {
    const OneByOne each(batch, block);
    for (int64_t i = block * batch.size; i < (block + 1) * batch.size; ++i) {
      const float draw = batch.draws == nullptr ? 0 : batch.draws[i];
      batch.y[i] = each.Dequantized(each.Code(each.Scaled(batch.x[i]), draw));
    }
  }
}

void Mark(const Batch& batch) {
  for (int64_t block = 0; block < batch.blocks; ++block) {
    const OneByOne each(batch, block);
    for (int64_t i = block * batch.size; i < (block + 1) * batch.size; ++i) {
      batch.y[i] = each.Covers(each.Scaled(batch.x[i])) ? 1 : 0;
    }
  }
}

float TensorScaleOf(const BlockRule& rule, const Blocks& blocks) {
  if (rule.tensor_scale == BlockRule::TensorScale::kNone) return 1;
  const float scale = MagnitudeOf(blocks.x, blocks.count) / (kLargestE4m3 * rule.target);
  return scale == 0 && rule.keeps_zeros ? 1 : scale;
}

void ForEachBatch(const BlockRule& rule, const Blocks& blocks, float* y,
                  void (*work)(const Batch&)) {
  Scales scales;
  scales.of_tensor = TensorScaleOf(rule, blocks);
  if (rule.zero_point > BlockRule::ZeroPoint::kInteger) {
    scales.middle = (rule.element.highest - rule.element.lowest + 1) / 2;
  }
  const int64_t size = blocks.size;
  const int64_t most = std::clamp<int64_t>(kCachedElements / size, 1, Scales::kMost);
  const bool streams = Streams<FloatTag>(y, blocks.count);
  for (int64_t start = 0; start < blocks.count; start += most * size) {
    const int64_t count = std::min(most, (blocks.count - start) / size);
    if (blocks.amax) {
      std::fill_n(scales.high, count, *blocks.amax);
    } else {
      SetRanges(rule, blocks.x + start, count, size, scales);
    }
    SetScales(rule, count, scales);
    const float* draws = blocks.draws == nullptr ? nullptr : blocks.draws + start;
    work({rule, scales, blocks.x + start, draws, y + start, count, size, streams});
  }
  if (streams) hwy::FlushStream();
}

void QuantizeOnTarget(const BlockRule& rule, const Blocks& blocks, float* y) {
  const BlockRule usual;
  void (*work)(const Batch&) = RoundAsUsual<Arithmetic::kDivide>;
  if (Multiplies(rule)) work = RoundAsUsual<Arithmetic::kReciprocal>;
  if (rule.arithmetic == Arithmetic::kInverse) work = RoundAsUsual<Arithmetic::kInverse>;
  if (rule.rounding != usual.rounding || rule.ties != usual.ties ||
      rule.overflow != usual.overflow || rule.subnormals != usual.subnormals ||
      rule.tensor_scale > BlockRule::TensorScale::kJoint) {
    work = RoundOneByOne;
  }
  ForEachBatch(rule, blocks, y, work);
}

void MarkOnTarget(const BlockRule& rule, const Blocks& blocks, float* marks) {
  ForEachBatch(rule, blocks, marks, Mark);
}

}  // namespace
}  // namespace qparity::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qparity::kernels {

HWY_EXPORT(MagnitudeOnTarget);
HWY_EXPORT(QuantizeOnTarget);
HWY_EXPORT(MarkOnTarget);

float LargestMagnitude(const float* x, int64_t count) {
  return QP_DISPATCH(MagnitudeOnTarget)(x, count);
}

void QuantizeBlocks(const BlockRule& rule, const Blocks& blocks, float* y) {
  QP_DISPATCH(QuantizeOnTarget)(rule, blocks, y);
}

void MarkUnclipped(const BlockRule& rule, const Blocks& blocks, float* marks) {
  QP_DISPATCH(MarkOnTarget)(rule, blocks, marks);
}

}  // namespace qparity::kernels
#endif
