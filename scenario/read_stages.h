#pragma once

#include "absl/status/statusor.h"
#include "scenario/read_schedule.h"

namespace qparity::scenario {

// Reads the [[stage]] tables of a scenario that has all else, and tries their rewrites on its
// model.
absl::Status ReadStages(const Value& root, const Data& data, Scenario& into);

absl::StatusOr<Optimizer> ReadOptimizer(const Value& table);

}  // namespace qparity::scenario
