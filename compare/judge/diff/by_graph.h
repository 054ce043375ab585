#pragma once

#include "compare/judge/diff/opened_dump.h"
#include "qparity/compare.h"

namespace qparity {

// Whether both dumps carry a graph, with the same layers, ops and connections.
bool ShareGraph(const Both<OpenedDump>& dumps);

// The tensors that both records must hold, given how much of the step each run captured.
std::vector<Entry> StoredEntries(const Auditor& auditor, const Both<StepRecord>& records);

// Compares the steps that two such dumps share, in dataflow order and with derived bounds.
absl::Status DiffByGraph(const Both<OpenedDump>& dumps, const Rules& rules, StartState start,
                         Verdict& verdict);

}  // namespace qparity
