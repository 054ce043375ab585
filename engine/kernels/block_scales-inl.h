// Highway compiles this once for each target, so its guard flips with the target.
#if defined(QPARITY_ENGINE_KERNELS_BLOCK_SCALES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef QPARITY_ENGINE_KERNELS_BLOCK_SCALES_INL_H_
#undef QPARITY_ENGINE_KERNELS_BLOCK_SCALES_INL_H_
#else
#define QPARITY_ENGINE_KERNELS_BLOCK_SCALES_INL_H_
#endif

#include <bit>
#include <cmath>
#include <numbers>

#include "engine/kernels/blocks.h"
#include "hwy/highway.h"

// From the ranges of many blocks to their scales, one block in each lane.
HWY_BEFORE_NAMESPACE();
namespace qparity::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using FloatTag = hn::ScalableTag<float>;
using BitsTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Bits = hn::Vec<BitsTag>;

inline constexpr int64_t kFloatLanes = hn::MaxLanes(FloatTag());
inline constexpr int kMantissaBits = 23;
inline constexpr int32_t kMantissaMask = (1 << kMantissaBits) - 1;
inline constexpr int32_t kExponentBias = 127;
inline constexpr float kLargestE4m3 = 448;

HWY_INLINE Floats All(float value) { return hn::Set(FloatTag(), value); }
HWY_INLINE Bits AllBits(int32_t value) { return hn::Set(BitsTag(), value); }
HWY_INLINE Bits BitsOf(Floats x) { return hn::BitCast(BitsTag(), x); }
HWY_INLINE Floats FromBits(Bits bits) { return hn::BitCast(FloatTag(), bits); }

// `value`, or NaN where `source` is. What Min and Max do with NaN depends on the target.
HWY_INLINE Floats NanWhere(Floats source, Floats value) {
  return hn::Or(value, hn::VecFromMask(FloatTag(), hn::IsNaN(source)));
}
HWY_INLINE Floats AtLeast(Floats x, float least) { return NanWhere(x, hn::Max(x, All(least))); }

// The largest power of two within a normal magnitude.
HWY_INLINE Floats Binade(Floats magnitude) { return hn::And(magnitude, All(INFINITY)); }

// To the nearest value of a narrower type, with ties to even. Adding `lift` times the binade pushes
// the digits that the type lacks out of the sum.
HWY_INLINE Floats Narrowed(Floats magnitude, Floats min_normal, Floats lift) {
  const Floats shift = hn::Mul(hn::Max(Binade(magnitude), min_normal), lift);
  return hn::Sub(hn::Add(magnitude, shift), shift);
}

// To the nearest integer, with ties to even and never -0. It is exact up to 2^22.
HWY_INLINE Floats Whole(Floats x) { return hn::Sub(hn::Add(x, All(0x1.8p23F)), All(0x1.8p23F)); }

// y = (code - middle) * back + zero, where the code is (x - offset) scaled by `into`, rounded, and
// kept from `lowest` to as many levels above it as the type has.
struct Scales {
  static constexpr int64_t kMost = 256;

  // On the way in: each block's largest magnitude, or with a zero point its two ends.
  HWY_ALIGN float high[kMost] = {};
  HWY_ALIGN float low[kMost] = {};

  HWY_ALIGN float into[kMost];
  HWY_ALIGN float back[kMost];
  HWY_ALIGN float lowest[kMost];
  HWY_ALIGN float offset[kMost];
  HWY_ALIGN float zero[kMost];
  float middle = 0;
  float of_tensor = 1;
};

// In the type that the scale is kept in.
HWY_INLINE Floats Stored(BlockRule::Scale type, Floats x) {
  using Scale = BlockRule::Scale;
  if (type == Scale::kFloat32) return x;
  if (type == Scale::kBfloat16) {
    const Bits odd = hn::And(hn::ShiftRight<16>(BitsOf(x)), AllBits(1));
    const Bits up = hn::Add(BitsOf(x), hn::Add(odd, AllBits(0x7FFF)));
    return NanWhere(x, FromBits(hn::AndNot(AllBits(0xFFFF), up)));
  }
  if (type == Scale::kFloat16) {
    const Floats near = Narrowed(hn::Min(hn::Abs(x), All(0x1p16F)), All(0x1p-14F), All(0x1p13F));
    const Floats size = hn::IfThenElse(hn::Ge(near, All(0x1p16F)), All(INFINITY), near);
    return NanWhere(x, hn::CopySignToAbs(size, x));
  }
  const Floats within = hn::Min(x, All(kLargestE4m3));
  if (type == Scale::kE4m3) return NanWhere(x, Narrowed(within, All(0x1p-6F), All(0x1p20F)));
  const Floats step = hn::Mul(hn::Max(Binade(within), All(0x1p-6F)), All(0x1p-3F));
  return NanWhere(x, hn::Mul(hn::Abs(hn::Ceil(hn::Div(within, step))), step));
}

// The exponent of a magnitude with its bias, plus 1 if the mantissa's bits exceed `threshold`.
HWY_INLINE Bits ExponentAbove(Floats x, int32_t threshold) {
  const Bits sum = hn::Add(BitsOf(hn::Abs(x)), AllBits(kMantissaMask - threshold));
  return hn::And(hn::ShiftRight<kMantissaBits>(sum), AllBits(0x1FF));
}

// Whether log2(power * (1 + excess)) in float32 is just that of `power`.
HWY_INLINE auto LostInLog2(Bits biased_power, Floats excess) {
  const Floats log = hn::ConvertTo(FloatTag(), hn::Sub(biased_power, AllBits(kExponentBias)));
  return hn::RebindMask(
      BitsTag(), hn::Eq(hn::Add(log, hn::Mul(excess, All(std::numbers::log2e_v<float>))), log));
}

HWY_INLINE Floats Significand(Floats x) {
  return hn::Or(hn::And(x, FromBits(AllBits(kMantissaMask))), All(1));
}

// 2^(biased - 127), also for the subnormal one.
HWY_INLINE Floats PowerOfTwo(Bits biased) {
  return FromBits(hn::Max(hn::ShiftLeft<kMantissaBits>(biased), AllBits(1 << (kMantissaBits - 1))));
}

// The scale as E8M0 holds it.
HWY_INLINE Bits BiasedExponent(const BlockRule& rule, Floats amax) {
  using Scale = BlockRule::Scale;
  if (rule.scale <= Scale::kEven) {
    const int dropped = std::max(kMantissaBits - rule.element.mantissa_bits - 1, 0);
    int32_t threshold = rule.scale == Scale::kCeil ? 0 : kMantissaMask;
    if (rule.scale == Scale::kEven) threshold -= 1 << dropped;
    return hn::Sub(ExponentAbove(amax, threshold), AllBits(std::ilogb(rule.target)));
  }
  const Floats ratio = hn::Div(amax, All(rule.target));
  const int32_t root = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float>) & kMantissaMask;
  Bits biased = ExponentAbove(ratio, rule.scale == Scale::kNearest ? root : 0);
  if (rule.scale == Scale::kRceilLog2) {
    const Bits below = ExponentAbove(ratio, kMantissaMask);
    biased = hn::IfThenElse(LostInLog2(below, hn::Sub(Significand(ratio), All(1))), below, biased);
  }
  // Subnormal ratios have only 2^-127 and 2^-126 to choose from.
  const float between = rule.scale == Scale::kNearest ? 0x1.6a09e8p-127F : 0x1p-127F;
  const Floats least = All(rule.scale == Scale::kRceilLog2 ? 0x1.00002cp-127F : between);
  const Bits tiny = hn::IfThenElseZero(hn::RebindMask(BitsTag(), hn::Gt(ratio, least)), AllBits(1));
  return hn::IfThenElse(hn::RebindMask(BitsTag(), hn::Lt(ratio, All(0x1p-126F))), tiny, biased);
}

HWY_INLINE void PowerOfTwoScales(const BlockRule& rule, Floats amax, Floats& into, Floats& back) {
  const Bits biased = hn::Min(hn::Max(BiasedExponent(rule, amax), AllBits(0)), AllBits(254));
  back = NanWhere(amax, PowerOfTwo(biased));
  if (!rule.keeps_zeros) back = hn::IfThenElse(hn::Eq(amax, All(0)), All(NAN), back);
  // torchao does not divide by the one subnormal scale.
  const Floats instead = All(rule.scale <= BlockRule::Scale::kEven ? 0x1p126F : 1);
  into = hn::IfThenElse(hn::RebindMask(FloatTag(), hn::Eq(biased, AllBits(0))), instead,
                        PowerOfTwo(hn::Sub(AllBits(254), biased)));
}

// What x is multiplied by, and the code then divided by.
HWY_INLINE Floats InverseScale(const BlockRule& rule, Floats amax) {
  const Floats most = All(static_cast<float>(rule.target / rule.min_amax));
  Floats gain = NanWhere(amax, hn::Min(hn::Div(All(rule.target), amax), most));
  if (rule.power_of_two()) {
    const Bits above = hn::Add(ExponentAbove(gain, kMantissaMask), AllBits(1));
    const auto lost = LostInLog2(above, hn::Sub(hn::Mul(Significand(gain), All(0.5F)), All(1)));
    const Floats power = Binade(gain);
    gain = NanWhere(amax,
                    hn::IfThenElse(hn::RebindMask(FloatTag(), lost), hn::Add(power, power), power));
  }
  return rule.keeps_zeros ? hn::IfThenElse(hn::Eq(gain, All(INFINITY)), All(1), gain) : gain;
}

// `exact` is the scale before it is stored.
HWY_INLINE void SetZeroPoints(const BlockRule& rule, Floats exact, Floats stored, int64_t at,
                              Scales& scales) {
  using ZeroPoint = BlockRule::ZeroPoint;
  const Floats low = hn::Load(FloatTag(), scales.low + at);
  Floats lowest = All(0);
  Floats offset = low;
  Floats zero = hn::Add(low, hn::Mul(stored, All(scales.middle)));
  if (rule.zero_point == ZeroPoint::kInteger) {
    const Floats below = Whole(hn::Div(hn::Min(low, All(0)), exact));
    const Floats steps = All(rule.element.lowest - rule.element.highest);
    lowest = hn::IfThenZeroElse(hn::IsNaN(below), hn::Max(below, steps));
    offset = zero = All(0);
  } else if (rule.zero_point == ZeroPoint::kTinygemm) {
    zero = Stored(rule.scale, hn::Add(low, hn::Mul(exact, All(scales.middle))));
    offset = Stored(rule.scale, hn::Sub(zero, hn::Mul(stored, All(scales.middle))));
  }
  hn::Store(lowest, FloatTag(), scales.lowest + at);
  hn::Store(offset, FloatTag(), scales.offset + at);
  hn::Store(zero, FloatTag(), scales.zero + at);
}

HWY_INLINE void SetScales(const BlockRule& rule, int64_t count, Scales& scales) {
  using Arithmetic = BlockRule::Arithmetic;
  const bool affine = rule.zero_point != BlockRule::ZeroPoint::kNone;
  const Floats target = All(affine ? rule.element.highest - rule.element.lowest : rule.target);
  for (int64_t at = 0; at < count; at += kFloatLanes) {
    Floats span = hn::Load(FloatTag(), scales.high + at);
    if (rule.zero_point == BlockRule::ZeroPoint::kInteger) {
      span = hn::Sub(AtLeast(span, 0), hn::Min(hn::Load(FloatTag(), scales.low + at), All(0)));
    } else if (affine) {
      span = hn::Sub(span, hn::Load(FloatTag(), scales.low + at));
    }
    Floats into;
    Floats back;
    if (rule.arithmetic == Arithmetic::kInverse) {
      into = back = InverseScale(rule, span);
    } else if (span = AtLeast(span, static_cast<float>(rule.min_amax)); rule.power_of_two()) {
      PowerOfTwoScales(rule, span, into, back);
    } else {
      Floats exact = hn::Div(span, target);
      if (scales.of_tensor != 1) exact = hn::Div(exact, All(scales.of_tensor));
      exact = AtLeast(exact, rule.min_scale);
      back = Stored(rule.scale, exact);
      if (affine) SetZeroPoints(rule, exact, back, at, scales);
      if (rule.tensor_scale == BlockRule::TensorScale::kJoint) {
        back = hn::Mul(back, All(scales.of_tensor));
      }
      into = rule.keeps_zeros ? hn::IfThenElse(hn::Eq(back, All(0)), All(1), back) : back;
      if (rule.arithmetic == Arithmetic::kReciprocal) {
        into = hn::Div(All(1), into);
        if (rule.scale >= BlockRule::Scale::kBfloat16) into = Stored(rule.scale, into);
      }
    }
    hn::Store(into, FloatTag(), scales.into + at);
    hn::Store(back, FloatTag(), scales.back + at);
  }
}

}  // namespace qparity::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
