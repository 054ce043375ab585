#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "compare/oracles/quantizers/quantizer_formula.h"

// What a quantizer's output would be if it chose its levels in another way.
namespace qparity {

inline bool IsTie(double position) { return position - std::floor(position) == 0.5; }

// A way from a position on the axis of levels to a whole number.
struct RoundingRule {
  // It follows "rounds": "away from zero".
  const char* name;
  double (*round)(double position);
};

// The usual ones first.
const std::vector<RoundingRule>& TieRules();

// The output with element i on level `choose(i)`, which may lie between the declared ones. An
// element that keeps its level keeps its bits.
referee::Expected WithLevels(const referee::Rounding& declared,
                             const std::function<double(int64_t)>& choose);

// The output with exact ties rounded by `rule`.
referee::Expected WithTieRule(const referee::Rounding& declared, const RoundingRule& rule);

// How many elements are exactly between two levels of the range.
int64_t CountTies(const referee::Rounding& rounding);

// The first of TieRules that gives `output`. Null if there is no tie, or if none does.
const RoundingRule* TieRuleOf(const referee::Rounding& rounding, const Tensor& output);

// An array as a float32 engine holds it.
Tensor AsTensor(const referee::Array& array);

}  // namespace qparity
