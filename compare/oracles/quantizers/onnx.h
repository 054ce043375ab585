#pragma once

#include "compare/oracles/quantizers/formula_table.h"

namespace qparity::referee {

FormulaTable OnnxFormulas();

}  // namespace qparity::referee
