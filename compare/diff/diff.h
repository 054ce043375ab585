#pragma once  // Public API.

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/verdict/rules.h"
#include "compare/verdict/verdict.h"

namespace qparity {

struct DiffOptions {
  // They win over the rules that the dumps carry.
  Rules rules;
  // Pairs of a name in the first dump and its name in the second. Each `*` of the second stands
  // for what the same `*` of the first matched.
  std::vector<std::pair<std::string, std::string>> renames;
  // Patterns of the first dump's names whose last two axes the second has the other way round.
  std::vector<std::string> transposed;
  // Patterns of the names, in either dump, of plain HDF5's 16-bit integers and opaque pairs of
  // bytes that hold bfloat16.
  std::vector<std::string> bfloat16;
};

// The verdict on two dumps, ours or plain HDF5, from their tensors.
absl::StatusOr<Verdict> Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                             const DiffOptions& options = {});

}  // namespace qparity
