#include <algorithm>
#include <optional>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "eager/autograd/variable_state.h"
#include "engine/core/text.h"
#include "engine/model/gradient_keys.h"
#include "qparity/core.h"
#include "qparity/eager.h"

namespace qparity::eager {
namespace {

using Variables = absl::flat_hash_map<std::string, Variable>;

// Hands the library's tensors to a Tap under the graph's keys.
class TapListener : public Listener {
 public:
  explicit TapListener(const Graph& graph) : graph_(graph), gradients_(graph) {
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      nodes_[graph.nodes[index].name] = index;
    }
  }

  // Null for a null tap.
  Listener* For(Tap* tap) {
    tap_ = tap;
    return tap == nullptr ? nullptr : this;
  }

  void OnBuffer(const std::string& call, int index, const View& value) override {
    tap_->Record(graph_.nodes[nodes_.at(call)].BufferRecord(index), value);
  }
  void OnOutput(const std::string& call, const View& value) override {
    tap_->Record(OutputKey(call), value);
  }
  void OnGradientPart(const std::string& call, int port, const View& value) override {
    tap_->Record(*gradients_.Part(nodes_.at(call), port), value);
  }
  void OnGradientSum(const std::string& variable, const View& value) override {
    tap_->Record(*gradients_.Total(variable), value);
  }
  void OnUpdate(const std::string& key, const View& value) override { tap_->Record(key, value); }

 private:
  const Graph& graph_;
  GradientKeys gradients_;
  absl::flat_hash_map<std::string, int> nodes_;
  Tap* tap_ = nullptr;
};

// `batch_size` is kBatch until an input has shown it.
absl::Status CheckInput(const ModelInput& input, const Shape& given, int64_t& batch_size) {
  Shape wanted = input.shape;
  for (size_t axis = 0; axis < wanted.size(); ++axis) {
    if (wanted[axis] != kBatch) continue;
    if (batch_size == kBatch && given.size() == wanted.size()) batch_size = given[axis];
    wanted[axis] = batch_size;
  }
  if (given == wanted) return absl::OkStatus();
  return BadInput("the batch's ", InputKey(input.name), " is ", ShapeText(given),
                  "; the model takes ", ShapeText(wanted),
                  batch_size == kBatch ? ", where -1 is the batch size" : "");
}

// A graph may have been built or edited by hand.
absl::Status CheckGraph(const Graph& graph) {
  QP_RETURN_IF_ERROR(
      MakeOptimizer(OptimizerType(graph.optimizer), OptimizerSettings(graph.optimizer)).status());
  std::set<std::string> known;
  for (const ModelInput& input : graph.inputs) known.insert(InputKey(input.name));
  for (const qparity::Variable& variable : graph.variables) {
    if (!known.insert(variable.key).second) return BadInput(variable.key, " is declared twice");
  }
  for (const Node& node : graph.nodes) {
    for (const std::string& key : node.inputs) {
      if (!known.contains(key)) return BadInput("layer ", node.name, ": nothing gives ", key);
    }
    for (const std::string& key : node.buffers) {
      if (graph.FindVariable(key) == nullptr) {
        return BadInput("layer ", node.name, ": nothing gives its buffer ", key);
      }
    }
    if (!known.insert(node.output()).second) return BadInput("two layers are named ", node.name);
  }
  if (graph.loss.empty() || known.contains(graph.loss)) return absl::OkStatus();
  return BadInput("nothing gives the loss ", graph.loss);
}

class EagerEngine : public Engine {
 public:
  EagerEngine(const Graph& graph, uint64_t seed, std::shared_ptr<Kernels> kernels)
      : graph_(graph),
        listener_(graph_),
        runtime_(seed, std::move(kernels)),
        optimizer_(graph.optimizer) {
    TensorMap start = InitialState(graph, seed);
    for (const qparity::Variable& variable : graph.variables) {
      const auto make = variable.kind == qparity::Variable::Kind::kParameter ? Variable::Parameter
                                                                             : Variable::Constant;
      state_[variable.key] =
          make(runtime_, std::move(start.extract(variable.key).mapped()), variable.key);
    }
    optimizer_.slots() = std::move(start);
    for (const auto* parameter : TrainedParameters(graph)) {
      trained_.push_back(state_.at(parameter->key));
    }
    for (const Node& node : graph_.nodes) {
      last_reader_[node.output()] = &node;
      for (const std::string& key : node.inputs) last_reader_[key] = &node;
    }
    last_reader_[graph.loss] = nullptr;
  }

  absl::Status RunStep(const Step& step, Tap* tap) override {
    const bool training = step.context.training();
    if (training && graph_.loss.empty()) {
      return BadInput("the model has no loss, so it cannot train; add one, or run eval steps");
    }
    QP_ASSIGN_OR_RETURN(Variables values, Feed(step.batch));
    runtime_.BeginStep(step.context.step);
    runtime_.set_seed(step.context.seed);
    runtime_.set_listener(listener_.For(tap));
    std::optional<NoGradients> no_gradients;
    if (!training) no_gradients.emplace(runtime_);
    QP_RETURN_IF_ERROR(RunForward(step.context, values));
    if (!training || trained_.empty()) return absl::OkStatus();
    QP_RETURN_IF_ERROR(values.at(graph_.loss).Backward());
    return optimizer_.Step(trained_);
  }

  TensorMap ExportState() const override {
    TensorMap state = optimizer_.slots();
    for (const auto& [key, variable] : state_) state[key] = Tensor(variable.state().value.view());
    return state;
  }

  absl::Status ImportState(const TensorMap& state) override {
    for (const auto& [key, value] : state) {
      QP_ASSIGN_OR_RETURN(const View home, FindState(key));
      if (home.shape == value.shape()) continue;
      return BadInput("the value for ", key, " is ", ShapeText(value.shape()), "; it must be ",
                      ShapeText(home.shape));
    }
    for (const auto& [key, value] : state) {
      std::copy(value.begin(), value.end(), FindState(key)->data);
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Variables> Feed(const TensorMap& batch) {
    Variables values;
    int64_t batch_size = kBatch;
    for (const ModelInput& input : graph_.inputs) {
      const std::string key = InputKey(input.name);
      const auto found = batch.find(key);
      if (found == batch.end()) return BadInput("the batch has no ", key, "; add it");
      QP_RETURN_IF_ERROR(CheckInput(input, found->second.shape(), batch_size));
      values[key] = Variable::Constant(runtime_, found->second, key);
      QP_RETURN_IF_ERROR(values[key].status());
    }
    return values;
  }

  absl::Status RunForward(const StepContext& context, Variables& values) {
    std::vector<std::pair<VariableState*, Value>> old_buffers;
    absl::Cleanup undo = [&] {
      for (auto old = old_buffers.rbegin(); old != old_buffers.rend(); ++old) {
        old->first->value = old->second;
      }
    };
    for (const Node& node : graph_.nodes) {
      const Call call = CallOf(node, context, values);
      for (const Variable& buffer : call.buffers) {
        old_buffers.emplace_back(&buffer.state(), buffer.state().value);
      }
      const Variable output = Apply(call);
      QP_RETURN_IF_ERROR(output.status());
      if (last_reader_.at(output.name()) != &node) values.emplace(output.name(), output);
      for (const std::string& key : node.inputs) {
        if (last_reader_.at(key) == &node) values.erase(key);
      }
    }
    std::move(undo).Cancel();
    return absl::OkStatus();
  }

  Call CallOf(const Node& node, const StepContext& context, const Variables& values) const {
    Call call = {.op = node.op, .name = node.name, .mode = node.ContextIn(context).mode};
    for (int port = 0; port < std::ssize(node.inputs); ++port) {
      const auto value = values.find(node.inputs[port]);
      (port < node.data_inputs ? call.inputs : call.parameters)
          .push_back(value != values.end() ? value->second : state_.at(node.inputs[port]));
    }
    for (const std::string& key : node.buffers) call.buffers.push_back(state_.at(key));
    return call;
  }

  absl::StatusOr<View> FindState(const std::string& key) {
    if (const auto found = state_.find(key); found != state_.end()) {
      return found->second.state().value.Mutable();
    }
    if (const auto found = optimizer_.slots().find(key); found != optimizer_.slots().end()) {
      return found->second.view();
    }
    std::vector<std::string> keys;
    for (const auto& entry : ExportState()) keys.push_back(entry.first);
    return BadInput("the engine has no state \"", key, "\"; ", Suggestion(key, keys));
  }

  const Graph graph_;
  TapListener listener_;
  Runtime runtime_;
  Optimizer optimizer_;
  // Parameters and buffers.
  Variables state_;
  std::vector<Variable> trained_;
  // By key: the node after which the forward pass lets go of the value.
  absl::flat_hash_map<std::string, const Node*> last_reader_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> MakeEngine(const Graph& graph, uint64_t seed,
                                                   std::shared_ptr<Kernels> kernels) {
  QP_RETURN_IF_ERROR(CheckGraph(graph));
  return std::make_unique<EagerEngine>(graph, seed, std::move(kernels));
}

}  // namespace qparity::eager
