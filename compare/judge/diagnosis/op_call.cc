#include "compare/judge/diagnosis/op_call.h"

#include <algorithm>

namespace qparity {
namespace {

using referee::Array;
using referee::Expected;

absl::StatusOr<Expected> Rectified(const Node& rectifier, absl::StatusOr<Expected> x,
                                   const StepContext& context) {
  if (!x.ok()) return x;
  absl::StatusOr<Expected> y = referee::Forward(rectifier, {{x->value}, {}, context});
  const auto* leaky = std::get_if<ops::LeakyRelu>(&rectifier.op);
  const double steepest = leaky != nullptr ? std::max(leaky->slope, 1.0) : 1.0;
  for (int64_t i = 0; y.ok() && i < y->bound.size(); ++i) y->bound[i] += steepest * x->bound[i];
  return y;
}

const Node* FusedReader(const Graph& graph, const Node& node, const Elisions& elided) {
  if (!elided.contains(node.output())) return nullptr;
  const auto reader = std::find_if(graph.nodes.begin(), graph.nodes.end(), [&](const Node& each) {
    return referee::IsRectifier(each.op) && each.inputs[0] == node.output();
  });
  return reader == graph.nodes.end() ? nullptr : &*reader;
}

int FirstOfFusion(const Graph& graph, const Entry& entry, const Elisions& elided) {
  for (int index = 0; entry.phase == Phase::kForward && index < entry.node; ++index) {
    if (FusedReader(graph, graph.nodes[index], elided) == &graph.nodes[entry.node]) return index;
  }
  return entry.node;
}

}  // namespace

Prediction OpCall::Replay() const {
  if (phase == Phase::kObserve) return referee::Observe(node, operands).value_or(Prediction());
  if (phase == Phase::kBackward) return Only(referee::Backward(node, AsObserved(), dy, port));
  absl::StatusOr<Expected> y = referee::Forward(node, AsObserved());
  return Only(fused ? Rectified(*fused, std::move(y), operands.context) : std::move(y));
}

OpCall OpCall::In(Phase other) const {
  OpCall call = *this;
  call.phase = other;
  return call;
}

OpCall OpCall::With(const Settings& changes) const {
  Settings settings = OpSettings(node.op);
  for (const auto& [name, value] : changes) settings[name] = value;
  const absl::StatusOr<Op> op = MakeOp(OpType(node.op), settings);
  if (!op.ok()) return {.node = {.op = ops::Identity{}}, .phase = phase};
  OpCall call = *this;
  call.node.op = *op;
  return call;
}

std::optional<OpCall> RecordedCall(const Graph& graph, const referee::Referee& referee,
                                   const StepRecord& record, const Entry& entry,
                                   const Elisions& elided) {
  const int index = FirstOfFusion(graph, entry, elided);
  const Node& node = graph.nodes[index];
  OpCall call{.node = node, .phase = entry.phase, .operands = {.context = record.context}};
  bool complete = true;
  const auto read = [&](const Entry& of) {
    std::vector<Array> arrays;
    for (const std::string& key : referee.Inputs(of)) {
      const Tensor* tensor = record.Used(key);
      complete = complete && tensor != nullptr;
      arrays.push_back(tensor == nullptr ? Array() : Array(*tensor));
    }
    return arrays;
  };

  const bool backward = entry.phase == Phase::kBackward;
  std::vector<Array> arrays =
      read(backward ? entry : Entry{.phase = Phase::kForward, .node = index});
  if (backward) {
    call.port = entry.port;
    call.dy = Array(Shape{}, 1);
    if (node.output() != graph.loss) {
      call.dy = std::move(arrays.back());
      arrays.pop_back();
    }
  }
  const auto inputs = std::ssize(node.inputs);
  call.operands.inputs.assign(arrays.begin(), arrays.begin() + inputs);
  call.observed.assign(arrays.begin() + inputs, arrays.end());
  if (!node.buffers.empty()) {
    arrays = read({.phase = Phase::kObserve, .node = index, .port = 0});
    call.operands.buffers.assign(arrays.begin() + inputs, arrays.end());
  }

  if (const Node* reader = FusedReader(graph, node, elided)) call.fused = *reader;
  call.output = record.Find(call.fused ? call.fused->output() : node.output());
  if (entry.phase != Phase::kObserve) call.results = {record.Find(entry.key)};
  for (size_t i = 0; entry.phase == Phase::kObserve && i < node.buffers.size(); ++i) {
    call.results.push_back(record.Find(node.BufferRecord(i)));
  }
  if (!complete || std::count(call.results.begin(), call.results.end(), nullptr) > 0) {
    return std::nullopt;
  }
  return call;
}

}  // namespace qparity
