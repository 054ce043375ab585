#pragma once

#include "engine/quant/builtin.h"

namespace qparity {

// float8, MX, NVFP4 and int4. docs/quantizers.md gives their formulas.
QuantizerTable LowBitQuantizers();

}  // namespace qparity
