#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "compare/oracles/quantizers/quantizer_formula.h"
#include "qparity/core.h"

// What the files of formulas have in common.
namespace qparity::referee {

using FormulaFactory =
    std::function<absl::StatusOr<std::unique_ptr<QuantizerFormula>>(const Settings&)>;
using FormulaTable = std::map<std::string, FormulaFactory>;

// The factory of a formula that lists its settings in Fields, as qparity/core.h describes.
template <typename Formula>
absl::StatusOr<std::unique_ptr<QuantizerFormula>> FromFields(const Settings& settings) {
  auto formula = std::make_unique<Formula>();
  QP_RETURN_IF_ERROR(ReadFields(settings, *formula));
  return std::unique_ptr<QuantizerFormula>(std::move(formula));
}

// Rounds to float32. After one +, -, * or / of float32 values that is the float32 result.
inline double F32(double value) {
  // Volatile, because GCC 12 drops the rounding when it vectorizes two of these side by side.
  const volatile auto rounded = static_cast<float>(value);
  return rounded;
}

inline std::vector<Expected> Unchanged(const std::vector<Array>& buffers) {
  std::vector<Expected> expected;
  for (const Array& buffer : buffers) expected.push_back(Exactly(buffer));
  return expected;
}

// To be filled in, element by element.
inline Rounding BlankRounding(const Shape& shape) {
  const Array zeros(shape);
  return {true, zeros, zeros, zeros, zeros, zeros, Expected(shape)};
}

inline Rounding WithoutRounding(Array output) {
  return {.active = false, .output = Exactly(std::move(output))};
}

}  // namespace qparity::referee
