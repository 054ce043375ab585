#pragma once

#include "compare/oracles/quantizers/torch_levels.h"

namespace qparity::referee::pytorch {

// The state of a HistogramObserver.
struct Histogram {
  Interval range;
  Array counts;

  void Add(const Array& x);
  // The part of the range that the observer's search settles on.
  Interval Search(double level_count) const;
};

}  // namespace qparity::referee::pytorch
