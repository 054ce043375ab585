#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "qparity/compare.h"
#include "qparity/model.h"
#include "qparity/quantizer.h"

namespace qparity::python {

// One call of a framework's quantizer. Its tensors go by bare names: `input`, `output`, each
// buffer as `scale@before` and `scale`, each parameter as `scale@before`, and if there was a
// backward pass `output.grad` and `input.grad`.
struct RecordedCall {
  QuantizerSpec spec;
  bool training = true;
  TensorMap tensors;
};

// Whether the referee has a formula for these settings, on an input of this shape.
bool RefereeKnows(const QuantizerSpec& spec, const Shape& input);

// Holds each named side's call against the referee, and diagnoses the first tensor that is wrong.
// The finding's tensor is a bare name. A side with an empty name is left out.
absl::StatusOr<std::optional<Finding>> AuditQuantizer(const Both<RecordedCall>& calls,
                                                      const Both<std::string>& names);

}  // namespace qparity::python
