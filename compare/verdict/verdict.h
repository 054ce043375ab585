#pragma once  // Public API.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compare/record/sides.h"
#include "engine/core/step_context.h"
#include "engine/core/tensor.h"
#include "engine/model/outline.h"

namespace qparity {

enum class Outcome { kAgree, kDiverge, kInconclusive };

// "agree", "diverge" or "inconclusive"
const char* OutcomeName(Outcome outcome);
// 0, 1 or 3
int ExitCode(Outcome outcome);

// The first difference that nothing excuses.
struct Finding {
  enum class Kind {
    kValue,    // the sides are further apart than the bound
    kAudit,    // a side is further from the referee than the bound
    kShape,    // see `detail`
    kMissing,  // see `detail`
  };

  Kind kind = Kind::kValue;
  int64_t step = 0;
  Mode mode = Mode::kTrain;
  Phase phase = Phase::kForward;
  // Found on built inputs, not on the step's own data.
  bool probe = false;
  std::string layer;
  std::string tensor;
  std::string detail;

  // The worst element, as a flat index and as coordinates.
  int64_t index = 0;
  Shape element;
  Both<double> values = {0, 0};
  double bound = 0;
  std::optional<double> expected;
  // How many elements are beyond their bound, of how many.
  int64_t differing = 0;
  int64_t size = 0;

  // The wrong side's name, or "both"; empty when unknown. `side_reason` says how we know.
  std::string side;
  std::string side_reason;
  // A stable id; empty when unknown. `explanation` puts it, or the evidence, into words.
  std::string cause;
  std::string explanation;
  // The compiler pass without which the difference goes away; empty when there is none.
  std::string pass;
};

// What a run exercised. Ties and clipped values are counted in the audited steps.
struct Coverage {
  int64_t eval_steps = 0;
  int64_t audited_steps = 0;
  int64_t ties = 0;
  int64_t clipped = 0;
  int64_t probed_quantizers = 0;
};

// How far two free-running sides have come apart, as ||a - b|| / ||a||.
struct Drift {
  int64_t step = 0;
  double weights = 0;
  double gradients = 0;
  double loss = 0;
};

struct Verdict {
  Outcome outcome = Outcome::kInconclusive;
  // An audit of one dump leaves the second empty.
  Both<std::string> sides;
  // With the diverging step.
  int64_t steps = 0;
  // Tensors compared, and tensors that a compiler pass did away with.
  int64_t compared = 0;
  int64_t elided = 0;
  // Choices that the sides would have made differently, each within rounding error of a tie.
  int64_t near_ties = 0;
  std::optional<Finding> first;
  // For an inconclusive verdict: why, and what to record.
  std::string reason;
  std::optional<Coverage> coverage;
  std::optional<Drift> drift;
  std::vector<std::string> notes;

  // Adds a note unless it is there already.
  void Note(const std::string& note);
  // Sets `outcome` from `first`, `reason` and `compared`.
  void Conclude();
};

}  // namespace qparity
