#pragma once

#include <functional>
#include <string>

#include "compare/judge/diff/run_folder.h"
#include "harness/reduce/case.h"

namespace qparity {

// In the first line of every file that a reduction writes.
inline constexpr char kReductionMark[] = "Written by qparity reduce";

struct Reduction {
  // A scenario file that needs no other.
  std::string scenario;
  // Of a plain run of it.
  Verdict verdict;
  reduce::Size before;
  reduce::Size after;
  int64_t trials = 0;
};

// Shrinks a run that diverged until no single edit keeps the finding's layer, tensor, side and
// cause. FailedPrecondition if the dumps or this machine lack what that takes.
absl::StatusOr<Reduction> Reduce(const RunFolder& run,
                                 const std::function<void(const reduce::Size&)>& on_smaller = {});

// A GoogleTest source that fails for as long as the scenario at `path` does not agree.
std::string RegressionTest(const Reduction& reduction, const std::filesystem::path& path);

}  // namespace qparity
