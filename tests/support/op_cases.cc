#include "tests/support/op_cases.h"

#include <stdexcept>
#include <utility>

#include "qparity/core.h"
#include "tests/support/status.h"

namespace qparity::testing {

Net& Net::Source(const std::string& name, const std::vector<int64_t>& shape) {
  Then(name, ops::Parameter{shape});
  Tensor& values = model_.weights[Key(name, "weight")] = Tensor(Shape(shape.begin(), shape.end()));
  const RandomStream stream(0, name);
  for (int64_t i = 0; i < values.size(); ++i) values[i] = 2 * stream.Normal(i);
  return *this;
}

Net& Net::Ids(const std::string& name, const Shape& shape, int64_t limit) {
  model_.inputs.push_back({name, shape});
  id_limits_[InputKey(name)] = limit;
  return *this;
}

Net& Net::Then(Layer layer) {
  if (layer.inputs.empty() && !std::holds_alternative<ops::Parameter>(layer.op)) {
    layer.inputs = {model_.output};
  }
  model_.output = layer.name;
  model_.layers.push_back(std::move(layer));
  return *this;
}

Net& Net::Then(const std::string& name, const Op& op, std::vector<std::string> inputs) {
  return Then({.name = name, .op = op, .inputs = std::move(inputs)});
}

Shape Net::ShapeOf(const std::string& layer) const {
  const Graph graph = Must(BuildGraph(model_));
  return Must(InferShapes(graph, InputShapes(graph, 1))).at(OutputKey(layer));
}

Graph Net::Build(const Optimizer& optimizer) const {
  Model model = model_;
  const Shape output = ShapeOf(model.output);
  model.loss = output.empty() ? model.output : "loss";
  if (!output.empty()) {
    model.inputs.push_back({"target", output});
    model.layers.push_back({"loss", ops::MeanSquaredError{}, {model.output, "target"}});
  }
  for (const Layer& layer : model.layers) {
    const bool batch_norm = std::holds_alternative<ops::BatchNorm>(layer.op);
    if (!batch_norm && !std::holds_alternative<ops::LayerNorm>(layer.op)) continue;
    for (const Variable& variable : Must(BuildGraph(model_)).variables) {
      if (LayerOf(variable.key) != layer.name) continue;
      Tensor& values = model.weights[variable.key] = Tensor(variable.shape);
      const RandomStream stream(0, variable.key);
      for (int64_t i = 0; i < values.size(); ++i) values[i] = 0.5F + stream.Uniform(i);
    }
  }
  return Must(BuildGraph(model, optimizer));
}

Step Net::MakeStep(const Graph& graph, const StepContext& context) const {
  Step step{.context = context};
  for (const auto& [key, shape] : InputShapes(graph, 1)) {
    Tensor& values = step.batch[key] = Tensor(shape);
    const RandomStream stream(context.seed, key, context.step);
    const auto limit = id_limits_.find(key);
    for (int64_t i = 0; i < values.size(); ++i) {
      values[i] = limit == id_limits_.end() ? stream.Normal(i)
                                            : static_cast<float>(stream.Below(i, limit->second));
    }
  }
  return step;
}

namespace {

using Cases = std::vector<OpCase>;

Net From(const std::vector<int64_t>& shape) { return Net().Source("x", shape); }
Net Images() { return From({2, 4, 6, 5}); }
Net Rows() { return From({5, 7}); }

Net Binary(const Op& op, const std::vector<int64_t>& a, const std::vector<int64_t>& b) {
  return From(a).Source("b", b).Then("op", op, {"x", "b"});
}

Cases ProductCases() {
  const auto image = [](const Op& op) { return Images().Then("op", op); };
  return {
      {"conv", image(ops::Conv2d{.out_channels = 3, .kernel = {3, 2}})},
      {"conv_pointwise", image(ops::Conv2d{.out_channels = 3, .kernel = {1, 1}, .bias = false})},
      {"conv_stride_padding",
       image(
           ops::Conv2d{.out_channels = 2, .kernel = {3, 3}, .stride = {2, 3}, .padding = {1, 2}})},
      {"conv_skipping_pixels",
       image(
           ops::Conv2d{.out_channels = 2, .kernel = {1, 1}, .stride = {2, 3}, .padding = {1, 0}})},
      {"conv_dilation",
       image(ops::Conv2d{
           .out_channels = 2, .kernel = {2, 3}, .padding = {0, 1}, .dilation = {3, 2}})},
      {"conv_groups", image(ops::Conv2d{.out_channels = 6, .kernel = {2, 2}, .groups = 2})},
      {"conv_depthwise",
       image(ops::Conv2d{.out_channels = 4, .kernel = {3, 3}, .padding = {1, 1}, .groups = 4})},
      {"conv_transpose", image(ops::ConvTranspose2d{.out_channels = 2, .kernel = {2, 3}})},
      {"conv_transpose_stride_padding", image(ops::ConvTranspose2d{.out_channels = 2,
                                                                   .kernel = {3, 2},
                                                                   .stride = {2, 3},
                                                                   .padding = {1, 0},
                                                                   .output_padding = {1, 2}})},
      {"conv_transpose_dilation_groups",
       image(ops::ConvTranspose2d{
           .out_channels = 6, .kernel = {2, 2}, .dilation = {2, 1}, .groups = 2, .bias = false})},
      {"linear", Rows().Then("op", ops::Linear{3})},
      {"linear_of_sequences", From({2, 3, 5}).Then("op", ops::Linear{4, false})},
      {"linear_of_vector", From({5}).Then("op", ops::Linear{4})},
      {"matmul", Binary(ops::MatMul{}, {3, 5}, {5, 2})},
      {"matmul_batched", Binary(ops::MatMul{}, {2, 3, 4, 5}, {2, 3, 5, 2})},
  };
}

Cases NormalizationCases() {
  return {
      {"batch_norm", Images().Then("op", ops::BatchNorm{})},
      {"batch_norm_of_rows", Rows().Then("op", ops::BatchNorm{.eps = 0.1, .momentum = 0.7})},
      {"batch_norm_of_two_rows", From({2, 3}).Then("op", ops::BatchNorm{.eps = 0.1})},
      {"batch_norm_frozen",
       Images().Then({.name = "op", .op = ops::BatchNorm{.eps = 0.1}, .mode = Mode::kEval})},
      {"layer_norm", From({2, 3, 9}).Then("op", ops::LayerNorm{})},
      {"layer_norm_large_eps", Rows().Then("op", ops::LayerNorm{.eps = 0.1})},
      {"softmax", Rows().Then("op", ops::Softmax{})},
      {"softmax_inner_axis", From({2, 4, 3}).Then("op", ops::Softmax{.axis = 1})},
      {"cross_entropy",
       Rows().Ids("label", {5}, 7).Then("op", ops::CrossEntropy{}, {"x", "label"})},
      {"cross_entropy_of_sequences", From({2, 3, 4})
                                         .Ids("label", {2, 3}, 4)
                                         .Then("op", ops::CrossEntropy{}, {"x", "label"})
                                         .Then("weighted", ops::Scale{0.3})},
      {"mean_squared_error", Binary(ops::MeanSquaredError{}, {3, 4}, {3, 4})},
  };
}

Cases ElementwiseCases() {
  const auto unary = [](const Op& op) { return From({4, 19}).Then("op", op); };
  return {
      {"relu", unary(ops::Relu{})},
      {"leaky_relu", unary(ops::LeakyRelu{0.1})},
      {"clip", unary(ops::Clip{-0.7, 1.1})},
      {"hard_swish", unary(ops::HardSwish{})},
      {"sigmoid", unary(ops::Sigmoid{})},
      {"tanh", unary(ops::Tanh{})},
      {"gelu", unary(ops::Gelu{})},
      {"gelu_approximate", unary(ops::Gelu{true})},
      {"dropout", unary(ops::Dropout{0.3})},
      {"scale", unary(ops::Scale{-0.3})},
      {"hook_watch", unary(ops::Hook{Must(MakeHook("watch"))})},
      {"hook_scale", unary(ops::Hook{Must(MakeHook("scale", {{"factor", 0.3}}))})},
      {"hook_shift", unary(ops::Hook{Must(MakeHook("shift", {{"offset", 0.3}}))})},
      {"hook_clamp", unary(ops::Hook{Must(MakeHook("clamp"))})},
      {"add", Binary(ops::Add{}, {3, 4}, {3, 4})},
      {"add_broadcast", Binary(ops::Add{}, {2, 1, 4}, {3, 1})},
      {"multiply", Binary(ops::Multiply{}, {3, 4}, {3, 4})},
      {"multiply_by_channel", Binary(ops::Multiply{}, {2, 3, 4, 2}, {2, 3, 1, 1})},
      {"multiply_broadcast", Binary(ops::Multiply{}, {4}, {2, 3, 1})},
      {"multiply_by_scalar", Binary(ops::Multiply{}, {3, 4}, {})},
  };
}

Cases MovementCases() {
  const auto image = [](const Op& op) { return Images().Then("op", op); };
  return {
      {"max_pool", image(ops::MaxPool2d{.kernel = {2, 2}})},
      {"max_pool_overlapping", image(ops::MaxPool2d{{3, 2}, {2, 1}, {1, 1}})},
      {"avg_pool", image(ops::AvgPool2d{.kernel = {3, 2}})},
      {"avg_pool_counting_padding", image(ops::AvgPool2d{{3, 3}, {2, 1}, {1, 2}, true})},
      {"avg_pool_skipping_padding", image(ops::AvgPool2d{{3, 3}, {2, 1}, {1, 2}, false})},
      {"global_avg_pool", image(ops::GlobalAvgPool{})},
      {"identity", image(ops::Identity{})},
      {"flatten", image(ops::Flatten{})},
      {"reshape", image(ops::Reshape{{0, 3, -1}})},
      {"transpose", image(ops::Transpose{{2, 0, 3, 1}})},
      {"concat", Binary(ops::Concat{}, {2, 3, 2}, {2, 1, 2})},
      {"concat_repeating",
       From({2, 3}).Source("b", {2, 1}).Then("op", ops::Concat{-1}, {"x", "b", "x"})},
      {"embedding", Net().Ids("ids", {3, 4}, 5).Then("op", ops::Embedding{6, 3}, {"ids"})},
  };
}

Cases GraphCases() {
  const ops::Conv2d conv{.out_channels = 4, .kernel = {3, 3}, .padding = {1, 1}};
  const Net mlp =
      Rows().Then("a", ops::Linear{6}).Then("act", ops::Tanh{}).Then("b", ops::Linear{2});
  return {
      {"fan_out", Rows()
                      .Then("a", ops::Tanh{})
                      .Then("b", ops::Sigmoid{})
                      .Then("square", ops::Multiply{}, {"a", "a"})
                      .Then("sum", ops::Add{}, {"square", "b"})},
      {"dead_branch", Rows().Then("dead", ops::Linear{2}).Then("live", ops::Linear{3}, {"x"})},
      {"frozen_layer", Rows().Then({.name = "op", .op = ops::Linear{3}, .trainable = false})},
      {"shared_layers",
       Rows()
           .Then("fc", ops::Linear{7})
           .Then("norm", ops::BatchNorm{})
           .Then("act", ops::Tanh{})
           .Then({.name = "fc_again", .op = ops::Linear{7}, .shares = "fc"})
           .Then({.name = "norm_again", .op = ops::BatchNorm{}, .shares = "norm"})},
      {"tied_weights", Net()
                           .Ids("ids", {2, 3}, 5)
                           .Then("embed", ops::Embedding{5, 4}, {"ids"})
                           .Then({.name = "head", .op = ops::Linear{5}, .tied_to = "embed"})},
      {"residual_block", Images()
                             .Then("conv1", conv)
                             .Then("relu1", ops::Relu{})
                             .Then("conv2", conv)
                             .Then("norm", ops::BatchNorm{})
                             .Then("clip", ops::Clip{0, 2})
                             .Then("add", ops::Add{}, {"clip", "x"})
                             .Then("leaky", ops::LeakyRelu{1.5})},
      {"sgd_weight_decay", mlp, Sgd{.weight_decay = 1e-2}},
      {"sgd_momentum", mlp, Sgd{.learning_rate = 0.05, .momentum = 0.9, .weight_decay = 1e-4}},
      {"adam", mlp, Adam{}},
      {"adam_weight_decay", mlp, Adam{0.01, 0.5, 0.9, 1e-3, 1e-2}},
  };
}

Layer QuantizedLinear(const std::string& name, const QuantizerSpec& activations,
                      const QuantizerSpec& weights) {
  return {.name = name,
          .op = ops::Linear{7},
          .quantizers = {{Role::kInput, Must(MakeQuantizer(activations))},
                         {Role::kWeight, Must(MakeQuantizer(weights))},
                         {Role::kOutput, Must(MakeQuantizer(activations))}}};
}

Cases QuantizerCases() {
  const Settings four_bits = {{"bits", int64_t{4}}};
  const Layer paddle = QuantizedLinear("fc", {"paddle.moving_average_abs_max", four_bits},
                                       {"paddle.abs_max", four_bits});
  Layer again = paddle;
  again.name = "fc_again";
  again.shares = "fc";
  // Its range ends near 2, which clips a third of the values.
  const QuantizerSpec learned = {"torch.learnable",
                                 {{"bits", int64_t{4}}, {"scale", 0.25}, {"zero_point", 7.0}}};
  const QuantizerSpec masked = {
      "torch.fake_quantize", {{"bits", int64_t{4}}, {"observer", std::string("moving_average")}}};
  const auto fused = [&](bool bias) {
    return Images()
        .Then({.name = "conv",
               .op = ops::Conv2d{.out_channels = 3, .kernel = {3, 2}, .bias = bias},
               .quantizers = {{Role::kWeight, paddle.quantizers.at(Role::kWeight)}}})
        .Then({.name = "norm", .op = ops::BatchNorm{.eps = 0.1}, .fusion = Fusion::kJoined});
  };
  return {
      {"quantized_fused", fused(true)},
      {"quantized_fused_without_bias", fused(false)},
      {"quantized_masked", Rows().Then(QuantizedLinear("fc", masked, masked))},
      {"quantized_learned_scale", Rows().Then(QuantizedLinear("fc", learned, learned))},
      {"quantized_straight_through", Rows().Then(paddle)},
      {"quantized_shared", Rows().Then(paddle).Then("act", ops::Tanh{}).Then(again)},
  };
}

}  // namespace

std::vector<OpCase> OpCases() {
  Cases all;
  for (const Cases& some : {ProductCases(), NormalizationCases(), ElementwiseCases(),
                            MovementCases(), GraphCases(), QuantizerCases()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

OpCase FindCase(const std::string& name) {
  for (const OpCase& each : OpCases()) {
    if (each.name == name) return each;
  }
  throw std::invalid_argument("no op case is named " + name);
}

}  // namespace qparity::testing
