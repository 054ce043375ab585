#include "engine/kernels/affine_grid.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/kernels/simd_choice.h"
#include "engine/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/affine_grid.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

// It must follow foreach_target.h.
#include "engine/kernels/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace qparity::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using FullTag = hn::ScalableTag<float>;
using DoubleTag = hn::ScalableTag<double>;
// As many floats as a vector holds doubles.
using HalfTag = hn::Rebind<float, DoubleTag>;

// A grid in every lane.
template <typename Tag>
struct Lanes {
  using Floats = hn::Vec<Tag>;

  explicit Lanes(const AffineGrid& grid)
      : scale(hn::Set(Tag(), grid.scale)),
        inverse(hn::Set(Tag(), 1 / grid.scale)),
        zero_point(hn::Set(Tag(), grid.zero_point)),
        lowest(hn::Set(Tag(), grid.lowest)),
        highest(hn::Set(Tag(), grid.highest)) {}

  // a * b + c, rounded once on every target. Highway's MulAdd rounds twice where it is cheaper.
  static HWY_INLINE Floats Fma(Floats a, Floats b, Floats c) {
#if HWY_NATIVE_FMA
    return hn::MulAdd(a, b, c);
#else
    constexpr size_t kLanes = hn::MaxLanes(Tag());
    float as[kLanes], bs[kLanes], cs[kLanes];
    hn::StoreU(a, Tag(), as);
    hn::StoreU(b, Tag(), bs);
    hn::StoreU(c, Tag(), cs);
    for (size_t i = 0; i < kLanes; ++i) cs[i] = std::fma(as[i], bs[i], cs[i]);
    return hn::LoadU(Tag(), cs);
#endif
  }

  // Exact up to 2^22, beyond which every grid has ended. Like an integer, it is never -0.
  static HWY_INLINE Floats Rounded(Floats x) {
    const Floats shift = hn::Set(Tag(), 0x1.8p23F);
    return hn::Sub(hn::Add(x, shift), shift);
  }

  HWY_INLINE Floats Level(Floats x) const {
    return hn::Add(Rounded(hn::Mul(x, inverse)), zero_point);
  }
  HWY_INLINE Floats FloatLevel(Floats x) const { return Rounded(Fma(x, inverse, zero_point)); }

  // A comparison first, because what Min does with NaN depends on the target.
  HWY_INLINE Floats Clipped(Floats level) const {
    return hn::IfThenElse(hn::Ge(level, lowest), hn::Min(level, highest), lowest);
  }
  HWY_INLINE auto Inside(Floats level) const { return hn::Eq(level, Clipped(level)); }
  HWY_INLINE Floats Masked(Floats dy, Floats level) const {
    return hn::Mul(dy, hn::IfThenElseZero(Inside(level), hn::Set(Tag(), 1.0F)));
  }

  Floats scale, inverse, zero_point, lowest, highest;
};

using Full = hn::Vec<FullTag>;
using Half = hn::Vec<HalfTag>;

HWY_INLINE hn::Vec<DoubleTag> Widened(Half x) { return hn::PromoteTo(DoubleTag(), x); }

void SnapOnTarget(const AffineGrid& grid, const float* x, float* y, int64_t count) {
  const Lanes<FullTag> g(grid);
  Map<FullTag>(x, x, y, count, [&](Full value, Full) HWY_ATTR {
    return hn::Mul(hn::Sub(g.Clipped(g.Level(value)), g.zero_point), g.scale);
  });
}

void MaskOnTarget(const AffineGrid& grid, const float* x, const float* dy, float* dx,
                  int64_t count) {
  const Lanes<FullTag> g(grid);
  Map<FullTag>(x, dy, dx, count, [&](Full value, Full gradient) HWY_ATTR {
    return g.Masked(gradient, g.Level(value));
  });
}

void ChainOnTarget(absl::Span<const AffineGrid> grids, const float* x, const float* dy, float* dx,
                   int64_t size) {
  int64_t start = 0;
  for (const AffineGrid& grid : grids) {
    const Lanes<FullTag> g(grid);
    Map<FullTag>(x + start, dy + start, dx + start, size, [&](Full value, Full gradient) HWY_ATTR {
      return hn::Mul(hn::IfThenElseZero(g.Inside(g.Level(value)), hn::Mul(gradient, g.scale)),
                     g.inverse);
    });
    start += size;
  }
}

void SnapFloatOnTarget(const AffineGrid& grid, const float* x, float* y, int64_t count) {
  const Lanes<HalfTag> g(grid);
  Map<HalfTag>(x, x, y, count, [&](Half value, Half) HWY_ATTR {
    const auto steps = hn::Sub(Widened(g.Clipped(g.FloatLevel(value))), Widened(g.zero_point));
    return hn::DemoteTo(HalfTag(), hn::Mul(steps, Widened(g.scale)));
  });
}

void MaskFloatOnTarget(const AffineGrid& grid, const float* x, const float* dy, float* dx,
                       int64_t count) {
  const Lanes<FullTag> g(grid);
  Map<FullTag>(x, dy, dx, count, [&](Full value, Full gradient) HWY_ATTR {
    return g.Masked(gradient, g.FloatLevel(value));
  });
}

void GridGradientOnTarget(const AffineGrid& grid, float factor, GridGradient& sum, const float* x,
                          const float* dy, float* dx, int64_t count) {
  const Lanes<HalfTag> g(grid);
  const Half factors = hn::Set(HalfTag(), factor);
  auto scale_sum = hn::Zero(DoubleTag());
  auto zero_point_sum = scale_sum;
  // The tail's padding has dy = 0, and so adds nothing.
  Map<HalfTag>(x, dy, dx, count, [&](Half value, Half gradient) HWY_ATTR {
    const Half level = g.FloatLevel(value);
    const auto inside = g.Inside(level);
    const Half steps = hn::Sub(g.Clipped(level), g.zero_point);
    const Half residual = Lanes<HalfTag>::Fma(steps, g.scale, hn::Neg(value));
    const Half by_scale = hn::IfThenElse(inside, hn::Mul(hn::Mul(gradient, residual), g.inverse),
                                         hn::Mul(gradient, steps));
    const Half by_zero_point = hn::IfThenZeroElse(inside, hn::Mul(hn::Neg(gradient), g.scale));
    scale_sum = hn::Add(scale_sum, Widened(hn::Mul(by_scale, factors)));
    zero_point_sum = hn::Add(zero_point_sum, Widened(hn::Mul(by_zero_point, factors)));
    return g.Masked(gradient, level);
  });
  sum.scale += hn::GetLane(hn::SumOfLanes(DoubleTag(), scale_sum));
  sum.zero_point += hn::GetLane(hn::SumOfLanes(DoubleTag(), zero_point_sum));
}

HWY_INLINE Range RangeOf(const float* x, int64_t count) {
  constexpr FullTag kTag;
  constexpr int64_t kLanes = hn::MaxLanes(kTag);
  Full min = hn::Set(kTag, std::numeric_limits<float>::infinity());
  Full max = hn::Neg(min);
  auto any_nan = hn::FirstN(kTag, 0);
  const auto take = [&](const float* from, const float* and_from) HWY_ATTR {
    const Full a = hn::LoadU(kTag, from);
    const Full b = hn::LoadU(kTag, and_from);
    min = hn::Min(min, hn::Min(a, b));
    max = hn::Max(max, hn::Max(a, b));
    any_nan = hn::Or(any_nan, hn::Or(hn::IsNaN(a), hn::IsNaN(b)));
  };
  // From the end, which leaves the start in the cache for the pass that follows.
  int64_t left = count;
  for (; left >= 2 * kLanes; left -= 2 * kLanes) take(x + left - kLanes, x + left - 2 * kLanes);
  if (left > 0 && count >= kLanes) {
    take(x, x + std::max<int64_t>(left - kLanes, 0));
  } else if (left > 0) {
    float rest[kLanes];
    std::fill_n(rest, kLanes, x[0]);
    std::copy_n(x, count, rest);
    take(rest, rest);
  }
  if (!hn::AllFalse(kTag, any_nan)) return {std::nanf(""), std::nanf("")};
  // Which of 0 and -0 wins depends on the lane; adding 0 settles it.
  return {hn::GetLane(hn::MinOfLanes(kTag, min)) + 0.0F,
          hn::GetLane(hn::MaxOfLanes(kTag, max)) + 0.0F};
}

void MinMaxOnTarget(const float* x, int64_t size, absl::Span<Range> ranges) {
  for (Range& range : ranges) {
    range = RangeOf(x, size);
    x += size;
  }
}

}  // namespace
}  // namespace qparity::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qparity::kernels {

HWY_EXPORT(MinMaxOnTarget);
HWY_EXPORT(SnapOnTarget);
HWY_EXPORT(MaskOnTarget);
HWY_EXPORT(ChainOnTarget);
HWY_EXPORT(SnapFloatOnTarget);
HWY_EXPORT(MaskFloatOnTarget);
HWY_EXPORT(GridGradientOnTarget);

Range MinMax(const float* x, int64_t count) {
  Range range;
  MinMaxOfBlocks(x, count, {&range, 1});
  return range;
}

void MinMaxOfBlocks(const float* x, int64_t size, absl::Span<Range> ranges) {
  QP_DISPATCH(MinMaxOnTarget)(x, size, ranges);
}

void SnapToGrid(const AffineGrid& grid, const float* x, float* y, int64_t count) {
  QP_DISPATCH(SnapOnTarget)(grid, x, y, count);
}

void MaskOffGrid(const AffineGrid& grid, const float* x, const float* dy, float* dx,
                 int64_t count) {
  QP_DISPATCH(MaskOnTarget)(grid, x, dy, dx, count);
}

void ChainThroughBlocks(absl::Span<const AffineGrid> grids, const float* x, const float* dy,
                        float* dx, int64_t size) {
  QP_DISPATCH(ChainOnTarget)(grids, x, dy, dx, size);
}

void SnapToFloatGrid(const AffineGrid& grid, const float* x, float* y, int64_t count) {
  QP_DISPATCH(SnapFloatOnTarget)(grid, x, y, count);
}

void MaskOffFloatGrid(const AffineGrid& grid, const float* x, const float* dy, float* dx,
                      int64_t count) {
  QP_DISPATCH(MaskFloatOnTarget)(grid, x, dy, dx, count);
}

void AddGridGradient(const AffineGrid& grid, float factor, GridGradient& sum, const float* x,
                     const float* dy, float* dx, int64_t count) {
  QP_DISPATCH(GridGradientOnTarget)(grid, factor, sum, x, dy, dx, count);
}

}  // namespace qparity::kernels
#endif
