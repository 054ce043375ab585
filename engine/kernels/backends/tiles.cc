#include "engine/kernels/backends/tiles.h"

#include <algorithm>

#include "engine/kernels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/backends/tiles.cc"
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

// Twelve sums, three left factors and one right factor fill AVX2's sixteen registers.
constexpr int kColumns = 4;

// Calls take(row, column, sum over i of left(row, i) * right(column, i)) for one tile, whose rows
// are `apart`. A column past the end repeats the last one, and is not taken.
template <int kRows, typename Left, typename Right, typename Take>
HWY_INLINE void SumTile(int64_t row, int64_t apart, int64_t column, int64_t columns, int64_t terms,
                        const Left& left, const Right& right, const Take& take) {
  const float* lefts[kRows];
  const float* rights[kColumns];
  Floats sums[kRows][kColumns];
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    lefts[r] = left.Start(row + r * apart);
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) sums[r][c] = hn::Zero(kTag);
  }
#pragma GCC unroll 4
  for (int c = 0; c < kColumns; ++c) rights[c] = right.Start(std::min(column + c, columns - 1));
  int64_t i = 0;
  do {
    Floats factors[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) factors[r] = left.Term(lefts[r], i);
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
      const Floats other = right.Term(rights[c], i);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r][c] = hn::MulAdd(factors[r], other, sums[r][c]);
    }
  } while (++i < terms);
#pragma GCC unroll 4
  for (int c = 0; c < kColumns; ++c) {
    if (HWY_UNLIKELY(column + c == columns)) break;
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) take(row + r * apart, column + c, sums[r][c]);
  }
}

// Takes kRows * `tiles` rows from `first` on. A tile's rows lie far apart, since neighbouring taps
// add to the same places and would wait for each other. The operands are copies, so that the
// compiler knows that stores leave them alone.
template <int kRows, typename Left, typename Right, typename Take>
HWY_NOINLINE void SumRows(int64_t first, int64_t tiles, int64_t columns, int64_t terms, Left left,
                          Right right, Take take) {
  for (int64_t row = first; row < first + tiles; ++row) {
    for (int64_t column = 0; column < columns; column += kColumns) {
      SumTile<kRows>(row, tiles, column, columns, terms, left, right, take);
    }
  }
}

template <typename... Operands>
void SumAll(int64_t rows, int64_t columns, int64_t terms, const Operands&... operands) {
  if (rows == 1) return SumRows<1>(0, 1, columns, terms, operands...);
  // Four rows that are left go as two and two.
  const int64_t pairs = (3 - rows % 3) % 3;
  SumRows<3>(2 * pairs, (rows - 2 * pairs) / 3, columns, terms, operands...);
  SumRows<2>(0, pairs, columns, terms, operands...);
}

// Operands of SumAll. Steps and offsets count floats.
struct Scalars {
  const float* data;
  int64_t start_step;
  int64_t term_step;

  HWY_INLINE const float* Start(int64_t index) const { return data + index * start_step; }
  HWY_INLINE Floats Term(const float* start, int64_t i) const {
    return hn::Set(kTag, start[i * term_step]);
  }
};

struct Vectors {
  const float* data;
  int64_t start_step;
  int64_t term_step;

  HWY_INLINE const float* Start(int64_t index) const { return data + index * start_step; }
  HWY_INLINE Floats Term(const float* start, int64_t i) const {
    return hn::Load(kTag, start + i * term_step);
  }
};

struct Gathered {
  const float* data;
  const int64_t* starts;
  const int64_t* terms;

  HWY_INLINE const float* Start(int64_t index) const { return data + starts[index]; }
  HWY_INLINE Floats Term(const float* start, int64_t i) const {
    return hn::Load(kTag, start + terms[i]);
  }
};

HWY_INLINE void AddTo(float* to, Floats sum) {
  hn::Store(hn::Add(hn::Load(kTag, to), sum), kTag, to);
}

void Respond(const Windows& windows, const float* image, const float* weight, float* response) {
  const int64_t taps = std::ssize(windows.taps);
  const int64_t positions = std::ssize(windows.positions);
  SumAll(windows.filters, positions, taps, Scalars{weight, taps, 1},
         Gathered{image, windows.positions.data(), windows.taps.data()},
         [=](int64_t filter, int64_t position, Floats sum) HWY_ATTR {
           hn::Store(sum, kTag, response + (filter * positions + position) * kLanes);
         });
}

void AddToImage(const Windows& windows, const float* response, const float* weight, float* image) {
  const int64_t taps = std::ssize(windows.taps);
  const int64_t positions = std::ssize(windows.positions);
  // The response of this many positions stays in the first cache while every tap reads it.
  constexpr int64_t kBlock = 20;
  for (int64_t first = 0; first < positions; first += kBlock) {
    SumAll(taps, std::min(kBlock, positions - first), windows.filters, Scalars{weight, 1, taps},
           Vectors{response + first * kLanes, kLanes, positions * kLanes},
           [image, by_tap = windows.taps.data(), by_position = windows.positions.data() + first](
               int64_t tap, int64_t position, Floats sum)
               HWY_ATTR { AddTo(image + by_tap[tap] + by_position[position], sum); });
  }
}

void AddToWeight(const Windows& windows, const float* image, const float* response, float* weight) {
  const int64_t taps = std::ssize(windows.taps);
  const int64_t positions = std::ssize(windows.positions);
  // Likewise, with the image under them.
  constexpr int64_t kBlock = 112;
  for (int64_t first = 0; first < positions; first += kBlock) {
    SumAll(windows.filters, taps, std::min(kBlock, positions - first),
           Vectors{response + first * kLanes, positions * kLanes, kLanes},
           Gathered{image, windows.taps.data(), windows.positions.data() + first},
           [=](int64_t filter, int64_t tap, Floats sum)
               HWY_ATTR { AddTo(weight + (filter * taps + tap) * kLanes, sum); });
  }
}

Tiles TilesOnTarget() { return {kLanes, Respond, AddToImage, AddToWeight}; }

}  // namespace
}  // namespace qparity::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qparity::kernels {

HWY_EXPORT(TilesOnTarget);

Tiles Tiles::ForThisCpu() { return HWY_DYNAMIC_DISPATCH(TilesOnTarget)(); }

}  // namespace qparity::kernels
#endif
