#pragma once

#include <functional>

#include "compare/judge/diff/opened_dump.h"
#include "qparity/compare.h"

namespace qparity {

struct AuditOptions {
  // Runs a step again that the dump holds only in part. Its result counts only if it has the bits
  // of every tensor that the dump does hold.
  std::function<absl::StatusOr<StepRecord>(int64_t step)> replay;
  std::function<void(int64_t steps_done)> on_step;
};

// Holds every op of every step of one dump to the referee. This finds a fault that both sides
// share, which no comparison can.
absl::StatusOr<Verdict> Audit(const OpenedDump& dump, const AuditOptions& options = {});

// Whether a replayed step has the bits of every result that was stored of it.
bool Reproduces(const StepRecord& replayed, const StepRecord& stored);

}  // namespace qparity
