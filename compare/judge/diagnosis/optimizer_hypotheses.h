#pragma once

#include <vector>

#include "compare/judge/diagnosis/trial.h"
#include "compare/oracles/referee/update.h"

namespace qparity {

// One update of one parameter as a side made it. Its results are each slot, then the parameter.
struct UpdateCall {
  Optimizer optimizer;
  // With the slots as the step found them.
  referee::UpdateOperands operands;
  // The slots that the parameter's own update read.
  std::vector<referee::Array> updated;

  Prediction Replay() const;
};

void TryOptimizerHypotheses(const UpdateCall& call, Trial& trial);

// What an optimizer that starts afresh makes of a tensor whose gradient is 0.
Prediction Decayed(const Optimizer& optimizer, const referee::Array& value);

}  // namespace qparity
