#include "compare/oracles/referee/replay.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "compare/oracles/referee/choices.h"
#include "compare/oracles/referee/ops.h"
#include "compare/oracles/referee/update.h"
#include "engine/model/gradient_keys.h"
#include "qparity/core.h"

namespace qparity::referee {
namespace {

using Keys = std::vector<std::string>;

Keys Joined(Keys first, const Keys& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

absl::StatusOr<std::vector<Array>> Read(const StepRecord& record, const Keys& keys,
                                        const Elisions& elided) {
  std::vector<Array> arrays;
  arrays.reserve(keys.size());
  for (const std::string& key : keys) {
    const Tensor* tensor = elided.contains(key) ? nullptr : record.Used(key);
    if (tensor == nullptr) return absl::NotFoundError(absl::StrCat(key, " was not recorded"));
    arrays.emplace_back(*tensor);
  }
  return arrays;
}

// Removes the elements from `start` on, and returns them.
std::vector<Array> SplitOff(std::vector<Array>& arrays, size_t start) {
  std::vector<Array> tail(std::make_move_iterator(arrays.begin() + start),
                          std::make_move_iterator(arrays.end()));
  arrays.resize(start);
  return tail;
}

// From the node's inputs followed by its buffers.
Operands AsOperands(const Node& node, std::vector<Array> arrays, const StepContext& context) {
  std::vector<Array> buffers = SplitOff(arrays, node.inputs.size());
  return {std::move(arrays), std::move(buffers), context};
}

// A rectifier of a value that is only known within a bound.
absl::StatusOr<Expected> Rectify(const Node& node, Expected x, const StepContext& context) {
  Operands operands{.context = context};
  operands.inputs.push_back(std::move(x.value));
  QP_ASSIGN_OR_RETURN(Expected y, Forward(node, operands));
  const auto* leaky = std::get_if<ops::LeakyRelu>(&node.op);
  const double steepest = leaky != nullptr ? std::max(leaky->slope, 1.0) : 1.0;
  for (int64_t i = 0; i < y.bound.size(); ++i) y.bound[i] += steepest * x.bound[i];
  return y;
}

}  // namespace

class Referee::Impl {
 public:
  explicit Impl(const Graph& graph) : graph_(graph), gradients_(graph) {
    // The key that holds each variable's value at this point of the step.
    std::map<std::string, std::string> current;
    for (const Variable& variable : graph.variables)
      current[variable.key] = BeforeKey(variable.key);
    const auto held_by = [&](const std::string& key) {
      return current.contains(key) ? current[key] : key;
    };
    for (const Node& node : graph.nodes) {
      producers_[node.output()] = static_cast<int>(calls_.size());
      CallKeys& call = calls_.emplace_back();
      for (const std::string& key : node.inputs) call.inputs.push_back(held_by(key));
      for (size_t i = 0; i < node.buffers.size(); ++i) {
        call.found.push_back(held_by(node.buffers[i]));
        call.observed.push_back(current[node.buffers[i]] = node.BufferRecord(i));
      }
    }
  }

  // Null if there is no such node.
  const Node* FindNode(int index) const {
    return index >= 0 && index < std::ssize(graph_.nodes) ? &graph_.nodes[index] : nullptr;
  }

  // In the order that Expect takes them.
  Keys Inputs(const Entry& entry, const Elisions& elided) const {
    if (!IsComputed(entry)) return {};
    if (entry.phase == Phase::kSum) return PartKeys(entry.subject);
    if (entry.phase == Phase::kOptimizer) return UpdateKeys(entry);
    if (entry.phase == Phase::kBackward) return BackwardKeys(entry.node);
    if (entry.phase == Phase::kObserve) return ObserveKeys(entry.node);
    return ForwardKeys(FirstOfFusion(entry.node, elided));
  }

  absl::StatusOr<Expected> Expect(const StepRecord& record, const Entry& entry,
                                  const Elisions& elided) const {
    if (!IsComputed(entry)) return absl::NotFoundError("no op of the graph computes it");
    QP_ASSIGN_OR_RETURN(std::vector<Array> arrays, Read(record, Inputs(entry, elided), elided));
    if (entry.phase == Phase::kSum) return SumOfParts(arrays);
    if (entry.phase == Phase::kOptimizer) return ExpectUpdate(entry, std::move(arrays));
    if (entry.phase == Phase::kBackward) {
      return ExpectGradient(entry, std::move(arrays), record.context);
    }
    if (entry.phase == Phase::kObserve) {
      return ExpectBuffer(entry, std::move(arrays), record.context);
    }
    const int first = FirstOfFusion(entry.node, elided);
    const Node& node = graph_.nodes[first];
    QP_ASSIGN_OR_RETURN(Expected y,
                        Forward(node, AsOperands(node, std::move(arrays), record.context)));
    if (first == entry.node) return y;
    return Rectify(graph_.nodes[entry.node], std::move(y), record.context);
  }

  absl::StatusOr<std::vector<Expected>> ExpectBuffers(const StepRecord& record, int index) const {
    const Node* node = FindNode(index);
    if (node == nullptr || node->buffers.empty()) return std::vector<Expected>();
    QP_ASSIGN_OR_RETURN(std::vector<Array> arrays, Read(record, ObserveKeys(index), {}));
    return Observe(*node, AsOperands(*node, std::move(arrays), record.context));
  }

  absl::StatusOr<Operands> ForwardOperands(const StepRecord& record, int index) const {
    if (FindNode(index) == nullptr) return BadInput("the graph has no node ", index);
    QP_ASSIGN_OR_RETURN(std::vector<Array> arrays, Read(record, ForwardKeys(index), {}));
    return AsOperands(graph_.nodes[index], std::move(arrays), record.context);
  }

 private:
  // Where a record holds the operands of one node.
  struct CallKeys {
    Keys inputs;
    // Its buffers before the call, and after it.
    Keys found;
    Keys observed;
  };

  bool IsComputed(const Entry& entry) const {
    if (entry.phase == Phase::kStart || entry.phase == Phase::kEnd) return false;
    if (entry.phase == Phase::kSum || entry.phase == Phase::kOptimizer) {
      return gradients_.Total(entry.subject) != nullptr;
    }
    if (entry.phase == Phase::kBackward) return gradients_.Part(entry.node, entry.port) != nullptr;
    const Node* node = FindNode(entry.node);
    if (node == nullptr) return false;
    return entry.phase == Phase::kForward ||
           (entry.port >= 0 && entry.port < std::ssize(node->buffers));
  }

  // For a rectifier whose input is elided, the node that makes that input. Else the node itself.
  int FirstOfFusion(int index, const Elisions& elided) const {
    const Node& node = graph_.nodes[index];
    if (!IsRectifier(node.op) || !elided.contains(node.inputs[0])) return index;
    const auto producer = producers_.find(node.inputs[0]);
    return producer == producers_.end() ? index : producer->second;
  }

  Keys ObserveKeys(int index) const { return Joined(calls_[index].inputs, calls_[index].found); }
  Keys ForwardKeys(int index) const { return Joined(calls_[index].inputs, calls_[index].observed); }

  // The forward pass's, then the output's gradient unless the output is the loss.
  Keys BackwardKeys(int index) const {
    const Node& node = graph_.nodes[index];
    Keys keys = IsRectifier(node.op) ? Keys{node.output()} : ForwardKeys(index);
    if (node.output() != graph_.loss) keys.push_back(*gradients_.Total(node.output()));
    return keys;
  }

  Keys PartKeys(const std::string& value) const {
    Keys keys;
    for (const GradientKeys::Use& use : gradients_.Uses(value)) {
      keys.push_back(*gradients_.Part(use.node, use.port));
    }
    return keys;
  }

  // The parameter, its gradient, and its slots: the new ones for the parameter's own update.
  Keys UpdateKeys(const Entry& entry) const {
    Keys keys = {BeforeKey(entry.subject), *gradients_.Total(entry.subject)};
    for (const OptimizerSlot& slot : OptimizerSlots(graph_.optimizer)) {
      const std::string key = SlotKey(entry.subject, slot.name);
      keys.push_back(entry.key == entry.subject ? key : BeforeKey(key));
    }
    return keys;
  }

  absl::StatusOr<Expected> ExpectBuffer(const Entry& entry, std::vector<Array> arrays,
                                        const StepContext& context) const {
    const Node& node = graph_.nodes[entry.node];
    QP_ASSIGN_OR_RETURN(std::vector<Expected> buffers,
                        Observe(node, AsOperands(node, std::move(arrays), context)));
    return std::move(buffers[entry.port]);
  }

  absl::StatusOr<Expected> ExpectGradient(const Entry& entry, std::vector<Array> arrays,
                                          const StepContext& context) const {
    const Node& node = graph_.nodes[entry.node];
    const bool is_loss = node.output() == graph_.loss;
    Array dy = is_loss ? Array() : std::move(SplitOff(arrays, arrays.size() - 1)[0]);
    const Operands operands = AsOperands(node, std::move(arrays), context);
    if (is_loss) {
      QP_ASSIGN_OR_RETURN(const Shape shape, OutputShape(node, operands));
      dy = Array(shape, 1);
    }
    return Backward(node, operands, dy, entry.port);
  }

  absl::StatusOr<Expected> ExpectUpdate(const Entry& entry, std::vector<Array> arrays) const {
    std::vector<Array> slot_values = SplitOff(arrays, 2);
    const UpdateOperands operands{std::move(arrays[0]), std::move(arrays[1]),
                                  std::move(slot_values)};
    const std::vector<OptimizerSlot> slots = OptimizerSlots(graph_.optimizer);
    for (int slot = 0; slot < std::ssize(slots); ++slot) {
      if (entry.key == SlotKey(entry.subject, slots[slot].name)) {
        return UpdateSlot(graph_.optimizer, operands, slot);
      }
    }
    return UpdateParameter(graph_.optimizer, operands);
  }

  const Graph& graph_;
  GradientKeys gradients_;
  // As Graph::nodes.
  std::vector<CallKeys> calls_;
  // By output key.
  std::map<std::string, int> producers_;
};

Referee::Referee(const Graph& graph) : impl_(std::make_unique<Impl>(graph)) {}
Referee::~Referee() = default;

absl::StatusOr<Expected> Referee::Expect(const StepRecord& record, const Entry& entry,
                                         const Elisions& elided) const {
  return At(entry.key, impl_->Expect(record, entry, elided));
}

absl::StatusOr<std::vector<Expected>> Referee::ExpectBuffers(const StepRecord& record,
                                                             int node) const {
  return impl_->ExpectBuffers(record, node);
}

std::vector<std::string> Referee::Inputs(const Entry& entry, const Elisions& elided) const {
  return impl_->Inputs(entry, elided);
}

absl::StatusOr<Rounding> Referee::Inside(const StepRecord& record, int node) const {
  QP_ASSIGN_OR_RETURN(const Operands operands, impl_->ForwardOperands(record, node));
  return referee::Inside(*impl_->FindNode(node), operands);
}

Choices Referee::CountChoices(const StepRecord& record, int node) const {
  const Node* found = impl_->FindNode(node);
  if (found == nullptr || !RoundsOrPicks(found->op)) return {};
  const absl::StatusOr<Operands> operands = impl_->ForwardOperands(record, node);
  return operands.ok() ? ChoicesOf(*found, *operands) : Choices{};
}

int64_t Referee::CountNearTies(const StepRecord& record, int node) const {
  const Node* found = impl_->FindNode(node);
  if (found == nullptr || found->inputs.empty()) return 0;
  std::string key = found->inputs[0];
  // A parameter is read before the step; what is recorded under its key is the optimizer's result.
  if (record.Find(BeforeKey(key)) != nullptr) return 0;
  // Where the other side fused a rectifier's input away, only its output can have been adopted.
  if (IsRectifier(found->op) && record.Find(AdoptedKey(key)) == nullptr) key = found->output();
  const Tensor* own = record.Find(key);
  const Tensor* adopted = record.Find(AdoptedKey(key));
  if (own == nullptr || adopted == nullptr) return 0;
  if (IsRectifier(found->op)) return MaskFlips(found->op, *own, *adopted);
  if (!RoundsOrPicks(found->op)) return 0;

  absl::StatusOr<Operands> operands = impl_->ForwardOperands(record, node);
  if (!operands.ok()) return 0;
  if (std::holds_alternative<ops::MaxPool2d>(found->op))
    return WinnerFlips(*found, *operands, *own);
  const Tensor* output = record.Used(found->output());
  operands->inputs[0] = Array(*own);
  return output == nullptr ? 0 : LevelFlips(*found, *operands, *output);
}

}  // namespace qparity::referee
