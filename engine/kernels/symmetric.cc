#include "engine/kernels/symmetric.h"

#include <algorithm>
#include <cstddef>

#include "engine/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/symmetric.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qparity::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Floats = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);

// An output of this many floats would leave the cache before it is read, so it is written past it.
constexpr int64_t kStreamFrom = int64_t{1} << 22;

// Comparisons, because what Min and Max do with NaN depends on the target.
HWY_INLINE Floats AtLeast(Floats x, Floats low) { return hn::IfThenElse(hn::Lt(x, low), low, x); }
HWY_INLINE Floats AtMost(Floats x, Floats high) { return hn::IfThenElse(hn::Gt(x, high), high, x); }

// Adding 2^23 rounds to even. Highway's own Round loses the sign of zero on its scalar target.
template <bool kTiesToEven>
HWY_INLINE Floats Rounded(Floats x) {
  const Floats shift = hn::Set(kTag, 0x1p23F);
  const Floats size = hn::Abs(x);
  Floats whole = hn::Sub(hn::Add(size, shift), shift);
  if constexpr (!kTiesToEven) {
    const auto tie_went_down = hn::Eq(hn::Sub(size, whole), hn::Set(kTag, 0.5F));
    whole = hn::Add(whole, hn::IfThenElseZero(tie_went_down, hn::Set(kTag, 1.0F)));
  }
  return hn::CopySignToAbs(whole, x);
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

// Fewer elements than a vector holds go through the same body, by way of a padded copy.
template <bool kTiesToEven, bool kDivides>
void QuantizeFew(const SymmetricGrid& grid, const float* x, float* y, int64_t count) {
  if (count == 0) return;
  HWY_ALIGN float padded[kLanes] = {};
  std::copy_n(x, count, padded);
  hn::Store(Quantized<kTiesToEven, kDivides>(grid, hn::Load(kTag, padded)), kTag, padded);
  std::copy_n(padded, count, y);
}

// The grid is a copy, so that the compiler knows that stores to y leave it alone.
template <bool kTiesToEven, bool kDivides>
void QuantizeAll(const SymmetricGrid grid, const float* x, float* y, int64_t count) {
  int64_t i = 0;
  if (count >= kStreamFrom) {
    while (reinterpret_cast<uintptr_t>(y + i) % sizeof(Floats) != 0) ++i;
    QuantizeFew<kTiesToEven, kDivides>(grid, x, y, i);
    for (; i + kLanes <= count; i += kLanes) {
      hn::Stream(Quantized<kTiesToEven, kDivides>(grid, hn::LoadU(kTag, x + i)), kTag, y + i);
    }
    hwy::FlushStream();
  }
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreU(Quantized<kTiesToEven, kDivides>(grid, hn::LoadU(kTag, x + i)), kTag, y + i);
  }
  QuantizeFew<kTiesToEven, kDivides>(grid, x + i, y + i, count - i);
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
  // Four chains hide the latency of each.
  Floats a = hn::Zero(kTag), b = a, c = a, d = a;
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    a = Larger(a, x + i);
    b = Larger(b, x + i + kLanes);
    c = Larger(c, x + i + 2 * kLanes);
    d = Larger(d, x + i + 3 * kLanes);
  }
  for (; i + kLanes <= count; i += kLanes) a = Larger(a, x + i);
  float padded[kLanes] = {};
  std::copy(x + i, x + count, padded);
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

float AbsMax(const float* x, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(AbsMaxOnTarget)(x, count);
}

void SymmetricQuantize(const SymmetricGrid& grid, const float* x, float* y, int64_t count) {
  HWY_DYNAMIC_DISPATCH(QuantizeOnTarget)(grid, x, y, count);
}

}  // namespace qparity::kernels
#endif
