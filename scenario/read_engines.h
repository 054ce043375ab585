#pragma once

#include "qparity/scenario.h"
#include "scenario/value.h"

namespace qparity::scenario {

// Reads the tables [eager] and [static], which need none of the scenario's data.
absl::Status ReadEngines(const Value& root, Scenario& into);

}  // namespace qparity::scenario
