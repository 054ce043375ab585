#pragma once

#include <filesystem>

#include "compare/judge/diff/opened_dump.h"
#include "qparity/compare.h"

namespace qparity {

// The follower's dump, then the leader's: eager.h5 and static.h5, or the folder's only two HDF5
// files.
absl::StatusOr<Both<std::filesystem::path>> FindDumps(const std::filesystem::path& folder);

// The two dumps in a run's folder, and what they show.
struct RunFolder {
  // `rules` win over those that the dumps carry.
  static absl::StatusOr<RunFolder> Open(const std::filesystem::path& folder,
                                        const Rules& rules = {});

  // Whether one run wrote both dumps, so that their stored bounds are for each other.
  bool OneRun() const;
  // The verdict's finding, unless it comes from a stage's check whose tensors are not in the dumps.
  const Finding* StoredFinding() const;

  std::filesystem::path path;
  Both<OpenedDump> dumps;
  Rules rules;
  // As Diff gives it.
  Verdict verdict;
};

}  // namespace qparity
