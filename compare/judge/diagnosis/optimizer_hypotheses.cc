#include "compare/judge/diagnosis/optimizer_hypotheses.h"

#include <cmath>

#include "compare/judge/verdict/cause_ids.h"

namespace qparity {
namespace {

using referee::Array;
using referee::Expected;

enum AdamSlot { kStep, kAverage, kSquareAverage };

// For a formula with a few more roundings than the one that was replayed in its place.
Prediction Loosened(Prediction prediction) {
  for (Expected& each : prediction) {
    for (double& bound : each.bound.values) bound *= 2;
  }
  return prediction;
}

void TryFormulas(const Sgd& sgd, const UpdateCall& call, Trial& trial) {
  if (sgd.momentum == 0) return;
  const Array& weight = call.operands.parameter;
  UpdateCall nesterov = call;
  UpdateCall dampened = call;
  std::get<Sgd>(dampened.optimizer).weight_decay *= 1 - sgd.momentum;
  for (int64_t i = 0; i < weight.size(); ++i) {
    const double gradient = call.operands.gradient[i] + sgd.weight_decay * weight[i];
    nesterov.updated[0][i] = gradient + sgd.momentum * call.updated[0][i];
    dampened.operands.gradient[i] *= 1 - sgd.momentum;
  }
  trial.Test(cause::kOptimizerFormula, Loosened(nesterov.Replay()), "uses Nesterov momentum");
  trial.Test(cause::kOptimizerFormula, Loosened(dampened.Replay()),
             "keeps an average of the gradients as momentum, not their sum");
}

void TryFormulas(const Adam& adam, const UpdateCall& call, Trial& trial) {
  UpdateCall uncorrected = call;
  uncorrected.updated[kStep][0] = INFINITY;
  trial.Test(cause::kOptimizerFormula, uncorrected.Replay(), "applies no bias correction");

  const double correction = 1 - std::pow(adam.beta2, call.updated[kStep][0]);
  UpdateCall inside = call;
  std::get<Adam>(inside.optimizer).eps = 0;
  for (double& square : inside.updated[kSquareAverage].values) square += adam.eps * correction;
  trial.Test(cause::kOptimizerFormula, Loosened(inside.Replay()),
             "adds eps before the square root, not after it");

  UpdateCall early = call;
  std::get<Adam>(early.optimizer).eps /= std::sqrt(correction);
  trial.Test(cause::kOptimizerFormula, Loosened(early.Replay()),
             "adds eps before the bias correction, as TensorFlow does");
}

void TryDecoupledDecay(const UpdateCall& call, Trial& trial) {
  UpdateCall decoupled = call;
  std::visit(
      [&](auto& optimizer) {
        const double kept = 1 - optimizer.learning_rate * std::exchange(optimizer.weight_decay, 0);
        for (double& weight : decoupled.operands.parameter.values) weight *= kept;
      },
      decoupled.optimizer);
  trial.Test(cause::kOptimizerFormula, Loosened(decoupled.Replay()),
             "decays the weight itself, as AdamW does, and adds no decay to the gradient");
}

void TryNoUpdate(const UpdateCall& call, Trial& trial) {
  Prediction skipped = trial.declared();
  skipped.back() = Exactly(call.operands.parameter);
  const std::string text = "leaves this parameter as it was";
  trial.Test(cause::kUpdateSkipped, skipped, text);
  for (size_t i = 0; i + 1 < skipped.size(); ++i) skipped[i] = Exactly(call.operands.slots[i]);
  trial.Test(cause::kUpdateSkipped, skipped, text);
}

void FitSettings(const UpdateCall& call, Trial& trial) {
  for (const auto& each : OptimizerSettings(call.optimizer)) {
    const auto predict = [&](double value) {
      Settings settings = OptimizerSettings(call.optimizer);
      settings[each.first] = value;
      const absl::StatusOr<Optimizer> other =
          MakeOptimizer(OptimizerType(call.optimizer), settings);
      return other.ok() ? UpdateCall{*other, call.operands, call.updated}.Replay() : Prediction();
    };
    const double declared = std::get<double>(each.second);
    if (const std::optional<double> fitted = trial.FitNumber(predict, declared)) {
      trial.Test(cause::kOptimizerSetting, predict(*fitted),
                 AsIf(each.first, FittedText(*fitted), FittedText(declared)));
    }
  }
}

}  // namespace

Prediction UpdateCall::Replay() const {
  Prediction prediction;
  for (int slot = 0; slot <= std::ssize(updated); ++slot) {
    absl::StatusOr<Expected> result =
        slot < std::ssize(updated)
            ? referee::UpdateSlot(optimizer, operands, slot)
            : referee::UpdateParameter(optimizer, {operands.parameter, operands.gradient, updated});
    if (!result.ok()) return {};
    prediction.push_back(*std::move(result));
  }
  return prediction;
}

void TryOptimizerHypotheses(const UpdateCall& call, Trial& trial) {
  if (trial.declared().empty()) return;
  TryNoUpdate(call, trial);
  UpdateCall fresh = call;
  for (Array& slot : fresh.operands.slots) slot = Array(slot.shape);
  trial.Test(cause::kOptimizerStateLost, fresh.Replay(),
             "updates as if the optimizer's slots had been set back to 0");
  TryDecoupledDecay(call, trial);
  std::visit([&](const auto& optimizer) { TryFormulas(optimizer, call, trial); }, call.optimizer);
  if (trial.fits().empty()) FitSettings(call, trial);
}

Prediction Decayed(const Optimizer& optimizer, const Array& value) {
  UpdateCall call{optimizer, {value, Array(value.shape)}};
  for (const OptimizerSlot& slot : OptimizerSlots(optimizer)) {
    call.operands.slots.emplace_back(slot.scalar ? Shape{} : value.shape);
  }
  call.updated = call.operands.slots;
  const Prediction slots = call.Replay();
  for (size_t i = 0; i + 1 < slots.size(); ++i) call.updated[i] = slots[i].value;
  const Prediction results = call.Replay();
  return results.empty() ? results : Prediction{results.back()};
}

}  // namespace qparity
