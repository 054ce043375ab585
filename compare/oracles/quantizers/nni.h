#pragma once

#include "compare/oracles/quantizers/formula_table.h"

namespace qparity::referee {

FormulaTable NniFormulas();

}  // namespace qparity::referee
