#include <algorithm>

#include "eager/autograd/tracer.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/model.h"

namespace qparity::eager::nn {
namespace {

Tensor StartValue(const std::string& key, const VariableSpec& spec, uint64_t seed) {
  Graph graph;
  graph.variables.push_back({.key = key, .shape = spec.shape, .initializer = spec.initializer});
  return std::move(InitialState(graph, seed).at(key));
}

}  // namespace

Layer::Layer(Module& parent, const std::string& name, Op op, const Quantizers& quantizers)
    : Module(parent, name),
      op_(std::move(op)),
      input_quantizer_(MakePart(quantizers.input, Role::kInput)),
      weight_quantizer_(MakePart(quantizers.weight, Role::kWeight)),
      output_quantizer_(MakePart(quantizers.output, Role::kOutput)) {}

Variable Layer::operator()(const Variable& x) {
  if (!x.ok()) return x;
  if (const absl::Status made = MakeVariables(x); !made.ok()) {
    return Variable(At("layer " + name(), made));
  }
  Call call = {op_, {x}, parameters_, buffers_, name(), mode()};
  if (runtime().tracer() != nullptr) return Traced(call);
  Variable& input = call.inputs[0] = RunHooks(When::kPre, x);
  // Ids are not quantized.
  if (input_quantizer_ && IsDifferentiable(op_, 0)) input = (*input_quantizer_)(input);
  if (weight_quantizer_) call.parameters[0] = (*weight_quantizer_)(parameters_[0]);
  const Variable y = Apply(call);
  return RunHooks(When::kPost, output_quantizer_ ? (*output_quantizer_)(y) : y);
}

absl::StatusOr<HookHandle> Layer::AddHook(When when, const std::string& name, HookPtr hook) {
  const auto same = [&](const HookPart& each) {
    return each.hook.when == when && each.hook.name == name;
  };
  if (hook == nullptr || name.empty() || std::any_of(hooks_.begin(), hooks_.end(), same)) {
    return BadInput("layer ", this->name(), ": give AddHook a hook, and a name that is not taken");
  }
  auto part =
      std::make_unique<Layer>(*this, absl::StrCat(WhenName(when), ".", name), ops::Hook{hook});
  hooks_.push_back({{when, name, std::move(hook)}, std::move(part)});
  return HookHandle{this->name(), when, name};
}

absl::Status Layer::RemoveHook(const HookHandle& handle) {
  const auto named = [&](const HookPart& each) {
    return handle.layer == name() && each.hook.when == handle.when && each.hook.name == handle.name;
  };
  if (std::erase_if(hooks_, named) > 0) return absl::OkStatus();
  return BadInput("layer ", name(), " has no hook ", handle.name, "; was it removed already?");
}

Variable Layer::RunHooks(When when, Variable x) {
  for (const HookPart& each : hooks_) {
    if (each.hook.when == when) x = (*each.part)(x);
  }
  return x;
}

// In a Model the quantizers and hooks are part of the layer, and no calls of their own.
Variable Layer::Traced(const Call& call) {
  Variable y = Apply(call);
  if (!y.ok()) return y;
  std::map<Role, QuantizerPtr> quantizers;
  for (const auto* part : {&input_quantizer_, &weight_quantizer_, &output_quantizer_}) {
    if (*part == nullptr) continue;
    const auto& op = std::get<ops::Quantize>((*part)->op_);
    quantizers[op.role] = op.quantizer;
  }
  std::vector<LayerHook> hooks;
  hooks.reserve(hooks_.size());
  for (const HookPart& each : hooks_) hooks.push_back(each.hook);
  std::vector<Variable> variables = Parameters();
  for (Variable& buffer : Buffers()) variables.push_back(std::move(buffer));
  runtime().tracer()->Dress(name(), std::move(quantizers), std::move(hooks), variables);
  return y;
}

absl::Status Layer::MakeVariables(const Variable& x) {
  if (has_variables_) return absl::OkStatus();
  QP_RETURN_IF_ERROR(CheckName());
  QP_ASSIGN_OR_RETURN(const Signature signature, SignatureOf(op_, {x.shape()}));
  if (weight_quantizer_ &&
      (signature.parameters.empty() || signature.parameters[0].name != "weight")) {
    return BadInput("it has no weight; remove its weight quantizer");
  }
  const uint64_t seed = runtime().seed();
  for (const VariableSpec& spec : signature.parameters) {
    const std::string key = Key(name(), spec.name);
    parameters_.push_back(Variable::Parameter(runtime(), StartValue(key, spec, seed), key));
  }
  for (const VariableSpec& spec : signature.buffers) {
    const std::string key = Key(name(), spec.name);
    buffers_.push_back(Variable::Constant(runtime(), StartValue(key, spec, seed), key));
  }
  has_variables_ = true;
  return absl::OkStatus();
}

std::unique_ptr<Layer> Layer::MakePart(const QuantizerPtr& quantizer, Role role) {
  if (quantizer == nullptr) return nullptr;
  const ops::Quantize op{FitToRole(quantizer, role).value_or(quantizer), role};
  return std::make_unique<Layer>(*this, absl::StrCat(RoleName(role), "_quant"), op);
}

}  // namespace qparity::eager::nn
