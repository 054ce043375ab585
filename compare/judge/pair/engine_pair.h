#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "compare/judge/pair/pair_judge.h"
#include "qparity/compare.h"
#include "qparity/model.h"

namespace qparity {

// Runs a step and records its batch, its tensors and the state around it. With `leader`, the
// engine goes on from the leader's value of each tensor. Equal tensors of records may share their
// memory, so replace one rather than write into it.
absl::StatusOr<StepRecord> RecordStep(Engine& engine, const Step& step,
                                      const StepRecord* leader = nullptr);

// Two engines that take the same steps.
class EnginePair {
 public:
  static absl::StatusOr<EnginePair> Create(const Both<Side>& sides, const Graph& graph,
                                           uint64_t seed, bool lockstep);

  absl::StatusOr<Both<StepRecord>> Run(const Step& step);

  // The two halves of Run. Each touches its own side alone, so they may run on two threads, and the
  // leader may be steps ahead.
  absl::StatusOr<StepRecord> Lead(const Step& step);
  absl::StatusOr<Both<StepRecord>> Follow(const Step& step, StepRecord leader);

  Engine& engine(int side);
  // As declared.
  const Both<Graph>& graphs() const { return graphs_; }
  Both<ElisionsByMode> Elided() const;

 private:
  absl::StatusOr<StepRecord> Record(int side, const Step& step, const StepRecord* leader);

  Both<std::string> names_;
  Both<Graph> graphs_;
  Both<std::unique_ptr<Engine>> engines_;
  // Each side's last `@after` as its next `@before`. Empty once anybody else has had the engine.
  Both<TensorMap> next_start_;
  bool lockstep_ = true;
};

}  // namespace qparity
