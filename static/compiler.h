#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "qparity/static.h"

namespace qparity::compiled {

struct Compiled {
  Program program;
  Plan plan;
};

// Fails on a name that is no pass's.
absl::Status CheckOptions(const Options& options);

// Lowers the graph, runs the passes and plans the arena, with a verifier after each.
absl::StatusOr<Compiled> Compile(const Graph& graph, Mode mode, int64_t batch_size,
                                 const Options& options);

}  // namespace qparity::compiled
