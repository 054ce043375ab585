#pragma once

#include <cstdint>

#include "compare/storage/dump/dump.h"
#include "qparity/model.h"

namespace qparity {

// What one name holds in two dumps that share no graph and no bounds.
struct NamedPair {
  // In the first dump.
  int64_t step = 0;
  Both<DumpReader::Stored> stored;
  Both<ExactTensor> tensors;
};

absl::StatusOr<ExactTensor> ReadAllDigits(DumpReader& reader, int64_t step,
                                          const DumpReader::Stored& stored);

// As dump format 1 did.
void RoundToFloat32(ExactTensor& tensor);

// Swaps the last two axes of the second side.
void TransposeSecond(NamedPair& pair);

}  // namespace qparity
