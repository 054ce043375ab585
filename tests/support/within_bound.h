#pragma once

#include <algorithm>
#include <cmath>

#include "compare/oracles/numbers/array.h"

namespace qparity::testing {

// The distance between two results as a share of their bound: above 1 is a false alarm or a fault.
inline double ShareOfBound(double a, double b, double bound) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  const double share = std::abs(a - b) / bound;
  return std::isnan(share) ? INFINITY : share;
}

inline double ShareOfBound(float found, const referee::Expected& expected, int64_t i) {
  if (found == static_cast<float>(expected.value[i])) return 0;
  return ShareOfBound(found, expected.value[i], expected.bound[i]);
}

// The largest share over all elements.
inline double ShareOfBound(const Tensor& found, const referee::Expected& expected) {
  if (found.shape() != expected.value.shape) return INFINITY;
  double worst = 0;
  for (int64_t i = 0; i < found.size(); ++i) {
    worst = std::max(worst, ShareOfBound(found[i], expected, i));
  }
  return worst;
}

}  // namespace qparity::testing
