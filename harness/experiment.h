#pragma once

#include <string>

#include "compare/storage/dump/dump.h"
#include "qparity/compare.h"
#include "qparity/scenario.h"

namespace qparity {

// A scenario made ready to run on our two engines. A dump carries all that it takes to make the
// same one again.
struct Experiment {
  // A fault that is `given`, as --fault takes it, replaces the scenario's own.
  static absl::StatusOr<Experiment> Create(Scenario scenario, const std::string& given = "");
  // Fails if the dump names no scenario, or if this machine lacks the scenario's data.
  // A stage's dump also needs `start`, the state that its first step found.
  static absl::StatusOr<Experiment> FromProperties(const DumpProperties& properties,
                                                   const TensorMap& start = {});
  // One stage as a run of its own, of `model` as the stage's rewrite leaves it.
  static absl::StatusOr<Experiment> ForStage(Scenario scenario, size_t index, Model model,
                                             const std::string& fault = "");

  DumpProperties Properties() const;
  Steps steps() const;

  Scenario scenario;
  std::string fault;
  Graph graph;
  Both<Recipe> recipes;
  // The layer that the fault was planted in.
  std::string fault_layer;
  // The name of the stage that it is, if any. When it comes from a dump, `scenario.model` is the
  // model before any stage, and only `graph` is the stage's.
  std::string stage;
  // Whether kernels have worked on the state that the stage starts from.
  bool computed_start = false;
};

}  // namespace qparity
