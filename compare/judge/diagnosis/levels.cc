#include "compare/judge/diagnosis/levels.h"

#include <algorithm>

#include "compare/judge/diagnosis/trial.h"

namespace qparity {
namespace {

bool IsTieInRange(const referee::Rounding& r, int64_t i) {
  return IsTie(r.position[i]) && r.position[i] > r.lowest[i] && r.position[i] < r.highest[i];
}

}  // namespace

const std::vector<RoundingRule>& TieRules() {
  static const std::vector<RoundingRule> rules = {
      {"to even", [](double tie) { return std::nearbyint(tie); }},
      {"away from zero", [](double tie) { return std::round(tie); }},
      {"up", [](double tie) { return tie + 0.5; }},
      {"toward zero", [](double tie) { return std::trunc(tie); }},
      {"down", [](double tie) { return tie - 0.5; }},
      {"to even after adding an odd zero point",
       [](double tie) { return std::nearbyint(tie + 1) - 1; }}};
  return rules;
}

referee::Expected WithLevels(const referee::Rounding& declared,
                             const std::function<double(int64_t)>& choose) {
  referee::Expected output = declared.output;
  for (int64_t i = 0; i < output.value.size(); ++i) {
    const double moved = (choose(i) - declared.level[i]) * declared.spacing[i];
    if (moved == 0 || std::isnan(moved)) continue;
    output.bound[i] += 4 * referee::kEpsilon * (std::abs(output.value[i]) + std::abs(moved));
    output.value[i] += moved;
  }
  return output;
}

referee::Expected WithTieRule(const referee::Rounding& declared, const RoundingRule& rule) {
  return WithLevels(declared, [&](int64_t i) {
    return IsTieInRange(declared, i) ? rule.round(declared.position[i]) : declared.level[i];
  });
}

int64_t CountTies(const referee::Rounding& rounding) {
  int64_t ties = 0;
  for (int64_t i = 0; i < rounding.position.size(); ++i) ties += IsTieInRange(rounding, i) ? 1 : 0;
  return ties;
}

const RoundingRule* TieRuleOf(const referee::Rounding& rounding, const Tensor& output) {
  if (CountTies(rounding) == 0) return nullptr;
  // A formula may allow either level next to a tie, which would let every rule pass.
  referee::Rounding strict = rounding;
  for (int64_t i = 0; i < output.size(); ++i) {
    if (IsTieInRange(rounding, i)) strict.output.bound[i] = 0;
  }
  for (const RoundingRule& rule : TieRules()) {
    if (Matches(output, WithTieRule(strict, rule))) return &rule;
  }
  return nullptr;
}

Tensor AsTensor(const referee::Array& array) {
  Tensor tensor = Tensor::Uninitialized(array.shape);
  std::copy(array.values.begin(), array.values.end(), tensor.begin());
  return tensor;
}

}  // namespace qparity
