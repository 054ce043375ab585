#include <cmath>
#include <numbers>

#include "qparity/core.h"

namespace qparity {

RandomStream::RandomStream(uint64_t seed, absl::string_view name, int64_t step)
    : key_(Mix(seed + kGolden)) {
  for (const unsigned char letter : name) key_ = Mix(key_ + kGolden + letter);
  key_ = Mix(key_ + kGolden * static_cast<uint64_t>(step + 1));
}

float RandomStream::Normal(int64_t index) const {
  const uint64_t bits = Bits(index);
  const double radius = (static_cast<double>(bits >> 32) + 1) * 0x1p-32;
  const double angle = static_cast<double>(bits & 0xFFFFFFFF) * 0x1p-32 * 2 * std::numbers::pi;
  return static_cast<float>(std::sqrt(-2 * std::log(radius)) * std::cos(angle));
}

}  // namespace qparity
