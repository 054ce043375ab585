#pragma once

#include <string>

#include "compare/tools/inspect/inspection.h"

namespace qparity {

// One object on one line. JSON has no NaN or infinity, so they are "nan", "inf" and "-inf".
std::string InspectionJson(const Inspection& inspection);

// A row for each tensor; if the query names tensors, for each of their steps; if it asks for
// values, for each element.
std::string InspectionCsv(const Inspection& inspection);

}  // namespace qparity
