// What a quantizer is, and how to make one or add your own; see docs/quantizers.md.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "qparity/core.h"

namespace qparity {

// What a quantizer is applied to.
enum class Role { kInput, kWeight, kOutput };

// "input", "weight" or "output"
const char* RoleName(Role role);

// A quantizer as plain data.
struct QuantizerSpec {
  std::string kind;
  Settings settings;

  bool operator==(const QuantizerSpec&) const = default;
};

struct NamedTensor {
  std::string name;
  Tensor value;
};

// The tensors that a quantizer keeps between steps, with their start values.
struct QuantizerState {
  // Moved by Observe and by nothing else: scale, state, accum.
  std::vector<NamedTensor> buffers;
  // Moved by the optimizer and by nothing else: a learned scale.
  std::vector<NamedTensor> parameters;
};

// One use of a quantizer. Buffers and parameters come in the order of QuantizerState.
struct QuantizerCall {
  ConstView x;
  absl::Span<const ConstView> buffers;
  absl::Span<const ConstView> parameters;
  StepContext context;
};

// Where a gradient rule writes. It overwrites every element of each.
struct QuantizerGradients {
  View x;
  absl::Span<const View> parameters;
};

// A fake quantizer. It is immutable and the engines hold its state, so one object serves both.
// An engine calls Observe, then Apply, and in the backward pass the rule for the role, with the
// buffers as that call's Observe left them. No output overlaps an input.
class Quantizer {
 public:
  virtual ~Quantizer() = default;

  // With every setting spelt out. MakeQuantizer(spec()) gives an equal quantizer.
  virtual QuantizerSpec spec() const = 0;

  // For a kind with a setting that must match the role: spec(), with that setting made to match.
  virtual QuantizerSpec SpecFor(Role /*role*/) const { return spec(); }

  // The state for inputs of this shape, or why they cannot be quantized.
  virtual absl::StatusOr<QuantizerState> InitialState(const Shape& input) const = 0;

  // Updates `buffers`, which start as a copy of call.buffers. Called in eval steps too.
  virtual void Observe(const QuantizerCall& call, absl::Span<const View> buffers) const = 0;

  virtual void Apply(const QuantizerCall& call, const View& y) const = 0;

  // There is no default rule: a change to one quantizer's gradient cannot reach another's.
  virtual void InputGradient(const QuantizerCall& call, const ConstView& dy,
                             const QuantizerGradients& out) const = 0;
  virtual void WeightGradient(const QuantizerCall& call, const ConstView& dy,
                              const QuantizerGradients& out) const = 0;
  virtual void OutputGradient(const QuantizerCall& call, const ConstView& dy,
                              const QuantizerGradients& out) const = 0;

  // Calls the rule for `role`.
  void Gradient(Role role, const QuantizerCall& call, const ConstView& dy,
                const QuantizerGradients& out) const;
};

using QuantizerPtr = std::shared_ptr<const Quantizer>;
using QuantizerFactory = std::function<absl::StatusOr<QuantizerPtr>(const Settings&)>;

absl::StatusOr<QuantizerPtr> MakeQuantizer(const QuantizerSpec& spec);

// `quantizer` itself, or one made from its SpecFor(role) if that differs.
absl::StatusOr<QuantizerPtr> FitToRole(QuantizerPtr quantizer, Role role);

// Lets scenarios and dumps name a quantizer of your own. Fails if the kind is taken.
absl::Status RegisterQuantizer(const std::string& kind, QuantizerFactory factory);

std::vector<std::string> QuantizerKinds();

}  // namespace qparity
