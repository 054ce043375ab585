#pragma once

#include <cstdint>
#include <optional>

#include "qparity/compare.h"
#include "qparity/model.h"

namespace qparity {

// The share of right classes, for a model whose loss is a cross-entropy.
class Accuracy {
 public:
  void Add(const Graph& graph, const StepRecord& record);
  // Empty if nothing was classified.
  std::optional<double> share() const;

 private:
  int64_t right_ = 0;
  int64_t seen_ = 0;
};

// Runs the steps on one engine, and records nothing but what it takes to score them.
absl::StatusOr<std::optional<double>> MeasureAccuracy(const Graph& graph, Engine& engine,
                                                      const Steps& steps);

}  // namespace qparity
