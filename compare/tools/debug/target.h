#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/judge/pair/engine_pair.h"

// The debugger: steps through both sides of a run, next to the referee.
namespace qparity::debug {

// One line of the op list that the leading side runs.
struct Instruction {
  std::string text;
  std::string layer;
  // The other layers whose arithmetic was fused into it.
  std::vector<std::string> fused_layers;
  // The tensors that it reports.
  std::vector<std::string> keys;
};

// Changes attributes. Applying one twice does no more than applying it once.
using GraphEdit = std::function<void(Graph&)>;

// All that the debugger asks of the engines. Each call may fail, as it does on a machine that
// lacks the run's data; the debugger then goes on with what the dumps hold.
class Target {
 public:
  virtual ~Target() = default;

  // The graph that the sides are made from, before either declares anything.
  virtual absl::StatusOr<Graph> Model() = 0;
  // The sides, with `edits` as the last word on what each one computes.
  virtual absl::StatusOr<Both<Side>> Sides(const Both<GraphEdit>& edits) = 0;
  // What the leading side runs for `graph`, which is the model or its probe.
  virtual absl::StatusOr<std::vector<Instruction>> OpList(Graph graph, const GraphEdit& edit,
                                                          const StepContext& context,
                                                          int64_t batch_size) = 0;

  virtual absl::StatusOr<Step> Batch(int64_t step) = 0;
  // A recorded step, run again in full.
  virtual absl::StatusOr<Both<StepRecord>> Replay(int64_t step) = 0;
};

}  // namespace qparity::debug
