#include <cmath>
#include <map>

#include "eager/autograd/variable_state.h"
#include "eager/ops/math.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/model.h"

namespace qparity::eager {
namespace {

bool HasGradient(const Variable& variable) {
  return variable.takes_gradient() && !variable.state().history->gradient.empty();
}

// One update of one parameter. It uses up the gradient.
class ParameterUpdate {
 public:
  ParameterUpdate(VariableState& parameter, TensorMap& slots)
      : parameter_(parameter),
        slots_(slots),
        gradient_(std::exchange(parameter.history->gradient, {})) {}

  void operator()(const Sgd& sgd) {
    Decay(sgd.weight_decay);
    const auto descend = [rate = static_cast<float>(sgd.learning_rate)](float w, float direction) {
      return w - rate * direction;
    };
    if (sgd.momentum > 0) {
      const auto momentum = static_cast<float>(sgd.momentum);
      Move(descend, Advance("momentum", [=](float v, float g) { return momentum * v + g; }));
    } else {
      Move(descend, gradient_);
    }
  }

  void operator()(const Adam& adam) {
    Decay(adam.weight_decay);
    Tensor& count = Slot("step", {});
    count[0] += 1;
    Announce(SlotKey(parameter_.name, "step"), count.view());

    const auto take1 = static_cast<float>(1 - adam.beta1);
    const auto keep2 = static_cast<float>(adam.beta2);
    const auto take2 = static_cast<float>(1 - adam.beta2);
    const Tensor& mean = Advance("exp_avg", [=](float m, float g) { return m + take1 * (g - m); });
    const Tensor& square =
        Advance("exp_avg_sq", [=](float v, float g) { return keep2 * v + take2 * g * g; });

    const double step = count[0];
    const auto rate = static_cast<float>(adam.learning_rate / (1 - std::pow(adam.beta1, step)));
    const auto correction = static_cast<float>(std::sqrt(1 - std::pow(adam.beta2, step)));
    const auto eps = static_cast<float>(adam.eps);
    Move(
        [=](float w, float m, float v) { return w - rate * m / (std::sqrt(v) / correction + eps); },
        mean, square);
  }

 private:
  void Decay(double weight_decay) {
    if (weight_decay == 0) return;
    const auto decay = static_cast<float>(weight_decay);
    Update(
        gradient_, [=](float g, float w) { return g + decay * w; }, parameter_.value);
  }

  Tensor& Slot(const char* name, const Shape& shape) {
    return slots_.try_emplace(SlotKey(parameter_.name, name), shape).first->second;
  }

  // slot = rule(slot, gradient)
  template <typename Rule>
  const Tensor& Advance(const char* name, Rule rule) {
    Tensor& slot = Slot(name, gradient_.shape());
    MapInto(slot.view(), rule, slot, gradient_);
    Announce(SlotKey(parameter_.name, name), slot.view());
    return slot;
  }

  // parameter = rule(parameter, operands...)
  template <typename Rule, typename... Operands>
  void Move(Rule rule, const Operands&... operands) {
    Update(parameter_.value, rule, operands...);
    Announce(parameter_.name, parameter_.value.Mutable());
  }

  void Announce(const std::string& key, const View& value) const {
    if (Listener* listener = parameter_.runtime->listener()) listener->OnUpdate(key, value);
  }

  VariableState& parameter_;
  TensorMap& slots_;
  Value gradient_;
};

}  // namespace

absl::Status Optimizer::Check(const std::vector<Variable>& parameters) const {
  QP_RETURN_IF_ERROR(MakeOptimizer(OptimizerType(rule_), OptimizerSettings(rule_)).status());
  const std::vector<OptimizerSlot> kinds = OptimizerSlots(rule_);
  std::map<absl::string_view, const VariableState*> by_name;
  for (const Variable& parameter : parameters) {
    QP_RETURN_IF_ERROR(parameter.status());
    if (!HasGradient(parameter)) continue;
    if (by_name.emplace(parameter.name(), &parameter.state()).first->second != &parameter.state()) {
      return BadInput("two parameters are named \"", parameter.name(), "\"; rename one");
    }
    for (const OptimizerSlot& kind : kinds) {
      const auto slot = slots_.find(SlotKey(parameter.name(), kind.name));
      const Shape wanted = kind.scalar ? Shape{} : parameter.shape();
      if (slot == slots_.end() || slot->second.shape() == wanted) continue;
      return BadInput(slot->first, " is ", ShapeText(slot->second.shape()), "; it must be ",
                      ShapeText(wanted));
    }
  }
  if (!by_name.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("no parameter has a gradient; call Backward before Step");
}

absl::Status Optimizer::Step(const std::vector<Variable>& parameters) {
  QP_RETURN_IF_ERROR(Check(parameters));
  for (const Variable& parameter : parameters) {
    if (HasGradient(parameter)) std::visit(ParameterUpdate(parameter.state(), slots_), rule_);
  }
  return absl::OkStatus();
}

}  // namespace qparity::eager
