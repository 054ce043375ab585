#pragma once

#include "engine/quant/builtin.h"

// The quantizers of PyTorch and torchao. docs/quantizers.md gives their formulas.
namespace qparity {

QuantizerTable TorchObservedQuantizers();
QuantizerTable TorchLearnableQuantizers();
QuantizerTable TorchaoQuantizers();

}  // namespace qparity
