#pragma once

#include "compare/oracles/numbers/array.h"
#include "compare/oracles/quantizers/low_bit_format.h"

namespace qparity::formats {

// The blocks of a telling input take turns through this many kinds, and the seed says which kind
// the first is. So a format with one block needs as many seeds.
inline constexpr int kKindsOfBlock = 8;
inline constexpr int kSeedOfZeros = 3;

// An input on which a format's conventions show: ties, subnormals, values that overflow, blocks of
// zeros, and scales at and between powers of two. `amax` is that of a format with a history.
referee::Array TellingInput(const referee::LowBitFormat& format, const Shape& shape, int seed,
                            double amax = 0);

}  // namespace qparity::formats
