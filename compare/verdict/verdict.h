#pragma once  // Public API.

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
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
  // Each cause that explains every wrong side. With more than one, `cause` is empty.
  std::vector<std::string> fitting_causes;
};

// What a rule of the user's did to a verdict.
struct RuleUse {
  std::string rule;
  // Whether it replaced a tensor's bound, or let a difference through.
  bool matched = false;
  // The first step of each difference that it let through, by cause (empty if unknown) and tensor.
  std::map<std::pair<std::string, std::string>, int64_t> let_through;
  // For a rule that names no cause: the patterns that would accept only what it has met.
  std::set<std::string> narrower;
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
  // Those of them that ran after it. They did not agree; they were not judged.
  int64_t steps_after = 0;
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
  // Every rule that was in force.
  std::vector<RuleUse> rules;

  // Adds a note unless it is there already.
  void Note(const std::string& note);
  // Adds the rule unless it is there already.
  RuleUse& UseOf(const std::string& rule);
  // Takes over what the rules did in a part of the same check.
  void AddRuleUses(const Verdict& part);
  // Sets `outcome` from `first`, `reason` and `compared`.
  void Conclude();
};

}  // namespace qparity
