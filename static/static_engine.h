#pragma once  // Public API.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/kernels/kernels.h"
#include "engine/model/engine.h"
#include "static/passes/passes.h"
#include "static/passes/planner.h"

// The static engine: it compiles a whole step, for each mode and batch size that it meets.
namespace qparity::compiled {

struct Options {
  // Null means the default backend.
  std::shared_ptr<Kernels> kernels;
  // From PassNames(), or "all".
  std::vector<std::string> disabled_passes;

  // By name: a function to run in place of a pass, unless that pass is disabled. From there on the
  // compiler checks only that the program can run, not that it still means what the graph does.
  std::map<std::string, Pass> replaced_passes;
  // Likewise in place of PlanWithReuse, unless "buffer-reuse" is disabled. Its values may overlap.
  Planner planner;

  // Keeps NaN in every part of the arena that holds no live value, to show reads of stale memory.
  bool poison_arena = false;
};

absl::StatusOr<std::unique_ptr<Engine>> MakeEngine(const Graph& graph, uint64_t seed,
                                                   Options options = {});

// In the order that they run in.
std::vector<std::string> PassNames();

// The op list of one step.
struct Listing {
  struct Line {
    // "%7 [32, 10] = relu(matmul(%3, %5^T) + %6)"
    std::string text;
    std::string layer;
    // The other layers whose arithmetic was fused into it.
    std::vector<std::string> fused_layers;
    // What a tap is given right after it, in order.
    std::vector<std::string> keys;
  };

  // One for each instruction, in the order that they run in.
  std::vector<Line> lines;
  Elisions elided;
  int64_t arena_bytes = 0;

  // A summary, the numbered lines, then what was elided.
  std::string Text() const;
};

// What an engine with these options runs.
absl::StatusOr<Listing> ListOps(const Graph& graph, Mode mode, int64_t batch_size,
                                const Options& options = {});

}  // namespace qparity::compiled
