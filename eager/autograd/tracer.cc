#include "eager/autograd/tracer.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_replace.h"
#include "eager/autograd/variable_state.h"
#include "qparity/core.h"
#include "qparity/model.h"
#include "qparity/ops.h"

namespace qparity::eager {

Tracer::Tracer(Runtime& runtime) : runtime_(runtime) {
  runtime_.BeginStep(runtime_.step());
  runtime_.set_tracer(this);
}

Tracer::~Tracer() {
  runtime_.set_tracer(nullptr);
  runtime_.BeginStep(runtime_.step());
  for (const Variable& variable : made_) {
    variable.state() = {BadInput(variable.name(), " was kept from a traced pass, and has no ",
                                 "values; make it an input of the model")};
  }
}

Variable Tracer::Placeholder(const std::string& name, const std::string& key, const Shape& shape) {
  const Variable& variable = made_.emplace_back(
      VariableState{.runtime = &runtime_, .name = key, .value = Value::Zeros(shape)});
  sources_[&variable.state()] = name;
  return variable;
}

Variable Tracer::Input(const ModelInput& input, int64_t batch_size) {
  Shape shape = input.shape;
  std::replace(shape.begin(), shape.end(), kBatch, batch_size);
  if (const absl::Status fits = SignatureOf(ops::Identity{}, {shape}).status(); !fits.ok()) {
    return Variable(Refuse(At("input " + input.name, fits)));
  }
  model_.inputs.push_back(input);
  return Placeholder(input.name, InputKey(input.name), shape);
}

Variable Tracer::Record(const Call& call, const std::string& name, const Shape& output) {
  const absl::Status added = AddLayer(call, name);
  if (!added.ok()) return Variable(Refuse(At("layer " + name, added)));
  return Placeholder(name, OutputKey(name), output);
}

absl::Status Tracer::AddLayer(const Call& call, const std::string& name) {
  if (!runtime_.recording()) {
    return BadInput("it is called under NoGradients, which a Model cannot express; give it ",
                    "constants as parameters, or trace outside NoGradients");
  }
  Layer layer{.name = name, .op = call.op, .mode = call.mode};
  for (const Variable& input : call.inputs) {
    QP_ASSIGN_OR_RETURN(layer.inputs.emplace_back(), SourceOf(input));
  }
  QP_RETURN_IF_ERROR(BindVariables(call, layer));
  model_.layers.push_back(std::move(layer));
  return absl::OkStatus();
}

absl::StatusOr<std::string> Tracer::SourceOf(const Variable& variable) {
  QP_RETURN_IF_ERROR(variable.status());
  if (const auto found = sources_.find(&variable.state()); found != sources_.end()) {
    return found->second;
  }
  const std::string name = runtime_.NameCall(absl::StrReplaceAll(variable.name(), {{"/", "."}}));
  const ops::Parameter op{{variable.shape().begin(), variable.shape().end()}};
  QP_RETURN_IF_ERROR(AddLayer({.op = op, .parameters = {variable}}, name));
  return sources_[&variable.state()] = name;
}

absl::Status Tracer::CheckOwnValue(const Variable& variable) const {
  const auto is_it = [&](const Variable& each) { return &each.state() == &variable.state(); };
  if (std::any_of(made_.begin(), made_.end(), is_it)) {
    return BadInput("it takes the computed ", variable.name(), " where a layer holds a variable; ",
                    "use MatMul or Multiply, or for a quantized weight an nn::Layer");
  }
  if (!variable.takes_gradient() || variable.state().history->is_leaf()) return absl::OkStatus();
  return BadInput(variable.name(), " was computed from parameters before the trace began; ",
                  "compute it in the forward pass");
}

absl::Status Tracer::BindVariables(const Call& call, Layer& layer) {
  std::vector<Shape> shapes;
  shapes.reserve(call.inputs.size());
  for (const Variable& input : call.inputs) shapes.push_back(input.shape());
  QP_ASSIGN_OR_RETURN(Signature signature, SignatureOf(call.op, shapes));
  std::vector<VariableSpec> specs = std::move(signature.parameters);
  specs.insert(specs.end(), signature.buffers.begin(), signature.buffers.end());
  std::vector<Variable> variables = call.parameters;
  variables.insert(variables.end(), call.buffers.begin(), call.buffers.end());
  if (variables.empty()) return absl::OkStatus();

  // The earlier layer that holds each variable under the same name, or this one.
  std::vector<std::string> holders;
  for (size_t i = 0; i < variables.size(); ++i) {
    QP_RETURN_IF_ERROR(CheckOwnValue(variables[i]));
    const auto [known, is_new] =
        keys_.emplace(&variables[i].state(), Key(layer.name, specs[i].name));
    if (is_new) model_.weights[known->second] = Tensor(variables[i].state().value.view());
    met_.push_back(variables[i]);
    holders.emplace_back(NameOf(known->second) == specs[i].name ? LayerOf(known->second) : "");
  }
  layer.trainable = call.parameters.empty() || call.parameters[0].takes_gradient();
  for (const Variable& parameter : call.parameters) {
    if (parameter.takes_gradient() == layer.trainable) continue;
    return BadInput("only some of its parameters are trained; train all of them or none");
  }

  const bool ties = specs[0].name == "weight" && !holders[0].empty();
  const std::string& owner = holders.back();
  const auto earlier = std::find_if(model_.layers.begin(), model_.layers.end(),
                                    [&](const Layer& each) { return each.name == owner; });
  const bool is_call = earlier != model_.layers.end() && earlier->op.index() == layer.op.index();
  const std::string& home = is_call ? owner : layer.name;
  const std::string& weight_home = is_call && !earlier->tied_to.empty() ? earlier->tied_to : home;
  // A weight alone shows a tie, and not whether the layer around it is the same.
  const bool fits = std::all_of(holders.begin() + (ties ? 1 : 0), holders.end(),
                                [&](const std::string& holder) { return holder == home; });
  if (!fits || (ties && is_call && holders[0] != weight_home)) {
    return BadInput("it shares some variables with another layer; share all, or the weight alone");
  }
  if (is_call && variables.size() > (ties ? 1 : 0)) {
    layer.shares = owner;
  } else if (ties && holders[0] != layer.name) {
    layer.tied_to = holders[0];
  }
  return absl::OkStatus();
}

void Tracer::Dress(const std::string& owner, std::map<Role, QuantizerPtr> quantizers,
                   std::vector<LayerHook> hooks, const std::vector<Variable>& variables) {
  Layer& layer = model_.layers.back();
  layer.quantizers = std::move(quantizers);
  if (layer.name != owner) {
    layer.shares = owner;
    layer.tied_to.clear();
    return;
  }
  layer.hooks = std::move(hooks);
  for (const Variable& each : variables) {
    if (LayerOf(each.name()) == owner) continue;
    model_.weights[each.name()] = Tensor(each.state().value.view());
  }
}

absl::Status Tracer::Refuse(const absl::Status& why) {
  status_.Update(why);
  return why;
}

absl::StatusOr<Model> Tracer::Finish(const Variable& output, const Variable* loss) {
  QP_RETURN_IF_ERROR(status_);
  QP_ASSIGN_OR_RETURN(model_.output, SourceOf(output));
  if (loss != nullptr) {
    QP_ASSIGN_OR_RETURN(model_.loss, SourceOf(*loss));
  }
  return std::move(model_);
}

absl::Status RefuseInTrace(const Variable& variable, const char* action) {
  Tracer* tracer = variable.ok() ? variable.state().runtime->tracer() : nullptr;
  if (tracer == nullptr) return absl::OkStatus();
  return tracer->Refuse(
      BadInput("the forward pass ", action, " ", variable.name(),
               ", so what it does may depend on data, and one static program cannot hold it; ",
               "compute with ops alone, or keep this model on the eager engine"));
}

}  // namespace qparity::eager
