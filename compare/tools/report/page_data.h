#pragma once

#include <string>
#include <vector>

#include "compare/tools/report/history.h"
#include "compare/tools/report/snapshot.h"

namespace qparity::report {

// All that the page's script shows, as the JSON that page/1_run.js reads. It holds no `<`, so it
// can stand in a script element. `graph` may be null, and `modules` empty.
std::string PageData(const RunFolder& run, const Graph* graph, const LabelledLines& modules,
                     const std::vector<StepContext>& steps, const History& history,
                     const std::vector<Snapshot>& snapshots);

}  // namespace qparity::report
