#include "python/native/quantizer_audit.h"

#include "compare/judge/pair/pair_judge.h"
#include "engine/model/gradient_keys.h"
#include "qparity/core.h"

namespace qparity::python {
namespace {

constexpr char kLayer[] = "quantizer";

// The parameter before it and the loss after it give the quantizer a backward pass.
absl::StatusOr<Graph> GraphAround(const QuantizerSpec& spec, const Shape& shape, bool training) {
  QP_ASSIGN_OR_RETURN(const QuantizerPtr quantizer, MakeQuantizer(spec));
  Model model{.inputs = {{"target", {1, ElementCount(shape)}}}, .output = kLayer, .loss = "loss"};
  model.layers.push_back({"source", ops::Parameter{{shape.begin(), shape.end()}}});
  model.layers.push_back({.name = kLayer,
                          .op = ops::Quantize{quantizer, Role::kInput},
                          .inputs = {"source"},
                          .mode = training ? Mode::kTrain : Mode::kEval});
  model.layers.push_back({"row", ops::Flatten{.axis = 0}, {kLayer}});
  model.layers.push_back({"loss", ops::MeanSquaredError{}, {"row", "target"}});
  return BuildGraph(model);
}

StepRecord RecordOf(const RecordedCall& call, const Graph& graph) {
  StepRecord record{.context = {.mode = call.training ? Mode::kTrain : Mode::kEval}};
  for (const auto& [name, tensor] : call.tensors) {
    std::string key = Key(kLayer, name);
    if (name == "input") key = OutputKey("source");
    if (name == "output.grad") key = *GradientKeys(graph).Total(OutputKey(kLayer));
    Tensor& kept = record.tensors[key] = tensor;
    // PyTorch sizes a per-channel buffer at its first call, and gives a scalar the shape [1].
    const Variable* variable = graph.FindVariable(BaseKey(key));
    if (variable == nullptr || variable->shape == tensor.shape()) continue;
    if (tensor.size() == ElementCount(variable->shape)) {
      kept = Tensor(ConstView{tensor.data(), variable->shape});
    } else if (tensor.size() == 1) {
      kept = Tensor(variable->shape, tensor[0]);
    } else if (tensor.size() == 0) {
      kept = StartValue(*variable, 0);
    } else {
      record.tensors.erase(key);
    }
  }
  return record;
}

}  // namespace

bool RefereeKnows(const QuantizerSpec& spec, const Shape& input) {
  return GraphAround(spec, input, /*training=*/true).ok();
}

absl::StatusOr<std::optional<Finding>> AuditQuantizer(const Both<RecordedCall>& calls,
                                                      const Both<std::string>& names) {
  Both<Graph> graphs;
  Both<StepRecord> records;
  for (const int side : {0, 1}) {
    const RecordedCall& call = calls[side];
    const auto input = call.tensors.find("input");
    if (input == call.tensors.end()) return BadInput("the call has no input");
    QP_ASSIGN_OR_RETURN(graphs[side], GraphAround(call.spec, input->second.shape(), call.training));
    if (!names[side].empty()) records[side] = RecordOf(call, graphs[side]);
  }
  // Another build of the framework may fuse a multiplication and an addition.
  const Rules rules{.tolerances = {{.rtol = 0x1p-21}}};
  const PairJudge judge(graphs, {}, rules);
  for (const int side : {kLeader, kFollower}) {
    if (names[side].empty()) continue;
    std::vector<Entry> entries = Outline(graphs[side], records[side].context.mode);
    std::erase_if(entries,
                  [](const Entry& entry) { return entry.layer != kLayer || entry.node < 0; });
    int64_t checked = 0;
    Verdict own{.sides = names};
    std::optional<Finding> finding = judge.Audit(side, entries, records, own, &checked);
    if (checked == 0) return BadInput("the call lacks what the referee needs");
    if (!finding) continue;
    finding->tensor = std::string(NameOf(finding->tensor));
    return finding;
  }
  return std::nullopt;
}

}  // namespace qparity::python
