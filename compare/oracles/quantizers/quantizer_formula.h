#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/oracles/numbers/array.h"
#include "qparity/quantizer.h"

namespace qparity::referee {

struct QuantizerOperands {
  Array x;
  std::vector<Array> buffers;
  std::vector<Array> parameters;
  StepContext context;
};

// The inside of a quantizer, for each element. Where `active` is false only `output` is set.
struct Rounding {
  bool has_blocks() const { return code.size() > 0; }

  // False where the quantizer lets its input through: an observer, or one not yet switched on.
  bool active = true;
  // x on the axis of levels, as the formula hands it to its rounding but without any clip. Ties
  // are at halves.
  Array position;
  // The lowest and the highest level on that axis.
  Array lowest;
  Array highest;
  // The level chosen.
  Array level;
  // How much the output grows from one level to the next.
  Array spacing;
  Expected output;

  // Only for a low-bit format, whose levels need not be evenly spaced: the scale of each element's
  // block, x divided by it, and the element type's value that it is rounded to.
  Array block_scale;
  Array scaled;
  Array code;
};

// A quantizer's declared formula, written out a second time. It computes in float64 and rounds to
// float32 wherever the formula does, so its bounds are 0 except after a sum or a transcendental.
class QuantizerFormula {
 public:
  virtual ~QuantizerFormula() = default;

  // The buffers after the call, from those before it.
  virtual std::vector<Expected> Observe(const QuantizerOperands& before) const = 0;
  // These two take the buffers as Observe left them.
  virtual Rounding Apply(const QuantizerOperands& observed) const = 0;
  // The gradient of x, then of each parameter.
  virtual std::vector<Expected> Gradients(Role role, const QuantizerOperands& observed,
                                          const Array& dy) const = 0;
};

// `spec` has every setting spelt out. NotFound for a kind that the referee does not know.
absl::StatusOr<std::unique_ptr<QuantizerFormula>> FormulaFor(const QuantizerSpec& spec);

}  // namespace qparity::referee
