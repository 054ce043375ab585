#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "qparity/compare.h"

namespace qparity {

// All that a run needs to go on, as batches and dropout follow from the seed and the step's number.
struct Checkpoint {
  // Fails, naming the file, on anything but a whole checkpoint of a version that is known here.
  static absl::StatusOr<Checkpoint> Load(const std::filesystem::path& path);
  // Fails if there is a file that is no checkpoint, or no folder to put one in.
  static absl::Status CheckTarget(const std::filesystem::path& path);

  // What a run that saves to `path` would replace, if anything. Fails as CheckTarget and Load do.
  static absl::StatusOr<std::optional<Checkpoint>> Existing(const std::filesystem::path& path);

  // The file is the old checkpoint or the new one, whenever the program is killed.
  absl::Status Save(const std::filesystem::path& path) const;
  // Fails unless it was made with these layers, this optimizer's slots and this seed.
  absl::Status CheckFits(const Graph& other, uint64_t other_seed) const;

  // Fails if a run that went on from it would pass over a finding.
  absl::Status CheckAgreed() const;
  // Fails if it is beyond the end of a stage or run of so many steps.
  absl::Status CheckReached(int64_t steps) const;

  Graph graph;
  uint64_t seed = 0;
  // The name of the stage; empty for a scenario without stages.
  std::string stage;
  RunPoint point;
  // The headline of a finding in the steps before it, which came to light after it was saved.
  std::string finding;
};

// Says why a run does not replace the checkpoint at `path`.
absl::Status KeptBecause(const std::filesystem::path& path, const absl::Status& why);

// The files of a run; each may be empty.
struct CheckpointFiles {
  std::filesystem::path save;
  std::filesystem::path resume;
  // The step that `save` holds already. It is not replaced by an earlier one.
  int64_t saved_step = 0;
};

}  // namespace qparity
