#include "tests/static/models.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "qparity/core.h"

namespace qparity::compiled {
namespace {

// Has a buffer and a parameter, and each of its results depends on both.
class TestQuantizer : public Quantizer {
 public:
  QuantizerSpec spec() const override { return {"test"}; }
  absl::StatusOr<QuantizerState> InitialState(const Shape& /*input*/) const override {
    return QuantizerState{{{"scale", Tensor({1}, 1.0F)}}, {{"gain", Tensor({1}, 1.0F)}}};
  }
  void Observe(const QuantizerCall& call, absl::Span<const View> buffers) const override {
    if (!call.context.training()) return;
    float largest = 0;
    for (const float x : call.x) largest = std::max(largest, std::abs(x));
    buffers[0][0] = (buffers[0][0] + largest) / 2;
  }
  void Apply(const QuantizerCall& call, const View& y) const override {
    const float unit = call.buffers[0][0] / 64;
    std::transform(call.x.begin(), call.x.end(), y.data,
                   [&](float x) { return std::rint(x / unit) * unit * call.parameters[0][0]; });
  }
  void InputGradient(const QuantizerCall& call, const ConstView& dy,
                     const QuantizerGradients& out) const override {
    out.parameters[0][0] = 0;
    for (int64_t i = 0, count = dy.size(); i < count; ++i) {
      out.x[i] = std::abs(call.x[i]) <= call.buffers[0][0] ? dy[i] * call.parameters[0][0] : 0;
      out.parameters[0][0] += dy[i] * call.x[i];
    }
  }
  void WeightGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    InputGradient(call, dy, out);
  }
  void OutputGradient(const QuantizerCall& call, const ConstView& dy,
                      const QuantizerGradients& out) const override {
    InputGradient(call, dy, out);
  }
};

std::map<Role, QuantizerPtr> InputAndWeight() {
  const auto quantizer = std::make_shared<TestQuantizer>();
  return {{Role::kInput, quantizer}, {Role::kWeight, quantizer}};
}

}  // namespace

Graph ImageGraph() {
  const ops::Conv2d same = {.out_channels = 4, .kernel = {3, 3}, .padding = {1, 1}};
  const ops::Conv2d depthwise = {.out_channels = 4, .kernel = {1, 1}, .groups = 4, .bias = false};
  const ops::ConvTranspose2d up = {.out_channels = 2, .kernel = {2, 2}, .stride = {2, 2}};
  const ops::AvgPool2d average = {{3, 3}, {2, 2}, {1, 1}, /*count_padding=*/false};
  Model model{.inputs = {{"input", {kBatch, 2, 8, 8}}, {"labels", {kBatch}}},
              .output = "fc",
              .loss = "loss"};
  model.layers = {
      {"conv", same, {"input"}, InputAndWeight()},
      {"relu", ops::Relu{}, {"conv"}},
      {"depthwise", depthwise, {"relu"}},
      {"relu6", ops::Clip{}, {"depthwise"}},
      {"norm", ops::BatchNorm{}, {"relu6"}},
      {"leaky", ops::LeakyRelu{}, {"norm"}},
      {"skip", ops::Add{}, {"leaky", "relu"}},
      {"skip_relu", ops::Relu{}, {"skip"}},
      {"dead", ops::Tanh{}, {"skip_relu"}},
      {"squeeze", ops::GlobalAvgPool{}, {"skip_relu"}},
      {"gate", ops::Sigmoid{}, {"squeeze"}},
      {"gated", ops::Multiply{}, {"skip_relu", "gate"}},
      {.name = "frozen", .op = ops::BatchNorm{}, .inputs = {"gated"}, .mode = Mode::kEval},
      {"swish", ops::HardSwish{}, {"frozen"}},
      {"max", ops::MaxPool2d{{2, 2}}, {"swish"}},
      {"average", average, {"swish"}},
      {"both", ops::Concat{}, {"max", "average"}},
      {.name = "mix",
       .op = same,
       .inputs = {"both"},
       .quantizers = InputAndWeight(),
       .hooks = {{When::kPre, "half", Must(MakeHook("scale", {{"factor", 0.5}}))}}},
      {.name = "mix_norm", .op = ops::BatchNorm{}, .inputs = {"mix"}, .fusion = Fusion::kJoined},
      {"up", up, {"mix_norm"}},
      {"up_relu", ops::Relu{}, {"up"}},
      {"flat", ops::Flatten{}, {"up_relu"}},
      {"drop", ops::Dropout{0.25}, {"flat"}},
      {"fc", ops::Linear{3}, {"drop"}, InputAndWeight()},
      {"loss", ops::CrossEntropy{}, {"fc", "labels"}},
  };
  return Must(BuildGraph(model, Sgd{0.01, 0.9, 0.001}));
}

Graph SequenceGraph() {
  Model model{
      .inputs = {{"ids", {kBatch, 5}}, {"target", {kBatch, 15}}}, .output = "flat", .loss = "loss"};
  model.layers = {
      {"embed", ops::Embedding{3, 6}, {"ids"}},
      {"position", ops::Parameter{{5, 6}}},
      {"tokens", ops::Add{}, {"embed", "position"}},
      {"norm", ops::LayerNorm{}, {"tokens"}},
      {"query", ops::Linear{6}, {"norm"}, InputAndWeight()},
      {"key", ops::Linear{6}, {"tokens"}, InputAndWeight(), /*shares=*/"query"},
      {"keys", ops::Transpose{{0, 2, 1}}, {"key"}},
      {"scores", ops::MatMul{}, {"query", "keys"}},
      {"scaled", ops::Scale{0.4}, {"scores"}},
      {"weights", ops::Softmax{1}, {"scaled"}},
      {"mixed", ops::MatMul{}, {"weights", "norm"}},
      {"gelu", ops::Gelu{}, {"mixed"}},
      {"hidden", ops::Linear{6, /*bias=*/false}, {"gelu"}},
      {"relu", ops::Relu{}, {"hidden"}},
      {"square", ops::Multiply{}, {"relu", "relu"}},
      {"fast_gelu", ops::Gelu{true}, {"square"}},
      {"same", ops::Identity{}, {"fast_gelu"}},
      {"twice", ops::Add{}, {"same", "fast_gelu"}},
      {"tanh", ops::Tanh{}, {"twice"}},
      {.name = "head", .op = ops::Linear{3}, .inputs = {"tanh"}, .tied_to = "embed"},
      {"flat", ops::Reshape{{0, -1}}, {"head"}},
      {"loss", ops::MeanSquaredError{}, {"flat", "target"}},
  };
  return Must(BuildGraph(model, Adam{.learning_rate = 0.01, .weight_decay = 0.001}));
}

Graph SmallGraph(const Shape& input, const Shape& output, std::vector<Layer> layers,
                 const Optimizer& optimizer) {
  const std::string last = layers.back().name;
  layers.push_back({"loss", ops::MeanSquaredError{}, {last, "target"}});
  const Model model{{{"input", input}, {"target", output}}, std::move(layers), last, "loss"};
  return Must(BuildGraph(model, optimizer));
}

Step MakeStep(const Graph& graph, int64_t step, Mode mode, int64_t batch_size) {
  Step result{{step, mode, /*seed=*/7}};
  for (const auto& [key, shape] : InputShapes(graph, batch_size)) {
    const RandomStream stream(1, key, step);
    const bool whole = key == "data/ids" || key == "data/labels";
    Tensor& tensor = result.batch[key] = Tensor(shape);
    for (int64_t i = 0; i < tensor.size(); ++i) {
      tensor[i] = whole ? static_cast<float>(stream.Below(i, 3)) : stream.Normal(i);
    }
  }
  return result;
}

std::unique_ptr<Engine> Make(const Graph& graph, Options options) {
  options.kernels = Must(MakeKernels("plain"));
  return Must(MakeEngine(graph, /*seed=*/7, std::move(options)));
}

void Recorder::Record(absl::string_view key, const View& value) {
  order.emplace_back(key);
  tensors[order.back()] = Tensor(value);
  if (edit) edit(key, value);
}

TensorMap Train(const Graph& graph, Options options, Tap* tap) {
  const std::unique_ptr<Engine> engine = Make(graph, std::move(options));
  int64_t step = 0;
  for (const int64_t batch_size : {3, 5, 1, 3}) {
    for (const Mode mode : {Mode::kEval, Mode::kTrain}) {
      Must(engine->RunStep(MakeStep(graph, step++, mode, batch_size), tap));
    }
  }
  return engine->ExportState();
}

std::vector<std::string> Differing(const TensorMap& a, const TensorMap& b) {
  std::vector<std::string> keys;
  for (const auto& [key, tensor] : a) {
    if (!b.contains(key) || !Identical(tensor.view(), b.at(key).view())) keys.push_back(key);
  }
  return keys;
}

}  // namespace qparity::compiled
