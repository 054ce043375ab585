#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compare/tools/debug/target.h"

namespace qparity::debug {

// Set by Ctrl-C. Whatever takes many steps then stops with a Cancelled error.
inline std::atomic<bool> interrupted = false;

// New values for some elements of one tensor, in one step.
struct ValueChange {
  int64_t step = 0;
  bool probe = false;
  Both<bool> sides = {true, true};
  // A tensor that the engines report, a variable's `@before` or `@after`, or an input.
  std::string key;
  std::vector<std::pair<int64_t, float>> elements;
};

// A new attribute of a layer, or of the optimizer.
struct AttributeChange {
  Both<bool> sides = {true, true};
  std::string layer;
  std::string name;
  Setting value;

  // Does nothing to a graph that lacks the layer, or has the value already.
  absl::Status Apply(Graph& graph) const;
};

inline constexpr char kOptimizerLayer[] = "optimizer";

// Empty if the graph has no such layer.
std::optional<Settings> AttributesOf(const Graph& graph, absl::string_view layer);

// Two engines that run on from a given state and can go back to any step since.
class Rerun {
 public:
  struct Plan {
    Both<Side> sides;
    Graph graph;
    bool lockstep = true;
    uint64_t seed = 0;
    int64_t first_step = 0;
    // What the first step starts from. Empty keeps the engines' own start.
    Both<TensorMap> state;
    std::function<absl::StatusOr<Step>(int64_t)> batch;
    std::vector<ValueChange> changes;
  };

  static absl::StatusOr<std::unique_ptr<Rerun>> Create(Plan plan);

  absl::StatusOr<Both<StepRecord>> At(int64_t step);
  const EnginePair& engines() const { return engines_; }

 private:
  Rerun(Plan plan, EnginePair engines);

  absl::Status Seek(int64_t step);
  // Saves a checkpoint if one is due, and applies the changes to the next step's state and batch.
  absl::StatusOr<Step> Prepare();

  Plan plan_;
  EnginePair engines_;
  // The state that these steps start from.
  std::map<int64_t, Both<TensorMap>> checkpoints_;
  int64_t checkpoint_every_;
  // The step that the engines are about to take; empty after a step that failed.
  std::optional<int64_t> next_;
};

}  // namespace qparity::debug
