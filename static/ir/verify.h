#pragma once

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "qparity/model.h"
#include "qparity/static.h"

namespace qparity::compiled {

// Checks that the program can be run: each value is made once and before it is read, each
// instruction has the operands that it needs, and formulas and reshapes fit their shapes.
absl::Status VerifyForm(const Program& program);

// Checks a well-formed program against its graph: each entry of the outline is made exactly once
// or elided with good right, no other key is made, and each update of state is written once.
absl::Status VerifyKeys(const Program& program, const Graph& graph,
                        absl::Span<const Entry> outline);

}  // namespace qparity::compiled
