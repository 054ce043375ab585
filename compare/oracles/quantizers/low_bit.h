#pragma once

#include <optional>

#include "compare/oracles/quantizers/formula_table.h"
#include "compare/oracles/quantizers/low_bit_format.h"

namespace qparity::referee {

FormulaTable LowBitFormulas();

// Empty for any other kind.
std::optional<LowBitFormat> LowBitFormatOf(const QuantizerSpec& spec);

// The inside of a quantizer of this format. `amax` stands in for that of x, unless it is 0.
Rounding InFormat(const LowBitFormat& format, const Array& x, double amax = 0,
                  const StepContext& context = {});

}  // namespace qparity::referee
