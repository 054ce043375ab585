#include <algorithm>
#include <utility>

#include "eager/autograd/tracer.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/model.h"

namespace qparity::eager {
namespace {

absl::StatusOr<Model> TraceOnce(Runtime& runtime, const std::vector<ModelInput>& inputs,
                                const ForwardPass& forward, int64_t batch_size) {
  Tracer tracer(runtime);
  std::vector<Variable> variables;
  variables.reserve(inputs.size());
  for (const ModelInput& input : inputs) variables.push_back(tracer.Input(input, batch_size));
  const Results results = forward(variables);
  return tracer.Finish(results.output, results.loss ? &*results.loss : nullptr);
}

void SetMode(nn::Module& module, Mode mode) {
  if (mode == Mode::kTrain) return module.Train();
  module.Eval();
}

// Puts a module and its parts into the other mode than its own while it lives.
class OtherMode {
 public:
  explicit OtherMode(nn::Module& root) {
    modes_.emplace_back(&root, root.mode());
    for (size_t index = 0; index < modes_.size(); ++index) {
      for (nn::Module* part : modes_[index].first->parts()) modes_.emplace_back(part, part->mode());
    }
    SetMode(root, root.mode() == Mode::kTrain ? Mode::kEval : Mode::kTrain);
  }
  ~OtherMode() {
    for (const auto& [module, mode] : modes_) SetMode(*module, mode);
  }
  OtherMode(const OtherMode&) = delete;
  OtherMode& operator=(const OtherMode&) = delete;

 private:
  // Parents first.
  std::vector<std::pair<nn::Module*, Mode>> modes_;
};

// `cause` is what was different in the second pass.
absl::Status CheckSame(const absl::StatusOr<Model>& second, const Model& first, const char* cause,
                       const char* fix) {
  QP_RETURN_IF_ERROR(At(cause, second.status()));
  const auto refuse = [&](absl::string_view layer) {
    return BadInput("the forward pass changes at layer ", layer, " ", cause,
                    ", and one static program cannot hold both; ", fix);
  };
  const auto [own, other] =
      std::mismatch(first.layers.begin(), first.layers.end(), second->layers.begin(),
                    second->layers.end(), [](const Layer& a, const Layer& b) {
                      return a.name == b.name && a.inputs == b.inputs && a.shares == b.shares &&
                             a.op.index() == b.op.index() && OpSettings(a.op) == OpSettings(b.op);
                    });
  if (own != first.layers.end()) return refuse(own->name);
  if (other != second->layers.end()) return refuse(other->name);
  if (first.output != second->output) return refuse(first.output);
  if (first.loss != second->loss) return refuse(first.loss);
  for (const auto& [key, value] : first.weights) {
    const auto again = second->weights.find(key);
    if (again == second->weights.end() || !Identical(value.view(), again->second.view())) {
      return refuse(LayerOf(key));
    }
  }
  return absl::OkStatus();
}

bool DependsOnMode(const Op& op) {
  return std::holds_alternative<ops::BatchNorm>(op) || std::holds_alternative<ops::Dropout>(op) ||
         std::holds_alternative<ops::Quantize>(op) || std::holds_alternative<ops::Hook>(op);
}

}  // namespace

absl::StatusOr<Model> Trace(nn::Module& root, const std::vector<ModelInput>& inputs,
                            const ForwardPass& forward) {
  Runtime& runtime = root.runtime();
  if (runtime.tracer() != nullptr) return BadInput("a trace is running; call the pass directly");
  QP_ASSIGN_OR_RETURN(Model model, TraceOnce(runtime, inputs, forward, 2));
  QP_RETURN_IF_ERROR(CheckSame(TraceOnce(runtime, inputs, forward, 2), model, "on its next call",
                               "make what varies an input of the model"));
  QP_RETURN_IF_ERROR(CheckSame(TraceOnce(runtime, inputs, forward, 3), model,
                               "with another batch size",
                               "use 0 or -1 in a Reshape, and let constants broadcast"));
  const Mode mode = root.mode();
  const OtherMode other_mode(root);
  const absl::StatusOr<Model> flipped = TraceOnce(runtime, inputs, forward, 2);
  QP_RETURN_IF_ERROR(CheckSame(flipped, model, "between training and eval",
                               "make the same calls in both, and hand the mode to the op"));
  for (size_t index = 0; index < model.layers.size(); ++index) {
    Layer& layer = model.layers[index];
    const std::optional<Mode>& then = flipped->layers[index].mode;
    const bool follows = layer.mode == mode && then != mode;
    if (!follows && !layer.quantizers.empty()) {
      return BadInput("layer ", layer.name, " is in a mode of its own, but in a Model a layer's ",
                      "quantizers follow the step; put it in the root's mode");
    }
    if (follows || !DependsOnMode(layer.op)) layer.mode.reset();
  }
  QP_RETURN_IF_ERROR(BuildGraph(model).status());
  return model;
}

}  // namespace qparity::eager
