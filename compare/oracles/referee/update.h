#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "compare/oracles/numbers/array.h"
#include "qparity/model.h"

// The optimizers, on float64 operands. Operands of different shapes are an error.
namespace qparity::referee {

struct UpdateOperands {
  // Before the update.
  Array parameter;
  Array gradient;
  // In the order of OptimizerSlots. UpdateSlot takes them as the step found them, and
  // UpdateParameter as it left them.
  std::vector<Array> slots;
};

absl::StatusOr<Expected> UpdateSlot(const Optimizer& optimizer, const UpdateOperands& operands,
                                    int slot);
absl::StatusOr<Expected> UpdateParameter(const Optimizer& optimizer,
                                         const UpdateOperands& operands);

}  // namespace qparity::referee
