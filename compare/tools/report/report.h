#pragma once

#include <functional>
#include <string>

#include "compare/judge/diff/run_folder.h"
#include "qparity/model.h"

namespace qparity {

struct ReportOptions {
  // Runs a step again that the dumps hold only in part. Without it, or where it fails, the page
  // shows what was stored and says so.
  std::function<absl::StatusOr<Both<StepRecord>>(int64_t step)> replay;
  std::function<void(int64_t steps_done)> on_step;
  // A command to go on with, if there is one.
  std::string next;
};

// One HTML page that shows a run and needs no other file.
absl::StatusOr<std::string> ReportPage(const RunFolder& run, const ReportOptions& options = {});

}  // namespace qparity
