#pragma once

#include <compare>
#include <string>
#include <vector>

#include "qparity/scenario.h"

namespace qparity::reduce {

// A whole run as plain data that can be cut up, and written as a scenario that needs no other file.
struct Case {
  // With its loss layer last, and its start state in `weights`.
  Model model;
  // Their numbers are their places in the list.
  std::vector<Step> steps;
  Optimizer optimizer;
  uint64_t seed = 0;
  EngineSettings eager;
  EngineSettings compiled;
  Rules rules;
  std::string fault;
};

// What a reduction lessens, the weightiest first.
struct Size {
  // Without the loss.
  int64_t layers = 0;
  int64_t steps = 0;
  int64_t quantizers = 0;
  // The compiler's passes that are switched on.
  int64_t passes = 0;
  // Of the batches and the variables.
  int64_t elements = 0;

  auto operator<=>(const Size&) const = default;
};

absl::StatusOr<Size> SizeOf(const Case& reduced);

// Where a tensor shrinks, the end of each axis that it keeps.
enum class Keep { kFirst, kLast };

// Cuts or repeats each axis to its new size.
Tensor Resized(const Tensor& tensor, const Shape& shape, Keep keep);

// After an edit, gives the targets and the start state the shapes that the layers now ask for.
absl::Status Fit(Case& edited, Keep keep);

// Its readers read its input instead, and the first layer that shares it inherits its state.
void RemoveLayer(Model& model, size_t index);

// Whether the loss is one that a scenario adds by itself, of the output and the target.
bool HasPlainLoss(const Model& model);

// The case as a scenario file.
std::string CaseText(const Case& reduced);

}  // namespace qparity::reduce
