#pragma once

#include "compare/oracles/quantizers/formula_table.h"

namespace qparity::referee {

FormulaTable TorchObservedFormulas();
FormulaTable TorchLearnableFormulas();
FormulaTable TorchaoFormulas();

}  // namespace qparity::referee
