#include "engine/quant/torch_histogram.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

namespace qparity::pytorch {
namespace {

// Into how many slices a bin is cut when its count moves to wider bins.
constexpr int64_t kSlices = 16;
// The share of all counts by which the search moves an end at a time.
constexpr double kQuantileStep = 1e-5;

// Adds in the order of torch.sum on AVX2, since the last bit of a sum can end the search. That
// has four vectors of eight running sums, which it sets aside after every sixteen rows.
float Total(absl::Span<const float> terms) {
  constexpr size_t kLanes = 8;
  constexpr size_t kRow = 4 * kLanes;
  std::array<float, kRow> sums = {};
  std::array<float, kRow> set_aside = {};
  size_t i = 0;
  while (i + kRow <= terms.size()) {
    for (float& sum : sums) sum += terms[i++];
    if (i % (16 * kRow) != 0) continue;
    for (size_t k = 0; k < kRow; ++k) set_aside[k] += std::exchange(sums[k], 0.0F);
  }
  for (size_t k = 0; k < kRow; ++k) sums[k] += set_aside[k];
  for (; i < terms.size() / kLanes * kLanes; ++i) sums[i % kLanes] += terms[i];
  for (size_t k = kLanes; k < kRow; ++k) sums[k % kLanes] += sums[k];
  const float rest = std::accumulate(terms.begin() + i, terms.end(), 0.0F);
  return std::accumulate(sums.begin(), sums.begin() + kLanes, rest);
}

Range RangeWithoutInfinities(absl::Span<const float> x) {
  Range range = kernels::MinMax(x.data(), std::ssize(x));
  if (!std::isinf(range.min) && !std::isinf(range.max)) return range;
  range = {INFINITY, -INFINITY};
  for (const float value : x) {
    if (!std::isinf(value)) range = {std::min(range.min, value), std::max(range.max, value)};
  }
  return {range.min + 0.0F, range.max + 0.0F};  // As MinMax, never -0.
}

// The bin in which torch.histc counts a value of the range.
int64_t BinOf(float value, Range range, int64_t bins) {
  if (range.min == range.max) {
    range = {std::min(value - 1, std::nextafter(value, -INFINITY)),
             std::max(value + 1, std::nextafter(value, INFINITY))};
  }
  const auto count = static_cast<float>(bins);
  const float position = (value - range.min) * count / (range.max - range.min);
  return position < count ? static_cast<int64_t>(position) : bins - 1;
}

// Point `index` of torch.linspace, which measures from the nearer end.
float Edge(Range range, int64_t parts, int64_t index) {
  const float step = (range.max - range.min) / static_cast<float>(parts);
  if (index < (parts + 1) / 2) return std::fma(step, static_cast<float>(index), range.min);
  return std::fma(-step, static_cast<float>(parts - index), range.max);
}

// Adds `counts`, which lie over `from`, to `moved`, which lie over the wider `to`.
void Rebin(absl::Span<const float> counts, Range from, Range to, absl::Span<float> moved) {
  const int64_t bins = std::ssize(counts);
  if (from.min == from.max) {
    moved[BinOf(from.min, to, bins)] += Total(counts);
    return;
  }
  thread_local std::vector<float> edges;
  edges.resize(bins + 1);
  for (int64_t i = 0; i <= bins; ++i) edges[i] = Edge(to, bins, i);
  const int64_t slices = bins * kSlices;
  const float half_slice = 0.5F * ((from.max - from.min) / static_cast<float>(slices));
  for (int64_t slice = 0; slice < slices; ++slice) {
    const float count = counts[slice / kSlices];
    if (count == 0) continue;
    const float middle = Edge(from, slices, slice) + half_slice;
    const int64_t bin = std::upper_bound(edges.begin(), edges.end(), middle) - edges.begin() - 1;
    moved[std::clamp<int64_t>(bin, 0, bins - 1)] += count / kSlices;
  }
}

// The integral of x squared from `begin` to `end`.
float SquareIntegral(float begin, float end) {
  return (end * end * end - begin * begin * begin) / 3;
}

// The squared error of spreading `levels` equal cells over the bins first..last, and moving every
// value to the centre of the nearest cell.
float QuantizationError(absl::Span<const float> counts, Range range, int64_t levels, int64_t first,
                        int64_t last) {
  const int64_t bins = std::ssize(counts);
  const double exact_width = (static_cast<double>(range.max) - range.min) / bins;
  const auto width = static_cast<float>(exact_width);
  const auto cell = static_cast<float>(exact_width * (last - first + 1) / levels);
  if (cell == 0) return 0;
  const float half = cell / 2;
  const float whole_cell = SquareIntegral(-half, half);
  const auto cell_of = [&](double offset) {
    return static_cast<float>(std::clamp<double>(std::floor(offset / cell), 0, levels - 1));
  };
  thread_local std::vector<float> errors;
  errors.assign(bins, 0.0F);
  for (int64_t bin = 0; bin < bins; ++bin) {
    if (counts[bin] == 0) continue;
    const float density = counts[bin] / width;
    const float begin = static_cast<float>(bin - first) * width;
    const float end = begin + width;
    const float begin_cell = cell_of(begin);
    const float end_cell = cell_of(end);
    const float head = density * SquareIntegral(begin - (begin_cell + 0.5F) * cell, half);
    const float between = (end_cell - begin_cell - 1) * (density * whole_cell);
    const float tail = density * SquareIntegral(-half, end - (end_cell * cell + half));
    errors[bin] = head + between + tail;
  }
  return Total(errors);
}

}  // namespace

Range AddToHistogram(absl::Span<const float> x, Range range, absl::Span<float> counts) {
  const Range seen = RangeWithoutInfinities(x);
  const Range wider = {Least(range.min, seen.min), Greatest(range.max, seen.max)};
  // Nothing finite was seen yet, or a NaN was.
  if (!(wider.min <= wider.max)) return wider;

  thread_local std::vector<float> scratch;
  if (range.min <= range.max && (wider.min != range.min || wider.max != range.max)) {
    scratch.assign(counts.begin(), counts.end());
    std::fill(counts.begin(), counts.end(), 0.0F);
    Rebin(scratch, range, wider, counts);
  }
  // Counted apart, so that a bin's fractional count is rounded once.
  scratch.assign(counts.size(), 0.0F);
  for (const float value : x) {
    if (!std::isinf(value)) scratch[BinOf(value, wider, std::ssize(counts))] += 1;
  }
  for (size_t bin = 0; bin < counts.size(); ++bin) counts[bin] += scratch[bin];
  return wider;
}

Range LeastErrorRange(absl::Span<const float> counts, Range range, int64_t levels) {
  if (!(range.min < range.max)) return range;
  const int64_t bins = std::ssize(counts);
  thread_local std::vector<float> cumulative;
  cumulative.resize(bins);
  double running = 0;
  for (int64_t bin = 0; bin < bins; ++bin) {
    running += counts[bin];
    cumulative[bin] = static_cast<float>(running);
  }
  const double total = Total(counts);

  int64_t first = 0;
  int64_t last = bins - 1;
  float least_error = INFINITY;
  for (double lower = 0, upper = 1; lower < upper;) {
    const auto floor = static_cast<float>((lower + kQuantileStep) * total);
    const auto ceiling = static_cast<float>((upper - kQuantileStep) * total);
    int64_t left = first;
    int64_t right = last;
    while (left < last && cumulative[left] < floor) ++left;
    while (right > first && cumulative[right] > ceiling) --right;
    // Only the end that gains more bins moves.
    if (left - first > last - right) {
      right = last;
      lower += kQuantileStep;
    } else {
      left = first;
      upper -= kQuantileStep;
    }
    if (left == first && right == last) continue;
    const float error = QuantizationError(counts, range, levels, left, right);
    if (error > least_error) break;
    least_error = error;
    first = left;
    last = right;
  }
  const float width = (range.max - range.min) / static_cast<float>(bins);
  return {range.min + width * static_cast<float>(first),
          range.min + width * static_cast<float>(last + 1)};
}

}  // namespace qparity::pytorch
