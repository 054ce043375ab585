#pragma once  // Public API.

#include <cstdint>

#include "absl/strings/string_view.h"

namespace qparity {

// A counter-based stream: every draw is a pure function of seed, name, step and index, so any
// engine gets the same numbers in any order.
class RandomStream {
 public:
  RandomStream(uint64_t seed, absl::string_view name, int64_t step = 0);

  uint64_t Bits(int64_t index) const { return Mix(key_ + kGolden * static_cast<uint64_t>(index)); }
  // In [0, 1).
  float Uniform(int64_t index) const { return static_cast<float>(Bits(index) >> 40) * 0x1p-24F; }
  // In [0, limit).
  int64_t Below(int64_t index, int64_t limit) const {
    return static_cast<int64_t>(Bits(index) % static_cast<uint64_t>(limit));
  }
  // Mean 0, variance 1.
  float Normal(int64_t index) const;

 private:
  static constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

  // The SplitMix64 finalizer.
  static uint64_t Mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace qparity
