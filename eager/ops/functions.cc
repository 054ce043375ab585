#include "qparity/core.h"
#include "qparity/eager.h"

namespace qparity::eager {
namespace {

absl::Status CheckWeight(const char* type, const Variable& weight, size_t rank) {
  QP_RETURN_IF_ERROR(weight.status());
  if (weight.shape().size() == rank) return absl::OkStatus();
  return BadInput("layer ", type, ": ", weight.name(), " is ", ShapeText(weight.shape()),
                  "; give it a weight with ", rank, " axes");
}

template <typename Product>
Variable ApplyProduct(Product op, const Variable& x, const Variable& weight,
                      const std::optional<Variable>& bias) {
  op.bias = bias.has_value();
  Call call = {op, {x}, {weight}};
  if (bias) call.parameters.push_back(*bias);
  return Apply(call);
}

}  // namespace

Variable Conv2d(const Variable& x, const Variable& weight, const std::optional<Variable>& bias,
                ops::Conv2d op) {
  if (auto status = CheckWeight(op.kType, weight, 4); !status.ok()) return Variable(status);
  op.out_channels = weight.shape()[0];
  op.kernel = {weight.shape()[2], weight.shape()[3]};
  return ApplyProduct(op, x, weight, bias);
}

Variable ConvTranspose2d(const Variable& x, const Variable& weight,
                         const std::optional<Variable>& bias, ops::ConvTranspose2d op) {
  if (auto status = CheckWeight(op.kType, weight, 4); !status.ok()) return Variable(status);
  op.out_channels = weight.shape()[1] * op.groups;
  op.kernel = {weight.shape()[2], weight.shape()[3]};
  return ApplyProduct(op, x, weight, bias);
}

Variable Linear(const Variable& x, const Variable& weight, const std::optional<Variable>& bias) {
  if (auto status = CheckWeight(ops::Linear::kType, weight, 2); !status.ok()) {
    return Variable(status);
  }
  return ApplyProduct(ops::Linear{.out_features = weight.shape()[0]}, x, weight, bias);
}

Variable MatMul(const Variable& a, const Variable& b) { return Apply({ops::MatMul{}, {a, b}}); }

Variable Embedding(const Variable& ids, const Variable& weight) {
  if (auto status = CheckWeight(ops::Embedding::kType, weight, 2); !status.ok()) {
    return Variable(status);
  }
  return Apply({ops::Embedding{weight.shape()[0], weight.shape()[1]}, {ids}, {weight}});
}

Variable Parameter(const Variable& weight) {
  return Apply({ops::Parameter{{weight.shape().begin(), weight.shape().end()}}, {}, {weight}});
}

Variable BatchNorm(const Variable& x, const Variable& weight, const Variable& bias,
                   const Variable& running_mean, const Variable& running_var, Mode mode,
                   const ops::BatchNorm& op) {
  return Apply({.op = op,
                .inputs = {x},
                .parameters = {weight, bias},
                .buffers = {running_mean, running_var},
                .mode = mode});
}

Variable LayerNorm(const Variable& x, const Variable& weight, const Variable& bias,
                   const ops::LayerNorm& op) {
  return Apply({op, {x}, {weight, bias}});
}

Variable Relu(const Variable& x) { return Apply({ops::Relu{}, {x}}); }
Variable LeakyRelu(const Variable& x, const ops::LeakyRelu& op) { return Apply({op, {x}}); }
Variable Clip(const Variable& x, const ops::Clip& op) { return Apply({op, {x}}); }
Variable HardSwish(const Variable& x) { return Apply({ops::HardSwish{}, {x}}); }
Variable Sigmoid(const Variable& x) { return Apply({ops::Sigmoid{}, {x}}); }
Variable Tanh(const Variable& x) { return Apply({ops::Tanh{}, {x}}); }
Variable Gelu(const Variable& x, const ops::Gelu& op) { return Apply({op, {x}}); }
Variable Softmax(const Variable& x, const ops::Softmax& op) { return Apply({op, {x}}); }

Variable Dropout(const Variable& x, Mode mode, const ops::Dropout& op) {
  return Apply({.op = op, .inputs = {x}, .mode = mode});
}

Variable MaxPool2d(const Variable& x, const ops::MaxPool2d& op) { return Apply({op, {x}}); }
Variable AvgPool2d(const Variable& x, const ops::AvgPool2d& op) { return Apply({op, {x}}); }
Variable GlobalAvgPool(const Variable& x) { return Apply({ops::GlobalAvgPool{}, {x}}); }

Variable Add(const Variable& a, const Variable& b) { return Apply({ops::Add{}, {a, b}}); }
Variable Multiply(const Variable& a, const Variable& b) { return Apply({ops::Multiply{}, {a, b}}); }
Variable Scale(const Variable& x, double factor) { return Apply({ops::Scale{factor}, {x}}); }

Variable Concat(std::vector<Variable> parts, const ops::Concat& op) {
  return Apply({op, std::move(parts)});
}

Variable Identity(const Variable& x) { return Apply({ops::Identity{}, {x}}); }
Variable Flatten(const Variable& x, const ops::Flatten& op) { return Apply({op, {x}}); }

Variable Reshape(const Variable& x, std::vector<int64_t> shape) {
  return Apply({ops::Reshape{std::move(shape)}, {x}});
}

Variable Transpose(const Variable& x, std::vector<int64_t> order) {
  return Apply({ops::Transpose{std::move(order)}, {x}});
}

Variable CrossEntropy(const Variable& scores, const Variable& labels) {
  return Apply({ops::CrossEntropy{}, {scores, labels}});
}

Variable MeanSquaredError(const Variable& a, const Variable& b) {
  return Apply({ops::MeanSquaredError{}, {a, b}});
}

Variable Quantize(const Variable& x, const ops::Quantize& op, Mode mode,
                  std::vector<Variable> parameters, std::vector<Variable> buffers) {
  return Apply({.op = op,
                .inputs = {x},
                .parameters = std::move(parameters),
                .buffers = std::move(buffers),
                .mode = mode});
}

}  // namespace qparity::eager
