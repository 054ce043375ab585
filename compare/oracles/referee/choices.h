#pragma once

#include <cstdint>

#include "compare/oracles/referee/ops.h"
#include "compare/oracles/referee/replay.h"

// Counts the discrete choices of quantizers, rectifiers and max pools.
namespace qparity::referee {

// Quantizers and max pools.
inline bool RoundsOrPicks(const Op& op) {
  return std::holds_alternative<ops::Quantize>(op) || std::holds_alternative<ops::MaxPool2d>(op);
}

// Operands that don't fit the node count as nothing, here and below.
Choices ChoicesOf(const Node& node, const Operands& operands);

// Elements that a rectifier passes in one tensor and not in the other.
int64_t MaskFlips(const Op& rectifier, const Tensor& a, const Tensor& b);

// Windows of a max pool whose winner is another in `other` than in the operand.
int64_t WinnerFlips(const Node& pool, const Operands& operands, const Tensor& other);

// Elements that a quantizer puts on another level than the one that `output` shows.
int64_t LevelFlips(const Node& quantizer, const Operands& operands, const Tensor& output);

}  // namespace qparity::referee
