#include "eager/autograd/tracer.h"
#include "eager/autograd/variable_state.h"
#include "eager/ops/rules.h"
#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/model.h"
#include "qparity/ops.h"

namespace qparity::eager {
namespace {

// Passes on an operand's error as it is, so that the message names the first call that failed.
absl::StatusOr<Runtime*> RuntimeOf(const Call& call) {
  Runtime* runtime = nullptr;
  for (const std::vector<Variable>* group : {&call.inputs, &call.parameters, &call.buffers}) {
    for (const Variable& variable : *group) {
      QP_RETURN_IF_ERROR(variable.status());
      if (runtime == nullptr) runtime = variable.state().runtime;
      if (runtime == variable.state().runtime) continue;
      return BadInput(OpType(call.op), ": ", variable.name(),
                      " belongs to another Runtime; make all operands with the same one");
    }
  }
  if (runtime == nullptr) return BadInput(OpType(call.op), ": it has no operand; give it one");
  return runtime;
}

absl::Status CheckVariables(const char* noun, const std::vector<Variable>& given,
                            const std::vector<VariableSpec>& wanted) {
  if (given.size() != wanted.size()) {
    return BadInput("it takes ", Counted(std::ssize(wanted), noun), ", not ", given.size());
  }
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].shape() == wanted[i].shape) continue;
    return BadInput(given[i].name(), " is ", ShapeText(given[i].shape()),
                    " but this input needs a ", wanted[i].name, " of ", ShapeText(wanted[i].shape));
  }
  return absl::OkStatus();
}

absl::StatusOr<Shape> OutputShape(const Call& call) {
  std::vector<Shape> inputs;
  inputs.reserve(call.inputs.size());
  for (const Variable& input : call.inputs) inputs.push_back(input.shape());
  QP_ASSIGN_OR_RETURN(const Signature signature, SignatureOf(call.op, inputs));
  QP_RETURN_IF_ERROR(CheckVariables("parameter", call.parameters, signature.parameters));
  QP_RETURN_IF_ERROR(CheckVariables("buffer", call.buffers, signature.buffers));
  return signature.output;
}

// Null if no operand takes a gradient.
std::shared_ptr<TapeNode> Record(const Invocation& in, BackwardFunction backward) {
  auto node = std::make_shared<TapeNode>();
  bool any = false;
  for (int port = 0; port < in.operand_count(); ++port) {
    node->operands.push_back(in.wanted(port) ? in.variable(port).state().history : nullptr);
    any = any || in.wanted(port);
  }
  if (!any) return nullptr;
  node->variable = OutputKey(in.name());
  node->call = in.name();
  node->order = in.runtime().NextOrder();
  node->backward = std::move(backward);
  return node;
}

absl::StatusOr<Variable> Run(const Call& call, const std::string& name, Runtime& runtime) {
  QP_ASSIGN_OR_RETURN(Shape shape, OutputShape(call));
  if (Tracer* tracer = runtime.tracer()) return tracer->Record(call, name, shape);
  const Invocation in(call, name, std::move(shape), runtime);
  QP_ASSIGN_OR_RETURN(Result result,
                      std::visit([&](const auto& op) { return Forward(op, in); }, call.op));
  if (Listener* listener = runtime.listener()) {
    // An output that is an operand passed through needs memory of its own. Any other is shared
    // with the op's closure alone, which must see what the listener leaves.
    const bool passed_through = result.output.SharesWith(in[0]);
    listener->OnOutput(name, passed_through ? result.output.Mutable() : result.output.Shared());
  }
  return Variable(VariableState{.runtime = &runtime,
                                .name = OutputKey(name),
                                .value = std::move(result.output),
                                .history = Record(in, std::move(result.backward))});
}

}  // namespace

Variable Apply(const Call& call) {
  const absl::StatusOr<Runtime*> runtime = RuntimeOf(call);
  if (!runtime.ok()) return Variable(runtime.status());
  const std::string name = (*runtime)->NameCall(call.name.empty() ? OpType(call.op) : call.name);
  absl::StatusOr<Variable> output = Run(call, name, **runtime);
  return output.ok() ? *std::move(output) : Variable(At("layer " + name, output.status()));
}

}  // namespace qparity::eager
