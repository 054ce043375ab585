#include "compare/oracles/referee/update.h"

#include "compare/oracles/numbers/bounded.h"
#include "qparity/core.h"

namespace qparity::referee {
namespace {

enum AdamSlot { kStep, kAverage, kSquareAverage };

absl::Status Check(const Optimizer& optimizer, const UpdateOperands& operands) {
  const Shape& shape = operands.parameter.shape;
  const std::vector<OptimizerSlot> slots = OptimizerSlots(optimizer);
  bool fits = operands.gradient.shape == shape && operands.slots.size() == slots.size();
  for (size_t i = 0; fits && i < slots.size(); ++i) {
    fits = operands.slots[i].shape == (slots[i].scalar ? Shape{} : shape);
  }
  if (fits) return absl::OkStatus();
  return BadInput("the gradient or the slots do not fit a parameter of shape ", ShapeText(shape));
}

Bounded DecayedGradient(const UpdateOperands& in, double weight_decay, int64_t i) {
  if (weight_decay == 0) return in.gradient[i];
  return in.gradient[i] + Rounded(weight_decay) * in.parameter[i];
}

Expected NewSlot(const Sgd& sgd, const UpdateOperands& in, int slot) {
  return Tabulate(in.parameter.shape, [&](int64_t i) {
    return Rounded(sgd.momentum) * in.slots[slot][i] + DecayedGradient(in, sgd.weight_decay, i);
  });
}

Expected NewParameter(const Sgd& sgd, const UpdateOperands& in) {
  return Tabulate(in.parameter.shape, [&](int64_t i) {
    const Bounded velocity =
        in.slots.empty() ? DecayedGradient(in, sgd.weight_decay, i) : Bounded(in.slots[0][i]);
    return in.parameter[i] - Rounded(sgd.learning_rate) * velocity;
  });
}

Expected NewSlot(const Adam& adam, const UpdateOperands& in, int slot) {
  const Array& before = in.slots[slot];
  if (slot == kStep) return Tabulate({}, [&](int64_t i) { return before[i] + 1; });
  const double beta = slot == kAverage ? adam.beta1 : adam.beta2;
  const Bounded keep = Rounded(beta);
  const Bounded take = Rounded(1 - beta);
  return Tabulate(before.shape, [&](int64_t i) {
    const Bounded g = DecayedGradient(in, adam.weight_decay, i);
    const Bounded old = before[i];
    if (slot == kSquareAverage) return keep * old + take * g * g;
    return Either(keep * old + take * g, old + take * (g - old));
  });
}

Expected NewParameter(const Adam& adam, const UpdateOperands& in) {
  const double step = in.slots[kStep][0];
  const Bounded rate = Rounded(adam.learning_rate / (1 - std::pow(adam.beta1, step)), 3);
  const Bounded correction = Rounded(std::sqrt(1 - std::pow(adam.beta2, step)));
  return Tabulate(in.parameter.shape, [&](int64_t i) {
    const Bounded spread = Sqrt(in.slots[kSquareAverage][i]) / correction + Rounded(adam.eps);
    return in.parameter[i] - rate * in.slots[kAverage][i] / spread;
  });
}

}  // namespace

absl::StatusOr<Expected> UpdateSlot(const Optimizer& optimizer, const UpdateOperands& operands,
                                    int slot) {
  QP_RETURN_IF_ERROR(Check(optimizer, operands));
  if (slot < 0 || slot >= std::ssize(operands.slots)) return BadInput("there is no slot ", slot);
  return std::visit([&](const auto& each) { return NewSlot(each, operands, slot); }, optimizer);
}

absl::StatusOr<Expected> UpdateParameter(const Optimizer& optimizer,
                                         const UpdateOperands& operands) {
  QP_RETURN_IF_ERROR(Check(optimizer, operands));
  return std::visit([&](const auto& each) { return NewParameter(each, operands); }, optimizer);
}

}  // namespace qparity::referee
