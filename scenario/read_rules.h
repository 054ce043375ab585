#pragma once

#include "qparity/compare.h"
#include "scenario/value.h"

namespace qparity::scenario {

// The [[accept]] and [[tolerance]] tables.
absl::StatusOr<Rules> ReadRules(const Value& root);

}  // namespace qparity::scenario
