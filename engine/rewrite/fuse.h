#pragma once  // Public API.

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model/model.h"

namespace qparity {

enum class FuseFor {
  // A batch norm goes on training, and the weight quantizer will see the folded weight.
  kTraining,
  // A batch norm is folded into the convolution's weight and bias.
  kInference,
};

struct FusionDecision {
  std::vector<std::string> layers;
  // Why they stay apart; empty if they were fused.
  std::string declined;
};

struct FusedModel {
  Model model;
  std::vector<FusionDecision> decisions;
};

// Fuses each conv2d + batch_norm, conv2d + batch_norm + relu, conv2d + relu and linear + relu.
// Every layer keeps its name, attributes and hooks. For inference the model needs its state.
absl::StatusOr<FusedModel> Fuse(Model model, FuseFor purpose);

// Folds the batch norms that were fused for training. The model needs its state.
absl::StatusOr<Model> FoldBatchNorms(Model model);

// One line for each decision.
std::string FusionsText(const std::vector<FusionDecision>& decisions);

}  // namespace qparity
