#pragma once

#include <string>

#include "qparity/scenario.h"

// Takes a model through a scenario's stages, and checks nothing; workflow.h does that.
namespace qparity {

struct TrainedModel {
  // With its state.
  Model model;
  int64_t next_step = 0;
};

// Goes through the stages on the static engine alone. It checks nothing and writes no file.
absl::StatusOr<TrainedModel> TrainThroughStages(const Scenario& scenario);

// What is fused and quantized, what is not, and why. It trains next to nothing.
absl::StatusOr<std::string> PlanText(const Scenario& scenario);

namespace stages {

// A model on its way through the stages.
struct Progress {
  Model model;
  // The steps of the last training stage: a quantizer with a schedule is taken to be that old.
  int64_t age = 0;
  // What the last stage decided.
  std::string decisions;
};

// Without any planted fault.
EngineFactory PlainFactory(const Scenario& scenario, int side);

absl::StatusOr<Progress> Start(const Scenario& scenario);

// The part of a stage that comes before its steps.
absl::Status Rewrite(const Scenario& scenario, const Stage& stage, Progress& progress);

// Gives the layers that a stage leaves, but not its values: it takes only its last step.
absl::Status Rehearse(const Scenario& scenario, Stage stage, Progress& progress);

}  // namespace stages
}  // namespace qparity
