#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/oracles/numbers/array.h"
#include "compare/oracles/quantizers/quantizer_formula.h"
#include "qparity/model.h"

namespace qparity::referee {

// The discrete choices that one op made in one step.
struct Choices {
  // Values exactly between two levels, and pool windows with two equal winners.
  int64_t ties = 0;
  // Values beyond a quantizer's range.
  int64_t clipped = 0;
  // All that a quantizer rounded, and those of them that were not 0 until then.
  int64_t rounded = 0;
  int64_t flushed = 0;
};

// Replays single ops of a recorded step. Each op is computed from the inputs that the side really
// used (StepRecord::Used, and `@before` for state), so no error carries from one op to the next.
// The graph and the records must outlive it.
class Referee {
 public:
  explicit Referee(const Graph& graph);
  ~Referee();

  // What `entry` should hold. A key in `elided` is never read, even if it was recorded: it is
  // recomputed, and its bound is carried through the op that it was fused into.
  // NotFound if an input was not recorded or the op has no formula.
  absl::StatusOr<Expected> Expect(const StepRecord& record, const Entry& entry,
                                  const Elisions& elided = {}) const;

  // What each of a node's buffers should hold after its call.
  absl::StatusOr<std::vector<Expected>> ExpectBuffers(const StepRecord& record, int node) const;

  // The keys of the record that Expect reads, to be looked up with StepRecord::Used. It knows
  // them even for an op without a formula.
  std::vector<std::string> Inputs(const Entry& entry, const Elisions& elided = {}) const;

  // The inside of a quantizer node's forward pass.
  absl::StatusOr<Rounding> Inside(const StepRecord& record, int node) const;

  // Zero for an op that makes no choice.
  Choices CountChoices(const StepRecord& record, int node) const;

  // How many of a node's choices (level, ReLU or clip mask, pool winner) would have gone another
  // way on the side's own values than on the adopted ones. Costs nothing if none was adopted.
  int64_t CountNearTies(const StepRecord& record, int node) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace qparity::referee
