#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "compare/oracles/numbers/array.h"
#include "compare/oracles/quantizers/quantizer_formula.h"
#include "qparity/model.h"

// One op at a time, on float64 operands. Operands that don't fit the op are an error, and a
// quantizer without a formula is NotFound. To ask "what if eps were 1e-3?", pass an altered Node.
namespace qparity::referee {

struct Operands {
  // As Node::inputs: the data inputs, then the parameters.
  std::vector<Array> inputs;
  // As Node::buffers. Observe takes them as the call found them, the others as Observe left them.
  std::vector<Array> buffers;
  // The step's. A node that is pinned to a mode overrides it.
  StepContext context;
};

// The node's buffers after the call.
absl::StatusOr<std::vector<Expected>> Observe(const Node& node, const Operands& operands);

absl::StatusOr<Expected> Forward(const Node& node, const Operands& operands);

// What this call gives to the gradient of operand `port`, where `dy` is that of its output.
absl::StatusOr<Expected> Backward(const Node& node, const Operands& operands, const Array& dy,
                                  int port);

// The inside of a quantizer node's forward pass.
absl::StatusOr<Rounding> Inside(const Node& node, const Operands& operands);

// A value's gradient, from one part for each of its uses.
absl::StatusOr<Expected> SumOfParts(const std::vector<Array>& parts);

// The shape of the node's output, if the operands fit it.
absl::StatusOr<Shape> OutputShape(const Node& node, const Operands& operands);

// ReLU, leaky ReLU and clip. Their output has the same mask as their input, so Backward may be
// given either.
bool IsRectifier(const Op& op);

}  // namespace qparity::referee
