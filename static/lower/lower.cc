#include "static/lower/lower.h"

#include <map>
#include <numeric>
#include <utility>

#include "engine/model/gradient_keys.h"
#include "qparity/core.h"
#include "static/lower/differentiate.h"
#include "static/lower/lower_op.h"

namespace qparity::compiled {
namespace {

template <typename... Kinds>
bool IsOneOf(const Op& op) {
  return (std::holds_alternative<Kinds>(op) || ...);
}

// Emits the update of one parameter and its slots.
class OptimizerLowering {
 public:
  OptimizerLowering(Builder& builder, const Variable& parameter, Sym gradient)
      : builder_(builder),
        key_(parameter.key),
        weight_(builder.ReadState(parameter.key, parameter.shape)),
        gradient_(gradient) {}

  void operator()(const Sgd& sgd) {
    Sym direction = Decayed(sgd.weight_decay);
    if (sgd.momentum > 0) direction = Set("momentum", Slot("momentum") * sgd.momentum + direction);
    Commit(key_, weight_ - direction * sgd.learning_rate);
  }

  void operator()(const Adam& adam) {
    const Sym step = Set("step", builder_.ReadState(SlotKey(key_, "step"), {}) + 1);
    const Sym gradient = Decayed(adam.weight_decay);
    const Sym mean = Blend("exp_avg", adam.beta1, gradient * (1 - adam.beta1));
    const Sym square = Blend("exp_avg_sq", adam.beta2, gradient * (1 - adam.beta2) * gradient);
    const std::vector<Sym> factors = builder_.EmitMany(
        prim::AdamFactors{adam.learning_rate, adam.beta1, adam.beta2}, {step}, {Shape{}, Shape{}});
    Commit(key_, weight_ - factors[0] * (mean / (Sqrt(square) / factors[1] + adam.eps)));
  }

 private:
  Sym Decayed(double decay) const { return decay == 0 ? gradient_ : gradient_ + weight_ * decay; }
  Sym Slot(const char* slot) { return builder_.ReadState(SlotKey(key_, slot), weight_.shape()); }
  Sym Set(const char* slot, Sym value) { return Commit(SlotKey(key_, slot), value); }
  Sym Blend(const char* slot, double kept, Sym news) { return Set(slot, Slot(slot) * kept + news); }

  Sym Commit(const std::string& key, Sym value) {
    value = builder_.Name(value, key);
    builder_.WriteState(key, value);
    return value;
  }

  Builder& builder_;
  const std::string& key_;
  Sym weight_;
  Sym gradient_;
};

// Removes the copies that lowering makes only to give each gradient a value to hang its key on.
void FoldCopies(Program& program) {
  std::vector<ValueId> renamed(program.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  const auto is_copy = [&](const Instruction& instruction) {
    return instruction.Is<prim::Reshape>() && program.values[instruction.inputs[0]].shape ==
                                                  program.values[instruction.outputs[0]].shape;
  };
  const auto fold_where = [&](const auto& may_fold) {
    std::vector<bool> doomed;
    for (Instruction& instruction : program.instructions) {
      for (ValueId& input : instruction.inputs) input = renamed[input];
      doomed.push_back(is_copy(instruction) &&
                       may_fold(instruction.inputs[0], program.values[instruction.outputs[0]]));
      if (doomed.back()) renamed[instruction.outputs[0]] = instruction.inputs[0];
    }
    Erase(program, doomed);
  };
  fold_where([](ValueId /*source*/, const Value& copy) { return copy.key.empty(); });

  // A temporary that only the copy reads can take the key itself.
  const std::vector<int> producers = Producers(program);
  const std::vector<std::vector<int>> readers = Readers(program);
  fold_where([&](ValueId source, Value& copy) {
    const bool computed = !program.instructions[producers[source]].inputs.empty();
    if (!computed || readers[source].size() > 1 || !program.values[source].key.empty())
      return false;
    std::swap(program.values[source], copy);
    return true;
  });
}

class GraphLowering {
 public:
  GraphLowering(const Graph& graph, const ShapeMap& shapes, Program& program)
      : graph_(graph), shapes_(shapes), builder_(program), gradient_keys_(graph) {
    for (const Node& node : graph.nodes) {
      for (const std::string& input : node.inputs) consumers_[input].push_back(&node);
    }
  }

  absl::Status Run() {
    builder_.SetLayer(kDataLayer);
    for (const ModelInput& input : graph_.inputs) {
      const std::string key = InputKey(input.name);
      current_[key] = builder_.Emit(prim::ReadBatch{key}, {}, shapes_.at(key));
    }
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) {
      QP_RETURN_IF_ERROR(At("layer " + graph_.nodes[index].name, LowerNode(index)));
    }
    for (const Variable& variable : graph_.variables) {
      if (variable.kind != Variable::Kind::kBuffer || !current_.contains(variable.key)) continue;
      builder_.SetLayer(LayerOf(variable.key));
      builder_.WriteState(variable.key, Find(variable.key));
    }
    if (training()) LowerTraining();
    return absl::OkStatus();
  }

 private:
  bool training() { return builder_.program().mode == Mode::kTrain; }

  // A batch tensor, an output, or a variable as the nodes so far have left it.
  Sym Find(const std::string& key) {
    const auto found = current_.find(key);
    return found != current_.end() ? found->second : builder_.ReadState(key, shapes_.at(key));
  }

  absl::Status LowerNode(int index) {
    const Node& node = graph_.nodes[index];
    builder_.SetLayer(node.name);
    std::vector<Sym> inputs;
    for (const std::string& key : node.inputs) inputs.push_back(Find(key));
    std::vector<Sym> buffers;
    for (const std::string& key : node.buffers) buffers.push_back(Find(key));
    // The backward pass meets these in reverse, and so in the outline's order.
    for (int port = static_cast<int>(inputs.size()); training() && port-- > 0;) {
      inputs[port] = MarkUse(index, port, inputs[port]);
    }
    QP_ASSIGN_OR_RETURN(const Sym output,
                        LowerOp(builder_, node, inputs, shapes_.at(node.output()), buffers));
    // A marked use must stay apart from the output, as each has a gradient of its own.
    const bool passed_on = !inputs.empty() && output.id == inputs[0].id;
    current_[node.output()] = builder_.Name(passed_on ? Reshape(output, output.shape()) : output,
                                            node.output(), NeedOf(node));
    for (size_t i = 0; i < buffers.size(); ++i) {
      current_[node.buffers[i]] = buffers[i];
      request_.barriers.push_back(buffers[i]);
    }
    return absl::OkStatus();
  }

  // Gives one use of a value a copy of its own, whose gradient is then that use's part.
  Sym MarkUse(int index, int port, Sym value) {
    const std::string* part = gradient_keys_.Part(index, port);
    if (part == nullptr) return value;
    const std::string* total = gradient_keys_.Total(graph_.nodes[index].inputs[port]);
    if (*total != *part) request_.keys[value.id] = *total;
    const Sym use = Reshape(value, value.shape());
    request_.keys[use.id] = *part;
    return use;
  }

  // The referee replays each op from its recorded inputs, and can do without one only where it
  // knows how to carry a bound through.
  Need NeedOf(const Node& node) {
    const std::string key = node.output();
    if (key == graph_.output || key == graph_.loss || IsOneOf<ops::Hook>(node.op)) {
      return Need::kAlways;
    }
    const std::vector<const Node*>& consumers = consumers_[key];
    for (const Node* consumer : consumers) {
      if (!consumer->buffers.empty()) return Need::kAlways;
    }
    const bool fusible =
        IsOneOf<ops::Conv2d, ops::ConvTranspose2d, ops::Linear, ops::Add, ops::BatchNorm>(
            node.op) &&
        consumers.size() == 1 && IsOneOf<ops::Relu, ops::LeakyRelu, ops::Clip>(consumers[0]->op);
    return fusible ? Need::kUnlessFused : Need::kIfRead;
  }

  void LowerTraining() {
    const std::vector<const Variable*> trained = TrainedParameters(graph_);
    if (trained.empty()) return;
    request_.loss = Find(graph_.loss);
    for (const Variable* parameter : trained) request_.parameters.push_back(Find(parameter->key));
    const std::vector<Sym> gradients = Differentiate(builder_, request_);
    for (size_t i = 0; i < trained.size(); ++i) {
      builder_.SetLayer(LayerOf(trained[i]->key));
      std::visit(OptimizerLowering(builder_, *trained[i], gradients[i]), graph_.optimizer);
    }
  }

  const Graph& graph_;
  const ShapeMap& shapes_;
  Builder builder_;
  const GradientKeys gradient_keys_;
  GradientRequest request_;
  std::map<std::string, Sym> current_;
  std::map<std::string, std::vector<const Node*>> consumers_;
};

}  // namespace

absl::StatusOr<Program> Lower(const Graph& graph, Mode mode, int64_t batch_size) {
  if (batch_size < 1) return BadInput("the batch size is ", batch_size, "; make it 1 or more");
  QP_ASSIGN_OR_RETURN(const ShapeMap shapes, InferShapes(graph, InputShapes(graph, batch_size)));
  Program program{.mode = mode};
  QP_RETURN_IF_ERROR(GraphLowering(graph, shapes, program).Run());
  FoldCopies(program);
  return program;
}

}  // namespace qparity::compiled
