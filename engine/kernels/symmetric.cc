#include "engine/kernels/symmetric.h"

#include <algorithm>
#include <cstddef>

#include "engine/kernels/simd_choice.h"
#include "engine/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/symmetric.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

// It must follow foreach_target.h.
#include "engine/kernels/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace qparity::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Floats = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);

// A NaN in x stays, and one in the limit is passed over. Only x86's Min and Max are sure to do
// that.
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_INLINE Floats AtLeast(Floats x, Floats low) { return hn::Max(low, x); }
HWY_INLINE Floats AtMost(Floats x, Floats high) { return hn::Min(high, x); }
#else
HWY_INLINE Floats AtLeast(Floats x, Floats low) { return hn::IfThenElse(hn::Lt(x, low), low, x); }
HWY_INLINE Floats AtMost(Floats x, Floats high) { return hn::IfThenElse(hn::Gt(x, high), high, x); }
#endif

// Highway's own Round loses the sign of zero on its scalar target.
template <bool kTiesToEven>
HWY_INLINE Floats Rounded(Floats x) {
  const Floats size = hn::Abs(x);
  if constexpr (kTiesToEven) {
    const Floats shift = hn::Set(kTag, 0x1p23F);
    return hn::CopySignToAbs(hn::Sub(hn::Add(size, shift), shift), x);
  }
  // Adding 0.5 itself would round the float just below 0.5 up to 1.
  return hn::CopySignToAbs(hn::Trunc(hn::Add(size, hn::Set(kTag, 0x1.fffffep-2F))), x);
}

template <bool kTiesToEven, bool kDivides>
HWY_INLINE Floats Quantized(const SymmetricGrid& grid, Floats x) {
  const Floats low = hn::Set(kTag, grid.low);
  const Floats high = hn::Set(kTag, grid.high);
  if constexpr (!kTiesToEven) x = AtMost(AtLeast(x, low), high);
  if constexpr (kDivides) x = hn::Div(x, hn::Set(kTag, grid.divisor));
  x = hn::Mul(x, hn::Set(kTag, grid.gain));
  if constexpr (kTiesToEven) x = AtMost(AtLeast(x, low), high);
  const Floats level = Rounded<kTiesToEven>(x);
  return hn::Div(hn::Mul(level, hn::Set(kTag, grid.scale)), hn::Set(kTag, grid.levels));
}

// The grid is a copy, so that the compiler knows that stores to y leave it alone.
template <bool kTiesToEven, bool kDivides>
void QuantizeAll(const SymmetricGrid grid, const float* x, float* y, int64_t count) {
  Map<Tag>(x, x, y, count, [&](Floats value, Floats) HWY_ATTR {
    return Quantized<kTiesToEven, kDivides>(grid, value);
  });
}

void QuantizeOnTarget(const SymmetricGrid& grid, const float* x, float* y, int64_t count) {
  const bool divides = grid.divisor != 1;
  if (grid.ties_to_even) {
    (divides ? QuantizeAll<true, true> : QuantizeAll<true, false>)(grid, x, y, count);
  } else {
    (divides ? QuantizeAll<false, true> : QuantizeAll<false, false>)(grid, x, y, count);
  }
}

HWY_INLINE Floats Larger(Floats largest, const float* x) {
  return AtLeast(largest, hn::Abs(hn::LoadU(kTag, x)));
}

float AbsMaxOnTarget(const float* x, int64_t count) {
  // Four chains hide the latency of each. From the end, which leaves the start in the cache for the
  // pass that follows.
  Floats a = hn::Zero(kTag), b = a, c = a, d = a;
  for (; count >= 4 * kLanes; count -= 4 * kLanes) {
    a = Larger(a, x + count - kLanes);
    b = Larger(b, x + count - 2 * kLanes);
    c = Larger(c, x + count - 3 * kLanes);
    d = Larger(d, x + count - 4 * kLanes);
  }
  for (; count >= kLanes; count -= kLanes) a = Larger(a, x + count - kLanes);
  float padded[kLanes] = {};
  std::copy_n(x, count, padded);
  a = Larger(a, padded);
  return hn::GetLane(hn::MaxOfLanes(kTag, hn::Max(hn::Max(a, b), hn::Max(c, d))));
}

}  // namespace
}  // namespace qparity::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qparity::kernels {

HWY_EXPORT(AbsMaxOnTarget);
HWY_EXPORT(QuantizeOnTarget);

float AbsMax(const float* x, int64_t count) { return QP_DISPATCH(AbsMaxOnTarget)(x, count); }

void SymmetricQuantize(const SymmetricGrid& grid, const float* x, float* y, int64_t count) {
  QP_DISPATCH(QuantizeOnTarget)(grid, x, y, count);
}

}  // namespace qparity::kernels
#endif
