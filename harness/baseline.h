#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/storage/dump/dump.h"
#include "harness/run.h"

namespace qparity {

// A dump of an earlier run that a new run must reproduce.
class Baseline {
 public:
  // `path` is a dump, or a run's folder. `out` is the new run's folder.
  static absl::StatusOr<Baseline> Open(const std::filesystem::path& path,
                                       const std::filesystem::path& out);

  // Fails if a run of this scenario would replace or remove one of the baseline's dumps.
  absl::Status CheckSpared(const Scenario& scenario) const;

  // Whether it holds every tensor. The new run should then too, so that each op can be judged.
  bool captured() const { return captured_; }

  // For a finished run whose engines agree: takes over the verdict on the baseline against it,
  // unless that is an agreement too, and stores it in the new dumps.
  // The new run's rules count, and not the baseline's. Stages are compared one by one.
  absl::Status Check(RunResult& run) const;

 private:
  // The saved dump of each stage and the new one, as far as there are any. The last is `saved_`.
  struct Pair {
    std::string stage;
    Both<std::filesystem::path> paths;
  };
  std::vector<Pair> Pairs(const RunResult& run) const;

  // Where the same run has the dump of this stage; empty if there is no telling.
  std::filesystem::path SavedStage(const std::string& name) const;
  // Whether it lies in a stage's own folder.
  bool IsOfOneStage() const;

  std::filesystem::path saved_;
  std::filesystem::path out_;
  std::string side_;
  DumpProperties properties_;
  bool captured_ = false;
};

}  // namespace qparity
