#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>

#include "absl/types/span.h"

namespace qparity::referee {

// The least and the greatest of some values, NaN apart.
struct Extremes {
  double least = INFINITY;
  double greatest = -INFINITY;
  bool has_nan = false;

  void Include(double value) {
    least = std::min(least, value);
    greatest = std::max(greatest, value);
    has_nan |= std::isnan(value);
  }
};

// Every observer is replayed at every step, so this keeps several searches going at once.
inline Extremes ExtremesOf(absl::Span<const double> values) {
  constexpr size_t kWays = 8;
  std::array<double, kWays> least;
  std::array<double, kWays> greatest;
  std::array<double, kWays> nans = {};
  least.fill(INFINITY);
  greatest.fill(-INFINITY);
  for (; values.size() >= kWays; values.remove_prefix(kWays)) {
    for (size_t way = 0; way < kWays; ++way) {
      const double value = values.data()[way];
      least[way] = value < least[way] ? value : least[way];
      greatest[way] = value > greatest[way] ? value : greatest[way];
      nans[way] += std::isnan(value) ? 1.0 : 0.0;
    }
  }
  Extremes all = {std::ranges::min(least), std::ranges::max(greatest), std::ranges::max(nans) > 0};
  for (const double value : values) all.Include(value);
  return all;
}

}  // namespace qparity::referee
