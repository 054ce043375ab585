#include "eager/autograd/tracer.h"
#include "eager/autograd/variable_state.h"
#include "qparity/core.h"
#include "qparity/eager.h"

namespace qparity::eager {

Variable Variable::Constant(Runtime& runtime, Tensor value, std::string name) {
  if (value.size() == 0 || value.shape().size() > kMaxRank) {
    return Variable(BadInput(name, " is ", ShapeText(value.shape()),
                             "; give it one element or more, and at most ", kMaxRank, " axes"));
  }
  return Variable(VariableState{
      .runtime = &runtime, .name = std::move(name), .value = Value(std::move(value))});
}

Variable Variable::Parameter(Runtime& runtime, Tensor value, std::string name) {
  Variable parameter = Constant(runtime, std::move(value), std::move(name));
  if (!parameter.ok()) return parameter;
  parameter.state_->history = std::make_shared<TapeNode>();
  parameter.state_->history->variable = parameter.name();
  return parameter;
}

Variable::Variable() : Variable(BadInput("a variable was used before it was given a value")) {}

Variable::Variable(absl::Status error) : Variable(VariableState{.status = std::move(error)}) {}

Variable::Variable(VariableState state)
    : state_(std::make_shared<VariableState>(std::move(state))) {}

const absl::Status& Variable::status() const { return state_->status; }

const std::string& Variable::name() const { return state_->name; }

const Shape& Variable::shape() const { return state_->value.shape(); }

bool Variable::takes_gradient() const { return state_->history != nullptr; }

absl::StatusOr<Tensor> Variable::Read() const {
  QP_RETURN_IF_ERROR(status());
  QP_RETURN_IF_ERROR(RefuseInTrace(*this, "reads"));
  return Tensor(state_->value.view());
}

absl::StatusOr<float> Variable::ReadScalar() const {
  QP_ASSIGN_OR_RETURN(const Tensor value, Read());
  if (value.size() == 1) return value[0];
  return BadInput(name(), " is ", ShapeText(shape()), ", not one number; use Read");
}

absl::Status Variable::Assign(Tensor value) {
  QP_RETURN_IF_ERROR(status());
  QP_RETURN_IF_ERROR(RefuseInTrace(*this, "assigns to"));
  if (value.shape() != shape()) {
    return BadInput("the value for ", name(), " is ", ShapeText(value.shape()), "; it must be ",
                    ShapeText(shape()));
  }
  state_->value = Value(std::move(value));
  return absl::OkStatus();
}

absl::Status Variable::Backward() const {
  QP_RETURN_IF_ERROR(status());
  QP_RETURN_IF_ERROR(RefuseInTrace(*this, "differentiates"));
  if (state_->value.size() != 1) {
    return BadInput(name(), " is ", ShapeText(shape()), "; call Backward on one number, a loss");
  }
  if (!takes_gradient()) {
    return BadInput(name(), " takes no gradient; compute it from a parameter, outside NoGradients");
  }
  return Backpropagate(state_->history, Value(Tensor(shape(), 1.0F)), *state_->runtime);
}

absl::StatusOr<Tensor> Variable::Gradient() const {
  QP_RETURN_IF_ERROR(status());
  QP_RETURN_IF_ERROR(RefuseInTrace(*this, "reads the gradient of"));
  if (!takes_gradient() || !state_->history->is_leaf()) {
    return BadInput(name(), " keeps no gradient; only a Variable::Parameter does");
  }
  if (state_->history->gradient.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat(name(), " has no gradient; call Backward on a loss that depends on it"));
  }
  return Tensor(state_->history->gradient.view());
}

void Variable::ClearGradient() {
  if (takes_gradient()) state_->history->gradient = {};
}

}  // namespace qparity::eager
