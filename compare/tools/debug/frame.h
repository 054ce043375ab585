#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compare/judge/pair/pair_judge.h"
#include "compare/tools/debug/stored_step.h"

namespace qparity::debug {

// What happens at a stop. The first seven are the inside of a quantizer, in order.
enum class Stage {
  kObserve,
  kUpdate,
  kBlockScale,
  kScale,
  kClip,
  kRound,
  kDequantize,
  kForward,
  kBackward,
  kSum,
  kOptimizer,
  kStart,
  kEnd,
};

const char* StageName(Stage stage);
std::vector<std::string> StageNames();

// A place within a step at which the debugger can stand.
struct Stop {
  Stage stage = Stage::kForward;
  // The tensor that is made here, or that the stages inside a quantizer lead up to.
  Entry entry;
  // What is shown here: the entry's key, or a name for a value inside a quantizer.
  std::string key;
  // The layer before, if a side fused it into this one.
  std::string fused_head;
  // A layer's output, gradient or new parameter, as opposed to a step on the way there.
  bool result = false;
  // State that is merely carried along, and is worth a stop only if it is wrong.
  bool quiet = false;
  // Null unless it comes from a check's listing.
  const calls::Stop* listed = nullptr;

  // Whether the engines report it.
  bool reported() const { return key == entry.key; }
  bool is_call() const { return listed != nullptr && listed->is_call; }
  // Whether it belongs to `layer`, which covers its quantizers and may be a pattern.
  bool In(absl::string_view layer) const;
  // kForward, kBackward, kOptimizer, kStart or kEnd.
  Stage pass() const;
};

// "fc1" for "fc1.input_quant".
absl::string_view OwnerOf(absl::string_view layer);

// Names, within a quantizer's layer, of the values that no engine reports.
inline constexpr char kInputName[] = "input";
inline constexpr char kBlockScaleName[] = "block_scale";
inline constexpr char kScaledName[] = "scaled";
inline constexpr char kClippedName[] = "clipped";
inline constexpr char kLevelName[] = "level";
inline constexpr char kCodeName[] = "code";

// A low-bit format has a scale for each block, and codes in place of levels.
bool HasBlocks(const Node& quantizer);

// One step of both sides, with its stops. Each tensor is judged when it is first asked about.
class Frame {
 public:
  struct Parts {
    Both<std::string> sides;
    Both<StepRecord> records;
    // Null for dumps that carry no graph. `stored` then stands in for `records`, and the stops are
    // those of `listing`, or without one the keys in `order`.
    std::shared_ptr<const PairJudge> judge;
    std::shared_ptr<StoredStep> stored;
    std::shared_ptr<const calls::Listing> listing;
    std::vector<std::string> order;
    // The rules are those that the listing's findings were made under.
    bool as_checked = false;
    // After a what-if on the calls: whether the first of those findings has gone, and in words.
    bool fixed = false;
    std::string outcome;
    Elisions elided;
    Rules rules;
    // The run's own finding, whose side and cause cannot be derived again without a graph, or
    // where it took a probe to tell the cause.
    std::optional<Finding> recalled;
    // It ran on a probe's built inputs.
    bool probe = false;
    // Keys that a what-if overwrote, which the referee does not hold against a side.
    std::set<std::string> changed;
    // What the user should know about where it came from.
    std::string note;
  };

  explicit Frame(Parts parts);

  const Both<std::string>& sides() const { return parts_.sides; }
  // Without a graph, these have only what has been asked of TensorOf.
  const Both<StepRecord>& records() const {
    return stored() ? stored()->records() : parts_.records;
  }
  const Both<ExactTensors>& wide() const;
  // Null if the side lacks it.
  const Tensor* TensorOf(int side, const std::string& key) const;
  bool Holds(const std::string& key) const;
  DType TypeOf(int side, const std::string& key) const;
  const StepContext& context() const { return records()[kLeader].context; }
  int64_t step() const { return context().step; }
  bool probe() const { return parts_.probe; }
  const std::string& note() const { return parts_.note; }
  const Rules& rules() const { return parts_.rules; }
  const Elisions& elided() const { return parts_.elided; }
  bool Changed(const std::string& key) const;
  const std::string& outcome() const { return parts_.outcome; }
  // Null with a graph.
  StoredStep* stored() const { return parts_.stored.get(); }
  // Null unless a check from Python has stored this step's calls.
  const calls::Listing* listing() const { return parts_.listing.get(); }
  // Both are null without a graph.
  const PairJudge* judge() const { return parts_.judge.get(); }
  const Graph* graph() const;
  // Null unless `layer` is a quantizer.
  const Node* Quantizer(absl::string_view layer) const;

  const std::vector<Stop>& stops() const { return stops_; }
  // The stop that shows `key`.
  std::optional<int> Find(absl::string_view key) const;
  // In the order of the forward pass, each with its owner in front.
  std::vector<std::string> Layers() const;

  // What a run would find at this stop. `audit` adds a fault that both sides share.
  const std::optional<Finding>& FindingAt(int stop, bool audit = true);
  // As in a run, a difference between the sides comes before a fault that they share.
  std::optional<int> FirstFinding(absl::string_view layer = "*");

 private:
  void AddStops(const Entry& entry);
  void AddListed(const calls::Stop& listed);
  int TensorOfFinding(int stop) const;
  std::optional<Finding> Compare(const Stop& stop);
  std::optional<Finding> Audit(const Entry& entry) const;

  Parts parts_;
  std::vector<Stop> stops_;
  // By stop.
  std::map<int, std::optional<Finding>> compared_;
  std::map<int, std::optional<Finding>> audited_;
};

// "step 12 (eval)"
std::string StepText(const Frame& frame);

// The names, in a frame with a listing, of a call's operand and of its result in float64.
std::string OperandKey(const std::string& stop, const std::string& argument);
std::string ExpectedKey(const std::string& stop);

// The error of a command that cannot work on a step that has neither a graph nor calls.
absl::Status NeedsCalls(absl::string_view what);

}  // namespace qparity::debug
