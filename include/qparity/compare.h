// Comparing two sides, and the verdict; see docs/verdicts.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/model.h"

// ---- Verdicts ----

namespace qparity {

enum class Outcome { kAgree, kDiverge, kInconclusive };

// "agree", "diverge" or "inconclusive"
const char* OutcomeName(Outcome outcome);
// 0, 1 or 3
int ExitCode(Outcome outcome);

// Where a side made a call. What is unknown is empty.
struct CallSite {
  // "aten.floor"
  std::string op;
  // "model.py:41", and the text of that line.
  std::string source;
  std::string code;
  // The generated kernel that computes it.
  std::string kernel;
};

// A difference that nothing excuses.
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
  // The compiler's pass or stage that brings the difference in; empty when there is none. Without
  // a `pass_reason`, which says how we know, the difference goes away without that pass.
  std::string pass;
  std::string pass_reason;
  // Each cause that explains every wrong side. With more than one, `cause` is empty.
  std::vector<std::string> fitting_causes;

  // The wrong side's call. Where neither is wrong it is the candidate's, and `other_call` is the
  // first of the reference's that has no equal.
  CallSite call;
  CallSite other_call;
  // The side that made the call, if it was judged alone. The other's value then means nothing.
  std::optional<int> judged_alone;
  // For a difference that only a replay in float64 shows: its size beside the working type's
  // rounding.
  std::string scale;
  // For a candidate in several processes: the rank that shows it.
  std::optional<int64_t> rank;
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

// What one quantizer made of the values that were counted.
struct QuantizerUse {
  std::string layer;
  // Empty unless it is a low-bit format.
  std::string format;
  int64_t values = 0;
  // Beyond its range.
  int64_t overflowed = 0;
  // Other than 0, and made 0.
  int64_t flushed = 0;
};

// How far two free-running sides have come apart, as ||a - b|| / ||a||.
struct Drift {
  int64_t step = 0;
  double weights = 0;
  double gradients = 0;
  double loss = 0;
};

// What the judging of single calls was worth.
struct Worth {
  // Those in which every call was held to an oracle.
  int64_t examined_steps = 0;
  // How many calls each oracle answered for. Those that had none are under "none".
  std::map<std::string, int64_t> calls;
  // The ops of those.
  std::set<std::string> without_oracle;
  // The smallest relative error that would have shown: in half of the calls, and in the call where
  // it is largest.
  double median_error = 0;
  double smallest_error = 0;
  std::string layer;
  std::string op;
  // Of a compiled side's ops in the models' passes: how many ran in graphs, and how many eagerly.
  int64_t compiled_ops = 0;
  int64_t eager_ops = 0;
};

// How one layer of a deployed model stands to the trained one, on equal inputs. Each figure is that
// of the layer's worst tensor.
struct LayerGap {
  std::string layer;
  // The share of levels that differ. It is 0 for a layer that has none.
  double levels_off = 0;
  bool quantized = false;
  // The trained values' power over that of the difference, which is infinite if there is none.
  double sqnr_db = 0;
};

// How far the outputs of a trained and a deployed model are apart when each runs on its own.
struct OutputGap {
  double largest = 0;
  double sqnr_db = 0;
  // In how many of the first output's `predictions` the top class is the same.
  int64_t same_class = 0;
  int64_t predictions = 0;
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
  // Those that do not follow from it or from each other, if the check went on to look for them.
  std::vector<Finding> later;
  // For an inconclusive verdict: why, and what to record.
  std::string reason;
  std::optional<Coverage> coverage;
  std::optional<Drift> drift;
  std::vector<std::string> notes;
  // Every rule that was in force.
  std::vector<RuleUse> rules;
  std::optional<Worth> worth;
  // For a deployed model. The layers are in running order.
  std::vector<LayerGap> layers;
  std::optional<OutputGap> outputs;
  // In running order.
  std::vector<QuantizerUse> quantizers;

  // Adds a note unless it is there already.
  void Note(const std::string& note);
  // Adds the rule unless it is there already.
  RuleUse& UseOf(const std::string& rule);
  // Takes over what the rules did in a part of the same check.
  void AddRuleUses(const Verdict& part);
  // Adds the counts to those of the quantizer's earlier steps.
  void Count(const QuantizerUse& use);
  // Sets `outcome` from `first`, `reason` and `compared`.
  void Conclude();
};

// ---- Rules ----

// In both kinds of rule, `pattern` is matched against a tensor's key and against its layer.

// Replaces the derived bound by atol + rtol * |value|, with the larger of the two values.
struct ToleranceOverride {
  std::string pattern = "*";
  double rtol = 0;
  double atol = 0;

  bool operator==(const ToleranceOverride&) const = default;
};

// A known difference: it is noted, and is no finding.
struct AcceptedDifference {
  std::string pattern;
  std::string reason;
  // If given, any difference with another cause stays a finding.
  std::string cause;
  // For a run's own dumps, which seldom show a cause: the run has checked it.
  bool cause_checked = false;

  bool operator==(const AcceptedDifference&) const = default;
};

// From "PATTERN" or "PATTERN[CAUSE]".
absl::StatusOr<AcceptedDifference> ParseAccepted(const std::string& match, std::string reason);
// Fails unless a finding can have this cause.
absl::Status CheckCause(const std::string& cause);

// How a verdict names a rule.
std::string RuleText(const ToleranceOverride& rule);
std::string RuleText(const AcceptedDifference& rule);

// What a user may change about a verdict. The last rule that matches counts.
struct Rules {
  std::vector<ToleranceOverride> tolerances;
  std::vector<AcceptedDifference> accepted;

  // Null if no rule matches.
  const ToleranceOverride* ToleranceFor(const Entry& entry) const;
  // Of the rules that name no cause.
  const AcceptedDifference* AcceptedFor(const Entry& entry) const;
  // For a difference at `entry`, as far as it has been diagnosed.
  const AcceptedDifference* AcceptedFor(const Entry& entry, const Finding& finding) const;
  // Whatever cause the rule names.
  const AcceptedDifference* MayAccept(const Entry& entry) const;

  // Adds rules that win over these.
  void Append(const Rules& more);
};

// ---- Verdicts as text ----

enum class Style { kBold, kDim, kGood, kBad, kWarning, kAccent };

// Where text is going. The default is a file or a pipe.
struct Terminal {
  // A person is watching, and a line can be redrawn.
  bool interactive = false;
  // Interactive, and NO_COLOR is not set.
  bool color = false;
  // In columns: the window's, else $COLUMNS.
  int width = 100;

  static Terminal Output();
  static Terminal Errors();

  // The text as it is when there is no colour.
  std::string Paint(Style style, absl::string_view text) const;
};

// Further lines under a verdict: a label and its text.
using LabelledLines = std::vector<std::pair<std::string, std::string>>;

// "DIVERGE at step 12 (eval), layer fc1.input_quant"
std::string Headline(const Verdict& verdict);

// What stands under the headline.
LabelledLines VerdictLines(const Verdict& verdict);

// The verdict as a person reads it. `next` is a command to go on with, if there is one.
std::string VerdictText(const Verdict& verdict, const Terminal& terminal = {},
                        const LabelledLines& more = {}, const std::string& next = "");

// ---- Two engines ----

// One side of a live comparison.
struct Side {
  std::string name;
  EngineFactory make;
  // For a side that openly computes by another formula: changes the graph's attributes to say so.
  // The side is made from that graph and is held to it.
  std::function<void(Graph&)> declare;
};

// How some quantizers behaved on built inputs. A trait is empty where the inputs could not show it.
struct Convention {
  std::vector<std::string> layers;
  std::string kind;

  // Only for a low-bit kind: "e2m1 in blocks of 32, scale floor"
  std::string format;
  // "away from zero"
  std::string ties;
  // "-127 to 127", or only their number if a zero point moves them: "256"
  std::string levels;
  // "rate 0.9"
  std::string rate;
  // "state 1, accum 1, scale 0.001"
  std::string start;
  // The range that a training step rounds with: "new" or "old"
  std::string scale;
  // "straight through", "masked" or "zero"
  std::string gradient;
  // The buffers in an eval step: "frozen" or "updated"
  std::string eval;

  // What each of the layers was fed, at least.
  int64_t ties_fed = 0;
  int64_t clipped_fed = 0;
  int64_t infinities_fed = 0;
};

// The steps of a run. `at` must give the same step whenever it is asked.
struct Steps {
  int64_t count = 0;
  std::function<Step(int64_t)> at;
};

// A run between two steps.
struct RunPoint {
  // The next one.
  int64_t step = 0;
  Both<TensorMap> state;
};

// Fails unless a run of `count` steps can go on with step `next`.
absl::Status CheckStepsLeft(int64_t next, int64_t count);

struct CompareOptions {
  // False lets each side train on its own; the referee then judges each op on that side's inputs.
  bool lockstep = true;
  // The referee checks scales and states at every step. It checks every op once in this many
  // steps, more often at the start, and in the first and the last step of each mode. 0 switches
  // the referee off.
  int64_t audit_every = 100;
  bool probes = true;
  // Goes on after the first divergence, which stays the finding.
  bool keep_going = false;
  Rules rules;
  // Goes on from there. The verdict and the dumps then cover the steps that are left.
  std::optional<RunPoint> resume;

  // The folder for `<side>.h5`. Empty writes nothing.
  std::filesystem::path out;
  bool capture_all = false;
  DumpProperties properties;

  // Sees each judged step. Returning false ends the run, which is then inconclusive. A fault that
  // both sides share is traced back by running again, so the steps may start over.
  std::function<bool(const Both<StepRecord>&)> on_step;
  // Just before `on_step`, as long as every step so far has agreed.
  std::function<void(const Both<StepRecord>&)> on_agreed;
  // May complete the verdict, which the dumps then keep. What it puts in `last` they keep too.
  std::function<void(Verdict& verdict, DumpProperties& last)> before_close;
  // At the end of a run that found nothing: what the probes showed of its quantizers.
  std::function<void(std::vector<Convention>)> on_conventions;

  // With more than one, the leader runs ahead, and it, `Steps::at`, the probes and the dumps work
  // beside the follower on other threads. The verdict and every tensor stay the same.
  int threads = 1;
};

// Trains `graph` on both sides and gives the verdict. The second side leads. An error means that
// there is no verdict: an engine refused the graph or a step, or a dump could not be written.
absl::StatusOr<Verdict> Compare(const Graph& graph, const Both<Side>& sides, const Steps& steps,
                                const CompareOptions& options = {});

// Checks that fusing or converting a model kept its meaning, layer by layer: `before` goes on from
// each value of `after`. They may differ by the rounding of a folded batch norm, and by one level
// at a near-tie. Each step starts from the graphs' start values. `factory` must elide nothing.
absl::StatusOr<Verdict> CompareRewrite(const Graph& before, const Graph& after,
                                       const EngineFactory& factory, const Steps& steps);

inline constexpr char kInt8Side[] = "int8";
inline constexpr char kFakeQuantizedSide[] = "fake-quantized";

// Compares two engines of `graph` that hold the same trained state, layer by layer. Every step runs
// in eval mode. At each quantizer the int8 side goes on from the other's levels, so each integer
// layer has equal inputs on both sides. A value that takes the neighbouring level counts in
// `near_ties`; anything more is a finding. It is inconclusive if no layer ran in integers.
absl::StatusOr<Verdict> CompareInt8(const Graph& graph, Engine& fake_quantized, Int8Engine& int8,
                                    const Steps& steps);

// ---- Two dumps ----

struct DiffOptions {
  // They win over the rules that the dumps carry.
  Rules rules;
  // Pairs of a name in the first dump and its name in the second. Each `*` of the second stands
  // for what the same `*` of the first matched.
  std::vector<std::pair<std::string, std::string>> renames;
  // Patterns of the first dump's names whose last two axes the second has the other way round.
  std::vector<std::string> transposed;
  // Patterns of the names, in either dump, of plain HDF5's 16-bit integers and opaque pairs of
  // bytes that hold bfloat16.
  std::vector<std::string> bfloat16;
};

// The verdict on two dumps, ours or plain HDF5, from their tensors.
absl::StatusOr<Verdict> Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                             const DiffOptions& options = {});

}  // namespace qparity
