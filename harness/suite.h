#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "harness/run.h"

namespace qparity {

struct SuiteOptions {
  ScenarioOverrides overrides;
  std::string fault;
  // `compare.out` is the folder of a single scenario, and the parent of several scenarios'
  // folders. It defaults to runs/<name>. `baseline` is read in the same way.
  CompareOptions compare;
  std::optional<std::filesystem::path> baseline;
  // For a single scenario.
  CheckpointFiles checkpoints;
  // How many scenarios run at once. They share `compare.threads`.
  int64_t jobs = 1;
  // Called after each step, by one thread at a time. Returning false stops every scenario.
  std::function<bool(int64_t steps_done, int64_t steps_known, std::optional<float> loss)> progress;
};

struct SuiteEntry {
  std::filesystem::path scenario;
  // The file's name without its ending, made unique.
  std::string name;
  std::filesystem::path out;
  absl::StatusOr<RunResult> result = absl::UnknownError("it has not run");
  double seconds = 0;
};

// Runs each scenario, whatever becomes of the others. The entries are in the order given.
std::vector<SuiteEntry> RunSuite(const std::vector<std::string>& scenarios,
                                 const SuiteOptions& options);

}  // namespace qparity
