#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compare/oracles/numbers/bounded.h"
#include "qparity/core.h"
#include "qparity/ops.h"

// The arithmetic of each op. Callers go through compare/oracles/referee/ops.h, which checks the
// operands.
namespace qparity::referee {

// The inputs of a product or a normalization.
enum Port { kInput, kWeight, kBias };

// One call of an op, on operands that are known to fit it.
struct Call {
  const std::string& layer;
  const std::vector<Array>& inputs;
  const std::vector<Array>& buffers;
  StepContext context;
  Shape output;

  const Array& x() const { return inputs[0]; }
};

// An op's forward pass beside its adjoint. It refers to the op and the call that it was made for.
struct Rule {
  std::function<Expected()> forward;
  std::function<Expected(const Array& dy, int port)> backward;
  // Only for an op with buffers.
  std::function<std::vector<Expected>()> observe;
};

// products.cc
Rule RuleFor(const ops::Conv2d& op, const Call& call);
Rule RuleFor(const ops::ConvTranspose2d& op, const Call& call);
Rule RuleFor(const ops::Linear& op, const Call& call);
Rule RuleFor(const ops::MatMul& op, const Call& call);

// normalization.cc
Rule RuleFor(const ops::BatchNorm& op, const Call& call);
Rule RuleFor(const ops::LayerNorm& op, const Call& call);
Rule RuleFor(const ops::FoldNorm& op, const Call& call);

// elementwise.cc
Rule RuleFor(const ops::Relu& op, const Call& call);
Rule RuleFor(const ops::LeakyRelu& op, const Call& call);
Rule RuleFor(const ops::Clip& op, const Call& call);
Rule RuleFor(const ops::HardSwish& op, const Call& call);
Rule RuleFor(const ops::Sigmoid& op, const Call& call);
Rule RuleFor(const ops::Tanh& op, const Call& call);
Rule RuleFor(const ops::Gelu& op, const Call& call);
Rule RuleFor(const ops::Dropout& op, const Call& call);
Rule RuleFor(const ops::Scale& op, const Call& call);
Rule RuleFor(const ops::Add& op, const Call& call);
Rule RuleFor(const ops::Multiply& op, const Call& call);
// NotFound for a custom hook.
absl::StatusOr<Rule> RuleFor(const ops::Hook& op, const Call& call);

// pooling.cc
Rule RuleFor(const ops::MaxPool2d& op, const Call& call);
Rule RuleFor(const ops::AvgPool2d& op, const Call& call);
Rule RuleFor(const ops::GlobalAvgPool& op, const Call& call);

// movement.cc
Rule RuleFor(const ops::Embedding& op, const Call& call);
Rule RuleFor(const ops::Parameter& op, const Call& call);
Rule RuleFor(const ops::Concat& op, const Call& call);
Rule RuleFor(const ops::Identity& op, const Call& call);
Rule RuleFor(const ops::Flatten& op, const Call& call);
Rule RuleFor(const ops::Reshape& op, const Call& call);
Rule RuleFor(const ops::Transpose& op, const Call& call);

// losses.cc
Rule RuleFor(const ops::Softmax& op, const Call& call);
Rule RuleFor(const ops::CrossEntropy& op, const Call& call);
Rule RuleFor(const ops::MeanSquaredError& op, const Call& call);

}  // namespace qparity::referee
