#pragma once  // Public API.

#include <cstdint>
#include <vector>

namespace qparity {

// An odd number of equal bins from -reach to reach.
struct Histogram {
  float reach = 0;
  std::vector<int64_t> counts;

  // `value` must lie within the reach.
  void Add(float value);
};

struct EntropyChoice {
  float threshold = 0;
  float divergence = 0;
};

// The clip that loses least information, by Kullback-Leibler divergence, when the bins within it
// are merged into `levels`, which is odd and at most their number. It equals MXNet's
// calibrate_entropy, and so keeps that op's float32 sums and its treatment of the end bins.
EntropyChoice ChooseByEntropy(const Histogram& histogram, int64_t levels);

}  // namespace qparity
