#pragma once

#include <functional>
#include <map>
#include <string>

#include "compare/oracles/quantizers/quantizer_formula.h"
#include "gtest/gtest.h"
#include "qparity/quantizer.h"

// One step of a quantizer and of its formula. Results are named as in the golden files.
namespace qparity::testing {

struct StepInput {
  Role role;
  StepContext context;
  Tensor x;
  Tensor dy;
  // As the step finds it.
  QuantizerState state;
};

// If `observed` holds "buffer.NAME", the output and the gradients are computed from that in place
// of the step's own buffer, so that a buffer's error is not counted again in what follows it.
TensorMap RunQuantizer(const Quantizer& quantizer, const StepInput& input,
                       const TensorMap& observed = {});
std::map<std::string, referee::Expected> RunFormula(const referee::QuantizerFormula& formula,
                                                    const StepInput& input,
                                                    const TensorMap& observed = {});

// Bit for bit where the bound is 0, the sign of zero included. Any NaN equals any other.
::testing::AssertionResult Meets(const Tensor& got, const referee::Array& wanted,
                                 const referee::Array& bound);

// Calls `body` once for each SIMD target of this CPU, with the kernels held to that target.
void OnEveryTarget(const std::function<void()>& body);

}  // namespace qparity::testing
