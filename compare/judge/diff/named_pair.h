#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compare/storage/dump/dump.h"
#include "qparity/compare.h"
#include "qparity/model.h"

namespace qparity {

// What one name holds in two dumps that share no graph and no bounds.
struct NamedPair {
  // In the first dump.
  int64_t step = 0;
  Both<DumpReader::Stored> stored;
  Both<std::vector<double>> values;
  // See DumpReader::ReadRemainders.
  Both<std::vector<int64_t>> remainders;
};

// Whether these are integers so large that they may have remainders.
bool MayBeRounded(const DumpReader::Stored& stored, const std::vector<double>& values);

// Swaps the last two axes of the second side.
void TransposeSecond(NamedPair& pair);

// Empty if the sides, which have one shape, are within the tolerance.
std::optional<Finding> PairFinding(const StepContext& context, const Entry& entry,
                                   const Both<std::string>& sides, const NamedPair& pair,
                                   const ToleranceOverride& tolerance);

}  // namespace qparity
