#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/types/span.h"
#include "qparity/rewrite.h"

namespace qparity {
namespace {

using Distribution = std::vector<float>;

// Gives each empty bin a little, at the cost of the others, and scales the sum to 1. False if that
// cannot be done.
bool SmoothAndNormalize(Distribution& bins) {
  constexpr float kShare = 0.0001F;
  const auto empty = static_cast<float>(std::count(bins.begin(), bins.end(), 0.0F));
  const float cost = kShare * empty / (static_cast<float>(bins.size()) - empty);
  if (cost >= 1) return false;
  for (float& bin : bins) bin += bin == 0 ? kShare : -cost;
  const float total = std::accumulate(bins.begin(), bins.end(), 0.0F);
  for (float& bin : bins) bin /= total;
  return true;
}

// The bins that are kept, with what is clipped piled onto the two ends.
Distribution Clipped(const Distribution& all, size_t cut) {
  Distribution kept(all.data() + cut, all.data() + all.size() - cut);
  kept.front() = std::accumulate(all.data(), all.data() + cut + 1, 0.0F);
  kept.back() =
      std::accumulate(all.data() + all.size() - cut, all.data() + all.size(), kept.back());
  return kept;
}

// The kept bins as `levels` levels can tell them: each level's count, spread over those of its bins
// that `clipped` fills. The last level takes the bins that are left over.
Distribution Merged(absl::Span<const float> kept, const Distribution& clipped, size_t levels) {
  Distribution merged(kept.size());
  const size_t width = kept.size() / levels;
  for (size_t level = 0; level < levels; ++level) {
    const size_t begin = level * width;
    const size_t end = level + 1 == levels ? kept.size() : begin + width;
    int64_t count = 0;
    float filled = 0;
    // MXNet counts the lowest bin among the clipped ones.
    for (size_t bin = std::max<size_t>(begin, 1); bin < end; ++bin) {
      count += static_cast<int64_t>(kept[bin]);
      filled += kept[bin] != 0 ? 1 : 0;
    }
    for (size_t bin = begin; filled > 0 && bin < end; ++bin) {
      if (clipped[bin] != 0) merged[bin] = static_cast<float>(count) / filled;
    }
  }
  return merged;
}

float Divergence(const Distribution& all, size_t cut, size_t levels) {
  Distribution p = Clipped(all, cut);
  Distribution q = Merged({all.data() + cut, p.size()}, p, levels);
  if (!SmoothAndNormalize(q) || !SmoothAndNormalize(p)) return INFINITY;
  float sum = 0;
  for (size_t bin = 0; bin < p.size(); ++bin) sum += p[bin] * std::log(p[bin] / q[bin]);
  return sum;
}

}  // namespace

void Histogram::Add(float value) {
  const double share = reach > 0 ? (static_cast<double>(value) / reach + 1) / 2 : 0.5;
  const auto bin = static_cast<size_t>(share * static_cast<double>(counts.size()));
  ++counts[std::min(bin, counts.size() - 1)];
}

EntropyChoice ChooseByEntropy(const Histogram& histogram, int64_t levels) {
  const Distribution all(histogram.counts.begin(), histogram.counts.end());
  // `cut` bins are clipped at each end. Of equal choices the narrowest wins.
  size_t best_cut = (all.size() - levels) / 2;
  float least = std::numeric_limits<float>::max();
  for (size_t cut = best_cut + 1; cut-- > 0;) {
    const float divergence = Divergence(all, cut, levels);
    if (!(divergence < least)) continue;
    least = divergence;
    best_cut = cut;
  }
  const double width = 2.0 * histogram.reach / static_cast<double>(all.size());
  return {static_cast<float>(static_cast<double>(all.size() - best_cut) * width - histogram.reach),
          least};
}

}  // namespace qparity
