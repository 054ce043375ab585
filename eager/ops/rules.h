#pragma once

#include "absl/status/statusor.h"
#include "eager/autograd/tape.h"
#include "eager/ops/invocation.h"
#include "qparity/ops.h"

// Each op's forward pass, with its backward closure beside it.
namespace qparity::eager {

struct Result {
  // New memory, or operand 0 passed through.
  Value output;
  BackwardFunction backward;
};
using Outcome = absl::StatusOr<Result>;

// The inputs of a product or a normalization.
enum Port { kX, kWeight, kBias };

// rules/products.cc
Outcome Forward(const ops::Conv2d& op, const Invocation& in);
Outcome Forward(const ops::ConvTranspose2d& op, const Invocation& in);
Outcome Forward(const ops::Linear& op, const Invocation& in);
Outcome Forward(const ops::MatMul& op, const Invocation& in);

// rules/normalization.cc
Outcome Forward(const ops::BatchNorm& op, const Invocation& in);
Outcome Forward(const ops::LayerNorm& op, const Invocation& in);
Outcome Forward(const ops::FoldNorm& op, const Invocation& in);

// rules/activations.cc
Outcome Forward(const ops::Relu& op, const Invocation& in);
Outcome Forward(const ops::LeakyRelu& op, const Invocation& in);
Outcome Forward(const ops::Clip& op, const Invocation& in);
Outcome Forward(const ops::HardSwish& op, const Invocation& in);
Outcome Forward(const ops::Sigmoid& op, const Invocation& in);
Outcome Forward(const ops::Tanh& op, const Invocation& in);
Outcome Forward(const ops::Gelu& op, const Invocation& in);
Outcome Forward(const ops::Dropout& op, const Invocation& in);

// rules/pooling.cc
Outcome Forward(const ops::MaxPool2d& op, const Invocation& in);
Outcome Forward(const ops::AvgPool2d& op, const Invocation& in);
Outcome Forward(const ops::GlobalAvgPool& op, const Invocation& in);

// rules/arithmetic.cc
Outcome Forward(const ops::Add& op, const Invocation& in);
Outcome Forward(const ops::Multiply& op, const Invocation& in);
Outcome Forward(const ops::Scale& op, const Invocation& in);
Outcome Forward(const ops::MeanSquaredError& op, const Invocation& in);

// rules/classes.cc
Outcome Forward(const ops::Softmax& op, const Invocation& in);
Outcome Forward(const ops::CrossEntropy& op, const Invocation& in);
Outcome Forward(const ops::Embedding& op, const Invocation& in);

// rules/layout.cc
Outcome Forward(const ops::Parameter& op, const Invocation& in);
Outcome Forward(const ops::Identity& op, const Invocation& in);
Outcome Forward(const ops::Flatten& op, const Invocation& in);
Outcome Forward(const ops::Reshape& op, const Invocation& in);
Outcome Forward(const ops::Transpose& op, const Invocation& in);
Outcome Forward(const ops::Concat& op, const Invocation& in);

// rules/quantize.cc
Outcome Forward(const ops::Quantize& op, const Invocation& in);

// rules/hook.cc
Outcome Forward(const ops::Hook& op, const Invocation& in);

}  // namespace qparity::eager
