#include "compare/judge/diagnosis/causes.h"

#include <algorithm>

#include "compare/judge/diagnosis/levels.h"
#include "compare/judge/diagnosis/op_call.h"
#include "compare/judge/diagnosis/optimizer_hypotheses.h"
#include "compare/judge/verdict/cause_ids.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

using referee::Array;

// How many tensors on each side of an operand to try in its place. Each costs a replay.
constexpr int kNearbyTensors = 16;

bool IsHook(const Node& node) { return std::holds_alternative<ops::Hook>(node.op); }

// What a quantizer that has seen nothing else makes of `x`.
std::optional<Array> QuantizedAfresh(const ops::Quantize& op, const Array& x,
                                     const StepContext& context) {
  const absl::StatusOr<QuantizerState> state = op.quantizer->InitialState(x.shape);
  if (!state.ok()) return std::nullopt;
  const Node node{.op = op, .data_inputs = 1};
  referee::Operands operands{{x}, {}, context};
  for (const NamedTensor& each : state->parameters) operands.inputs.emplace_back(each.value);
  for (const NamedTensor& each : state->buffers) operands.buffers.emplace_back(each.value);
  const Prediction observed = referee::Observe(node, operands).value_or(Prediction());
  for (size_t i = 0; i < observed.size(); ++i) operands.buffers[i] = observed[i].value;
  const Prediction y = Only(referee::Forward(node, operands));
  return y.empty() ? std::nullopt : std::optional(Array(AsTensor(y[0].value)));
}

// The hypotheses that look beyond one op's operands, at the graph and at the rest of the step.
class StepHypotheses {
 public:
  StepHypotheses(const SideRun& side_run, const Entry& entry, const std::string& who)
      : side_run_(side_run),
        graph_(side_run.auditor->graph()),
        record_(*side_run.record),
        entry_(entry),
        who_(who) {}

  std::vector<Fit> Run() const {
    const Tensor* actual = record_.Find(entry_.key);
    if (actual == nullptr) return Absent();
    if (entry_.phase == Phase::kOptimizer) return Update();
    if (entry_.node >= 0) return Call();
    Trial trial(who_, {actual},
                Only(side_run_.auditor->Expect(record_, entry_, *side_run_.elided)));
    if (trial.declared().empty()) return {};
    if (entry_.phase == Phase::kStart) TryStart(trial);
    if (entry_.phase == Phase::kSum) TrySum(trial);
    if (entry_.phase == Phase::kEnd) TryEnd(trial);
    return trial.fits();
  }

 private:
  std::vector<std::string> Inputs(const Entry& entry) const {
    return side_run_.auditor->referee().Inputs(entry);
  }

  // A layer that reports nothing at all is not in the side's program.
  std::vector<Fit> Absent() const {
    if (entry_.node < 0 && entry_.phase != Phase::kStart) return {};
    const Node* node = graph_.FindNode(entry_.layer);
    if (node == nullptr || record_.Find(node->output()) != nullptr) return {};
    if (IsHook(*node)) return {{cause::kHookLost, who_ + " does not have this hook"}};
    if (!std::holds_alternative<ops::Quantize>(node->op)) return {};
    return {{cause::kLeftInFloat, who_ + " does not have this quantizer"}};
  }

  void TryStart(Trial& trial) const {
    const Tensor& actual = trial.actual();
    const absl::string_view name = NameOf(BaseKey(entry_.key));
    const auto right = static_cast<float>(trial.declared()[0].value[0]);
    trial.Test(cause::kStartValues, {Exactly(Array(actual))},
               actual.size() == 1 ? absl::StrCat("starts ", name, " at ", NumberText(actual[0]),
                                                 ", not ", NumberText(right))
                                  : absl::StrCat("starts ", name, " from other values"));
  }

  void TrySum(Trial& trial) const {
    const std::vector<std::string> keys = Inputs(entry_);
    std::vector<Array> parts;
    parts.reserve(keys.size());
    for (const std::string& key : keys) parts.emplace_back(*record_.Used(key));
    for (size_t i = 0; i < parts.size(); ++i) {
      std::vector<Array> others = parts;
      others.erase(others.begin() + static_cast<int64_t>(i));
      trial.Test(cause::kPartDropped, Only(referee::SumOfParts(others)),
                 "leaves " + keys[i] + " out of the sum");
      trial.Test(cause::kPartDropped, {Exactly(parts[i])},
                 "takes " + keys[i] + " for the whole gradient");
    }
  }

  void TryEnd(Trial& trial) const {
    const absl::string_view key = BaseKey(entry_.key);
    if (const Tensor* before = record_.Find(BeforeKey(key))) {
      trial.Test(cause::kStateNotStored, {Exactly(Array(*before))},
                 "computed the new value, but ends the step with the old one");
    }
    const Variable* variable = graph_.FindVariable(key);
    if (variable == nullptr || variable->kind != Variable::Kind::kBuffer) return;
    if (!record_.context.training()) return;
    trial.Test(cause::kStatisticsTrained, Decayed(graph_.optimizer, trial.declared()[0].value),
               "lets the optimizer's weight decay move this buffer; it lacks stop_gradient");
  }

  std::vector<Fit> Update() const {
    UpdateCall call{graph_.optimizer};
    std::vector<const Tensor*> results;
    bool complete = true;
    const auto read = [&](const std::string& key) {
      const Tensor* tensor = record_.Used(key);
      complete = complete && tensor != nullptr;
      return tensor == nullptr ? Array() : Array(*tensor);
    };
    const std::vector<std::string> inputs = Inputs(entry_);
    call.operands = {read(inputs[0]), read(inputs[1])};
    for (const OptimizerSlot& slot : OptimizerSlots(graph_.optimizer)) {
      const std::string key = SlotKey(entry_.subject, slot.name);
      call.operands.slots.push_back(read(BeforeKey(key)));
      call.updated.push_back(read(key));
      results.push_back(record_.Find(key));
    }
    results.push_back(record_.Find(entry_.subject));
    if (!complete || results.back() == nullptr) return {};
    Trial trial(who_, results, call.Replay());
    TryOptimizerHypotheses(call, trial);
    return trial.fits();
  }

  std::vector<Fit> Call() const {
    const std::optional<OpCall> call =
        RecordedCall(graph_, side_run_.auditor->referee(), record_, entry_, *side_run_.elided);
    if (!call) return {};
    Trial trial(who_, call->results, call->Replay());
    TryOpHypotheses(*call, trial);
    if (!trial.fits().empty() || trial.declared().empty()) return trial.fits();
    if (call->phase == Phase::kForward) TryExtraQuantizers(*call, trial);
    for (int port = 0; port < std::ssize(call->node.inputs); ++port) {
      TryOtherOperands(*call, port, trial);
    }
    return trial.fits();
  }

  // Null for a variable or an input of the model.
  const Node* Producer(const std::string& key) const {
    return NameOf(key) == "output" ? graph_.FindNode(LayerOf(key)) : nullptr;
  }

  // The operand as it is, then as each quantizer that the model has in that role would round it.
  std::vector<Array> Roundings(const OpCall& call, int port, Role role) const {
    std::vector<Array> roundings = {call.operands.inputs[port]};
    std::vector<QuantizerSpec> tried;
    const Node* producer = Producer(call.node.inputs[port]);
    for (const Node& node : graph_.nodes) {
      const auto* op = std::get_if<ops::Quantize>(&node.op);
      if (op == nullptr || op->role != role) continue;
      if (&node == producer) return {roundings[0]};
      if (std::count(tried.begin(), tried.end(), op->quantizer->spec()) > 0) continue;
      tried.push_back(op->quantizer->spec());
      if (auto y = QuantizedAfresh(*op, roundings[0], record_.context)) roundings.push_back(*y);
    }
    return roundings;
  }

  void TryExtraQuantizers(const OpCall& call, Trial& trial) const {
    if (call.IsQuantizer() || call.node.inputs.size() < 2) return;
    const std::vector<Array> inputs = Roundings(call, 0, Role::kInput);
    const std::vector<Array> weights = Roundings(call, 1, Role::kWeight);
    OpCall quantized = call;
    for (size_t i = 0; i < inputs.size(); ++i) {
      for (size_t w = i == 0 ? 1 : 0; w < weights.size(); ++w) {
        quantized.operands.inputs[0] = inputs[i];
        quantized.operands.inputs[1] = weights[w];
        trial.Test(cause::kExclusionMissed, quantized.Replay(),
                   absl::StrCat("quantizes this layer's ", i > 0 ? "input" : "",
                                i > 0 && w > 0 ? " and " : "", w > 0 ? "weight" : "",
                                ", which should stay in float"));
      }
    }
  }

  void TryOtherOperands(const OpCall& call, int port, Trial& trial) const {
    const std::string& key = call.node.inputs[port];
    const Array& operand = call.operands.inputs[port];
    const auto test = [&](const char* cause, const Tensor& other, const std::string& behaviour) {
      OpCall misread = call;
      std::copy_n(other.begin(), std::min(other.size(), operand.size()),
                  misread.operands.inputs[port].values.begin());
      return trial.Test(cause, misread.Replay(), behaviour);
    };

    const Node* producer = Producer(key);
    if (producer != nullptr && std::holds_alternative<ops::Quantize>(producer->op)) {
      const int index = static_cast<int>(producer - graph_.nodes.data());
      const Tensor* unrounded = record_.Used(Inputs({.phase = Phase::kForward, .node = index})[0]);
      if (unrounded != nullptr &&
          test(cause::kLeftInFloat, *unrounded,
               "reads the input of " + producer->name + ", not its output")) {
        return;
      }
    }

    // The tensors made before this one, in order. A hook may also have moved to a later one.
    std::vector<std::string> made;
    for (const Entry& each : side_run_.auditor->Entries(record_.context)) {
      if (each.key == entry_.key && !(IsHook(call.node) && call.phase == Phase::kForward)) break;
      if (each.key == entry_.key) continue;
      if (each.layer == kDataLayer || each.phase == Phase::kForward ||
          each.phase == Phase::kBackward) {
        made.push_back(each.key);
      }
    }
    const auto place = std::find(made.begin(), made.end(), key) - made.begin();
    if (place == std::ssize(made)) return;
    const int64_t end = std::min(std::ssize(made), place + kNearbyTensors + 1);
    for (int64_t i = std::max<int64_t>(0, place - kNearbyTensors); i < end; ++i) {
      const Tensor* other = record_.Used(made[i]);
      if (other == nullptr || i == place) continue;
      if (i > place && call.phase == Phase::kBackward) {
        test(cause::kBufferReused, *other,
             absl::StrCat("wrote ", made[i], " over ", key, " while this op still needed it"));
      } else if (other->shape() == operand.shape) {
        test(IsHook(call.node) ? cause::kHookMoved : cause::kWrongOperand, *other,
             absl::StrCat("runs this on ", made[i], ", not on ", key));
      }
    }
  }

  const SideRun& side_run_;
  const Graph& graph_;
  const StepRecord& record_;
  const Entry& entry_;
  const std::string& who_;
};

}  // namespace

std::vector<Fit> FittingCauses(const SideRun& side_run, const Entry& entry,
                               const std::string& who) {
  return StepHypotheses(side_run, entry, who).Run();
}

}  // namespace qparity
