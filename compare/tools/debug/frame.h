#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "compare/judge/pair/pair_judge.h"

namespace qparity::debug {

// What happens at a stop. The first six are the inside of a quantizer, in order.
enum class Stage {
  kObserve,
  kUpdate,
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

  // Whether the engines report it.
  bool reported() const { return key == entry.key; }
  // Whether it belongs to `layer`, which covers its quantizers and may be a pattern.
  bool In(absl::string_view layer) const;
  // kForward, kBackward, kOptimizer, kStart or kEnd.
  Stage pass() const;
};

// "fc1" for "fc1.input_quant".
absl::string_view OwnerOf(absl::string_view layer);

// Names, within a quantizer's layer, of the values that no engine reports.
inline constexpr char kInputName[] = "input";
inline constexpr char kScaledName[] = "scaled";
inline constexpr char kClippedName[] = "clipped";
inline constexpr char kLevelName[] = "level";

// One step of both sides, with its stops. Each tensor is judged when it is first asked about.
class Frame {
 public:
  struct Parts {
    Both<std::string> sides;
    Both<StepRecord> records;
    // The tensors whose copies in `records` are rounded, and the types of all that a dump gave.
    Both<ExactTensors> wide;
    Both<std::map<std::string, DType>> types;
    // Null for dumps that carry no graph; `order` then lists their keys as they were written.
    std::shared_ptr<const PairJudge> judge;
    std::vector<std::string> order;
    Elisions elided;
    Rules rules;
    // The run's own finding, whose side and cause cannot be derived again without a graph.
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
  const Both<StepRecord>& records() const { return parts_.records; }
  const Both<ExactTensors>& wide() const { return parts_.wide; }
  DType TypeOf(int side, const std::string& key) const;
  const StepContext& context() const { return parts_.records[kLeader].context; }
  int64_t step() const { return context().step; }
  bool probe() const { return parts_.probe; }
  const std::string& note() const { return parts_.note; }
  const Rules& rules() const { return parts_.rules; }
  const Elisions& elided() const { return parts_.elided; }
  bool Changed(const std::string& key) const { return parts_.changed.contains(key); }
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
  std::optional<Finding> Compare(const Entry& entry);
  std::optional<Finding> Audit(const Entry& entry) const;

  Parts parts_;
  std::vector<Stop> stops_;
  // By stop.
  std::map<int, std::optional<Finding>> compared_;
  std::map<int, std::optional<Finding>> audited_;
};

// "step 12 (eval)"
std::string StepText(const Frame& frame);

// The error of a command that cannot work on another framework's dumps.
absl::Status NeedsGraph(absl::string_view what);

}  // namespace qparity::debug
