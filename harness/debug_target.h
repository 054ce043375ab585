#pragma once

#include <memory>

#include "compare/judge/diff/opened_dump.h"
#include "compare/tools/debug/target.h"
#include "harness/experiment.h"

// Our two engines, as the debugger sees them.
namespace qparity {

std::unique_ptr<debug::Target> LiveTarget(Experiment experiment);

// It loads the run's data only when a step needs it. The dumps must outlive it.
std::unique_ptr<debug::Target> RecordedTarget(const Both<OpenedDump>& dumps);

}  // namespace qparity
