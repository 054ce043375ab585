#include <algorithm>
#include <optional>
#include <utility>

#include "engine/int8/integer_kernels.h"
#include "engine/quant/level_grid.h"
#include "qparity/core.h"
#include "qparity/model.h"

namespace qparity {
namespace {

// A step's tensors by key.
struct Values {
  TensorMap tensors;
  // For the output of each quantizer.
  std::map<std::string, absl::StatusOr<std::optional<LevelGrid>>> grids;
};

// The grid of an operand that integers can take, or why there is none. Only a weight may have a
// scale for each output channel: any other could not be taken out of the sum.
absl::StatusOr<LevelGrid> IntegerGrid(const Values& values, const std::string& key, Role role) {
  const std::string operand = absl::StrCat("its ", RoleName(role));
  const auto found = values.grids.find(key);
  if (found != values.grids.end()) QP_RETURN_IF_ERROR(At(operand, found->second.status()));
  if (found == values.grids.end() || !found->second->has_value()) {
    return BadInput(operand, " is not quantized");
  }
  const LevelGrid& grid = **found->second;
  if (!grid.HasWholeZeroPoints()) return BadInput(operand, " has a fractional zero point");
  if (grid.channels() > 1 && (role != Role::kWeight || grid.axis != 0)) {
    return BadInput(operand, " has several scales within one sum");
  }
  for (const float zero : grid.zero_point) {
    const float low = std::min(static_cast<float>(grid.lowest), zero);
    const float high = std::max(static_cast<float>(grid.highest), zero);
    if (high - low > 255) return BadInput(operand, " has more than 256 levels");
  }
  return grid;
}

// Each element's level less its zero point.
absl::StatusOr<std::vector<int16_t>> Centred(const LevelGrid& grid, const Tensor& tensor) {
  QP_ASSIGN_OR_RETURN(const std::vector<int32_t> levels, grid.LevelsOf(tensor.view()));
  std::vector<int16_t> centred(levels.size());
  for (int64_t start = 0; start < tensor.size(); start += grid.inner) {
    const auto zero = static_cast<int32_t>(grid.zero_point[grid.ChannelOf(start)]);
    for (int64_t i = start; i < start + grid.inner; ++i) {
      centred[i] = static_cast<int16_t>(levels[i] - zero);
    }
  }
  return centred;
}

absl::StatusOr<Tensor> RunInIntegers(const Node& node, const TensorMap& tensors,
                                     const LevelGrid& x_grid, const LevelGrid& w_grid,
                                     const Shape& shape) {
  const Tensor& input = tensors.at(node.inputs[0]);
  const Tensor& weight = tensors.at(node.inputs[1]);
  QP_ASSIGN_OR_RETURN(const std::vector<int16_t> x, At("its input", Centred(x_grid, input)));
  QP_ASSIGN_OR_RETURN(const std::vector<int16_t> w, At("its weight", Centred(w_grid, weight)));
  const kernels::IntegerWeight packed(w, weight.shape()[0]);
  const auto* conv = std::get_if<ops::Conv2d>(&node.op);
  const std::vector<int64_t> sums =
      conv == nullptr
          ? packed.Multiply(x, 0, packed.rows())
          : kernels::IntegerConv({conv->stride, conv->padding, conv->dilation, conv->groups}, x,
                                 input.shape(), packed, conv->kernel, shape);

  const Tensor* bias = node.inputs.size() > 2 ? &tensors.at(node.inputs[2]) : nullptr;
  const int64_t pixels = conv == nullptr ? 1 : shape[2] * shape[3];
  Tensor y = Tensor::Uninitialized(shape);
  for (int64_t start = 0; start < y.size(); start += pixels) {
    const int64_t channel = start / pixels % packed.rows();
    const double scale = double{x_grid.scale[0]} * w_grid.scale[channel % w_grid.channels()];
    const double offset = bias == nullptr ? 0 : (*bias)[channel];
    for (int64_t i = start; i < start + pixels; ++i) {
      y[i] = static_cast<float>(static_cast<double>(sums[i]) * scale + offset);
    }
  }
  return y;
}

void Report(Tap* tap, const std::string& key, Tensor& tensor) {
  if (tap != nullptr) tap->Record(key, tensor.view());
}

Tensor RunQuantizer(const Node& node, const StepContext& context, Tap* tap, Values& values) {
  const Quantizer& quantizer = *std::get<ops::Quantize>(node.op).quantizer;
  const auto views = [&](absl::Span<const std::string> keys) {
    std::vector<ConstView> found;
    for (const std::string& key : keys) found.push_back(values.tensors.at(key).view());
    return found;
  };
  const std::vector<ConstView> parameters = views(absl::MakeConstSpan(node.inputs).subspan(1));
  const std::vector<ConstView> before = views(node.buffers);
  const ConstView x = values.tensors.at(node.inputs[0]).view();
  std::vector<Tensor> moved(before.begin(), before.end());
  std::vector<View> moved_views;
  moved_views.reserve(moved.size());
  for (Tensor& buffer : moved) moved_views.push_back(buffer.view());
  quantizer.Observe({x, before, parameters, node.ContextIn(context)}, moved_views);
  for (size_t i = 0; i < moved.size(); ++i) {
    Report(tap, node.BufferRecord(i), moved[i]);
    values.tensors[node.buffers[i]] = std::move(moved[i]);
  }

  const std::vector<ConstView> after = views(node.buffers);
  const QuantizerCall call = {x, after, parameters, node.ContextIn(context)};
  Tensor y = Tensor::Uninitialized(x.shape);
  quantizer.Apply(call, y.view());
  values.grids.insert_or_assign(node.output(), GridOf(quantizer, call));
  return y;
}

// Keeps what an engine reports.
struct Collector : Tap {
  void Record(absl::string_view key, const View& value) override {
    tensors[std::string(key)] = Tensor(value);
  }
  TensorMap tensors;
};

class IntegerEngine : public Int8Engine {
 public:
  IntegerEngine(Graph graph, EngineFactory float_layers)
      : graph_(std::move(graph)), float_layers_(std::move(float_layers)) {
    for (const Variable& variable : graph_.variables) state_[variable.key] = Tensor(variable.shape);
  }

  absl::Status RunStep(const Step& step, Tap* tap) override {
    if (step.context.training()) return BadInput("the int8 engine cannot train; run eval steps");
    Values values{state_};
    ShapeMap inputs;
    for (const ModelInput& input : graph_.inputs) {
      const std::string key = InputKey(input.name);
      const auto found = step.batch.find(key);
      if (found == step.batch.end()) return BadInput("the batch has no ", key, "; add it");
      inputs[key] = found->second.shape();
      values.tensors[key] = found->second;
    }
    QP_ASSIGN_OR_RETURN(const ShapeMap shapes, InferShapes(graph_, inputs));
    for (const Node& node : graph_.nodes) {
      QP_ASSIGN_OR_RETURN(Tensor output, Run(node, step.context, shapes, tap, values));
      Report(tap, node.output(), output);
      values.tensors[node.output()] = std::move(output);
    }
    for (auto& [key, value] : state_) value = std::move(values.tensors.at(key));
    return absl::OkStatus();
  }

  TensorMap ExportState() const override { return state_; }

  absl::Status ImportState(const TensorMap& state) override {
    for (const auto& [key, value] : state) {
      const auto found = state_.find(key);
      if (found == state_.end()) return BadInput("the int8 engine has no state \"", key, "\"");
      if (found->second.shape() == value.shape()) continue;
      return BadInput("the value for ", key, " is ", ShapeText(value.shape()), "; it must be ",
                      ShapeText(found->second.shape()));
    }
    for (const auto& [key, value] : state) state_[key] = value;
    return absl::OkStatus();
  }

  const std::map<std::string, std::string>& FloatReasons() const override { return reasons_; }

 private:
  absl::StatusOr<Tensor> Run(const Node& node, const StepContext& context, const ShapeMap& shapes,
                             Tap* tap, Values& values) {
    if (std::holds_alternative<ops::Quantize>(node.op)) {
      return RunQuantizer(node, context, tap, values);
    }
    if (std::holds_alternative<ops::Conv2d>(node.op) ||
        std::holds_alternative<ops::Linear>(node.op)) {
      const absl::StatusOr<LevelGrid> x = IntegerGrid(values, node.inputs[0], Role::kInput);
      const absl::StatusOr<LevelGrid> w = IntegerGrid(values, node.inputs[1], Role::kWeight);
      reasons_[node.name] = std::string((x.ok() ? w : x).status().message());
      if (x.ok() && w.ok()) {
        return At("layer " + node.name,
                  RunInIntegers(node, values.tensors, *x, *w, shapes.at(node.output())));
      }
    }
    return RunInFloat(node, context, tap, values.tensors);
  }

  // Hands the node to an engine of its own, which takes each operand as an input.
  absl::StatusOr<Tensor> RunInFloat(const Node& node, const StepContext& context, Tap* tap,
                                    TensorMap& tensors) {
    Graph alone{.nodes = {node}, .output = node.output()};
    Step step{context};
    std::string id = node.name;
    for (std::string& key : alone.nodes[0].inputs) {
      const Tensor& operand = tensors.at(key);
      alone.inputs.push_back({absl::StrCat(alone.inputs.size()), operand.shape()});
      key = InputKey(alone.inputs.back().name);
      step.batch[key] = operand;
      id += ShapeText(operand.shape());
    }
    TensorMap buffers;
    for (const std::string& key : node.buffers) {
      alone.variables.push_back(*graph_.FindVariable(key));
      buffers[key] = tensors.at(key);
    }
    std::unique_ptr<Engine>& engine = float_engines_[id];
    if (engine == nullptr) {
      QP_ASSIGN_OR_RETURN(engine, float_layers_(alone, context.seed));
    }
    Collector reported;
    QP_RETURN_IF_ERROR(engine->ImportState(buffers));
    QP_RETURN_IF_ERROR(engine->RunStep(step, &reported));
    for (size_t i = 0; i < node.buffers.size(); ++i) {
      Tensor& buffer = tensors[node.buffers[i]] = reported.tensors.at(node.BufferRecord(i));
      Report(tap, node.BufferRecord(i), buffer);
    }
    return std::move(reported.tensors.at(node.output()));
  }

  const Graph graph_;
  EngineFactory float_layers_;
  TensorMap state_;
  // By a layer's name and the shapes of its operands.
  std::map<std::string, std::unique_ptr<Engine>> float_engines_;
  std::map<std::string, std::string> reasons_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Int8Engine>> MakeInt8Engine(const Graph& graph,
                                                           const TensorMap& state,
                                                           EngineFactory float_layers) {
  if (!float_layers) return BadInput("the int8 engine needs a factory for its float layers");
  TensorMap variables;
  for (const Variable& variable : graph.variables) {
    const auto found = state.find(variable.key);
    if (found == state.end()) {
      return BadInput("the state has no ", variable.key, "; give that of the trained engine");
    }
    variables.insert(*found);
  }
  auto engine = std::make_unique<IntegerEngine>(graph, std::move(float_layers));
  QP_RETURN_IF_ERROR(engine->ImportState(variables));
  return engine;
}

}  // namespace qparity
