#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "engine/core/text.h"
#include "engine/onnx/own_metadata.h"
#include "engine/quant/level_grid.h"
#include "qparity/core.h"
#include "qparity/onnx.h"

namespace qparity::onnx {
namespace {

using Ints = std::vector<int64_t>;
using Names = std::vector<std::string>;

constexpr int64_t kOldestOpset = 13;
// A size that follows the batch size without being equal to it.
constexpr int64_t kUnnamed = -2;

template <typename Values>
Constant ConstantOf(Type type, Shape shape, const Values& values) {
  return {type, std::move(shape), {values.begin(), values.end()}};
}

Ints Sizes(const Pair& pair) { return {pair[0], pair[1]}; }
Ints Pads(const Pair& pair) { return {pair[0], pair[1], pair[0], pair[1]}; }

struct IntegerType {
  Type type;
  int64_t lowest;
  int64_t highest;
};

// The smallest that holds all from `lowest` to `highest`.
absl::StatusOr<IntegerType> TypeFor(double lowest, double highest) {
  for (const Type type : {Type::kUint8, Type::kInt8, Type::kUint16, Type::kInt16}) {
    const auto [low, high] = RangeOf(type).value_or(Pair{});
    if (lowest >= static_cast<double>(low) && highest <= static_cast<double>(high)) {
      return IntegerType{type, low, high};
    }
  }
  return BadInput("no integer of 16 bits holds its levels and its zero point, from ", lowest,
                  " to ", highest);
}

class Exporter {
 public:
  Exporter(const Graph& graph, TensorMap state, int64_t next_step)
      : graph_(graph), eval_{next_step, Mode::kEval}, constants_(std::move(state)) {}

  absl::StatusOr<File> Run() && {
    for (const Variable& variable : graph_.variables) {
      const auto found = constants_.find(variable.key);
      if (found != constants_.end() && found->second.shape() == variable.shape) continue;
      return BadInput("the state has no ", variable.key, " of shape ", ShapeText(variable.shape));
    }
    QP_ASSIGN_OR_RETURN(shapes_, InferShapes(graph_, InputShapes(graph_, 2)));
    QP_ASSIGN_OR_RETURN(const ShapeMap other, InferShapes(graph_, InputShapes(graph_, 3)));
    const std::vector<const qparity::Node*> nodes = NodesForOutput();
    if (nodes.empty()) return BadInput("the model's output is its input; name a layer as output");
    AddInputs(nodes);
    Names refusals;
    for (const qparity::Node* node : nodes) {
      node_ = node;
      const absl::Status status = std::visit([&](const auto& op) { return Add(op); }, node->op);
      if (!status.ok()) refusals.push_back(absl::StrCat(node->name, ": ", status.message()));
    }
    if (!refusals.empty()) {
      return BadInput("ONNX cannot hold these layers; change them, or leave them in float with ",
                      "[exclude]:\n  ", absl::StrJoin(refusals, "\n  "));
    }
    Shape output = shapes_.at(graph_.output);
    for (size_t axis = 0; axis < output.size(); ++axis) {
      const int64_t size = other.at(graph_.output)[axis];
      if (size != output[axis]) output[axis] = size == 3 ? kFree : kUnnamed;
    }
    file_.outputs.push_back({Name(graph_.output), Type::kFloat, output});
    return std::move(file_);
  }

 private:
  std::vector<const qparity::Node*> NodesForOutput() const {
    std::set<std::string> needed = {graph_.output};
    std::vector<const qparity::Node*> nodes;
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      if (!needed.contains(node->output())) continue;
      needed.insert(node->inputs.begin(), node->inputs.end());
      nodes.push_back(&*node);
    }
    return {nodes.rbegin(), nodes.rend()};
  }

  // An input that serves only as ids or labels is int64, as runtimes expect.
  void AddInputs(const std::vector<const qparity::Node*>& nodes) {
    for (const ModelInput& input : graph_.inputs) {
      const std::string key = InputKey(input.name);
      std::optional<Type> type;
      for (const qparity::Node* node : nodes) {
        for (int port = 0; port < node->data_inputs; ++port) {
          if (node->inputs[port] != key || type == Type::kFloat) continue;
          type = IsDifferentiable(node->op, port) ? Type::kFloat : Type::kInt64;
        }
      }
      if (!type) continue;
      if (type == Type::kInt64) integers_.insert(key);
      static_assert(kFree == kBatch);
      file_.inputs.push_back({input.name, *type, input.shape});
      names_[key] = input.name;
    }
    names_[graph_.output] = "output";
  }

  // "conv1.weight", as PyTorch would call it.
  static std::string Dotted(const std::string& key) {
    return absl::StrReplaceAll(key, {{"/", "."}});
  }

  // A variable becomes an initializer when a node first reads it.
  std::string Name(const std::string& key) {
    if (const auto found = names_.find(key); found != names_.end()) return found->second;
    const auto constant = constants_.find(key);
    if (constant == constants_.end()) return key;
    const Tensor& value = constant->second;
    return names_[key] = StoreVariable(key, ConstantOf(Type::kFloat, value.shape(), value));
  }

  std::string StoreVariable(const std::string& key, Constant constant) {
    return MarkedAs(key, Store(Dotted(key), std::move(constant)));
  }
  // Notes it if the initializer holds a frozen parameter.
  std::string MarkedAs(const std::string& key, std::string initializer) {
    const Variable* variable = graph_.FindVariable(key);
    if (variable != nullptr && variable->kind == Variable::Kind::kFrozenParameter) {
      file_.metadata[FrozenKey(initializer)] = "true";
    }
    return initializer;
  }

  std::string Store(std::string name, Constant constant) {
    while (file_.initializers.contains(name)) name += "_";
    file_.initializers[name] = std::move(constant);
    return name;
  }
  std::string Own(const char* name, Constant constant) {
    return Store(absl::StrCat(node_->name, ".", name), std::move(constant));
  }
  std::string Scalar(const char* name, double value, Type type = Type::kFloat) {
    return Own(name, {type, {}, {value}});
  }
  template <typename Values>
  std::string List(const char* name, const Values& values) {
    return Own(name, ConstantOf(Type::kInt64, {std::ssize(values)}, values));
  }

  std::string In(int port) { return Name(node_->inputs[port]); }
  const Shape& ShapeIn(int port) const { return shapes_.at(node_->inputs[port]); }
  Names Operands() {
    Names names;
    for (const std::string& key : node_->inputs) names.push_back(Name(key));
    return names;
  }
  std::string Indices(int port) {
    if (integers_.contains(node_->inputs[port])) return In(port);
    return Step("Cast", {In(port)}, {{"to", static_cast<int64_t>(Type::kInt64)}});
  }
  void Need(int64_t opset) { file_.opset = std::max(file_.opset, opset); }

  // A node on the way to the layer's output.
  std::string Step(const char* type, Names inputs, Attributes attributes = {}) {
    std::string name = Key(node_->name, type);
    file_.nodes.push_back({type, name, std::move(inputs), {name}, std::move(attributes)});
    return name;
  }
  // The node that gives the layer's output.
  absl::Status Last(const char* type, Names inputs, Attributes attributes = {}) {
    const std::string key = node_->output();
    const std::string output = names_.emplace(key, key).first->second;
    file_.nodes.push_back({type, node_->name, std::move(inputs), {output}, std::move(attributes)});
    return absl::OkStatus();
  }

  absl::Status RefuseTraining() const {
    if (node_->mode != Mode::kTrain) return absl::OkStatus();
    return BadInput("it is pinned to training mode, which an inference model does not have");
  }

  template <typename Convolution>
  static Attributes Geometry(const Convolution& op) {
    return {{"kernel_shape", Sizes(op.kernel)},
            {"strides", Sizes(op.stride)},
            {"pads", Pads(op.padding)},
            {"dilations", Sizes(op.dilation)},
            {"group", op.groups}};
  }
  template <typename Pool>
  static Attributes Window(const Pool& op) {
    return {{"kernel_shape", Sizes(op.kernel)},
            {"strides", Sizes(PoolStride(op))},
            {"pads", Pads(op.padding)}};
  }

  absl::Status Add(const ops::Conv2d& op) { return Last("Conv", Operands(), Geometry(op)); }
  absl::Status Add(const ops::ConvTranspose2d& op) {
    Attributes attributes = Geometry(op);
    attributes["output_padding"] = Sizes(op.output_padding);
    return Last("ConvTranspose", Operands(), attributes);
  }
  absl::Status Add(const ops::Linear& op) {
    if (ShapeIn(0).size() == 2) return Last("Gemm", Operands(), {{"transB", int64_t{1}}});
    const Names factors = {In(0), Step("Transpose", {In(1)}, {{"perm", Ints{1, 0}}})};
    return op.bias ? Last("Add", {Step("MatMul", factors), In(2)}) : Last("MatMul", factors);
  }
  absl::Status Add(const ops::MatMul& /*op*/) { return Last("MatMul", Operands()); }
  absl::Status Add(const ops::Embedding& /*op*/) { return Last("Gather", {In(1), Indices(0)}); }
  absl::Status Add(const ops::Parameter& /*op*/) { return Last("Identity", Operands()); }
  absl::Status Add(const ops::BatchNorm& op) {
    QP_RETURN_IF_ERROR(RefuseTraining());
    return Last("BatchNormalization",
                {In(0), In(1), In(2), Name(node_->buffers[0]), Name(node_->buffers[1])},
                {{"epsilon", op.eps}, {"momentum", 1 - op.momentum}});
  }
  absl::Status Add(const ops::LayerNorm& op) {
    Need(17);
    return Last("LayerNormalization", Operands(), {{"epsilon", op.eps}});
  }
  absl::Status Add(const ops::Relu& /*op*/) { return Last("Relu", Operands()); }
  absl::Status Add(const ops::LeakyRelu& op) {
    return Last("LeakyRelu", Operands(), {{"alpha", op.slope}});
  }
  absl::Status Add(const ops::Clip& op) {
    return Last("Clip", {In(0), Scalar("min", op.min), Scalar("max", op.max)});
  }
  absl::Status Add(const ops::HardSwish& /*op*/) {
    Need(14);
    return Last("HardSwish", Operands());
  }
  absl::Status Add(const ops::Sigmoid& /*op*/) { return Last("Sigmoid", Operands()); }
  absl::Status Add(const ops::Tanh& /*op*/) { return Last("Tanh", Operands()); }
  absl::Status Add(const ops::Gelu& op) {
    Need(20);
    return Last("Gelu", Operands(),
                {{"approximate", std::string(op.approximate ? "tanh" : "none")}});
  }
  absl::Status Add(const ops::Softmax& op) {
    return Last("Softmax", Operands(), {{"axis", op.axis}});
  }
  absl::Status Add(const ops::Dropout& op) {
    QP_RETURN_IF_ERROR(RefuseTraining());
    return Last("Dropout", {In(0), Scalar("rate", op.rate)});
  }
  absl::Status Add(const ops::MaxPool2d& op) { return Last("MaxPool", Operands(), Window(op)); }
  absl::Status Add(const ops::AvgPool2d& op) {
    Attributes attributes = Window(op);
    attributes["count_include_pad"] = int64_t{op.count_padding ? 1 : 0};
    return Last("AveragePool", Operands(), attributes);
  }
  absl::Status Add(const ops::GlobalAvgPool& /*op*/) {
    return Last("GlobalAveragePool", Operands());
  }
  absl::Status Add(const ops::Add& /*op*/) { return Last("Add", Operands()); }
  absl::Status Add(const ops::Multiply& /*op*/) { return Last("Mul", Operands()); }
  absl::Status Add(const ops::Scale& op) {
    return Last("Mul", {In(0), Scalar("factor", op.factor)});
  }
  absl::Status Add(const ops::Concat& op) {
    return Last("Concat", Operands(), {{"axis", op.axis}});
  }
  absl::Status Add(const ops::Identity& /*op*/) { return Last("Identity", Operands()); }
  absl::Status Add(const ops::Flatten& op) {
    return Last("Flatten", Operands(), {{"axis", op.axis}});
  }
  absl::Status Add(const ops::Reshape& op) {
    return Last("Reshape", {In(0), List("shape", op.shape)});
  }
  absl::Status Add(const ops::Transpose& op) {
    return Last("Transpose", Operands(), {{"perm", op.order}});
  }
  absl::Status Add(const ops::CrossEntropy& /*op*/) {
    return Last("SoftmaxCrossEntropyLoss",
                {Step("Flatten", {In(0)}, {{"axis", int64_t{-1}}}),
                 Step("Reshape", {Indices(1), List("shape", Ints{-1})})});
  }
  absl::Status Add(const ops::MeanSquaredError& /*op*/) {
    const std::string error = Step("Sub", Operands());
    return Last("ReduceMean", {Step("Mul", {error, error})}, {{"keepdims", int64_t{0}}});
  }

  absl::Status Add(const ops::Hook& op) {
    const Hook& hook = *op.hook;
    const auto number = [&](const char* name) { return std::get<double>(hook.settings.at(name)); };
    if (!hook.replaces()) return Add(ops::Identity{});
    if (hook.kind == "scale") return Add(ops::Scale{number("factor")});
    if (hook.kind == "shift") return Last("Add", {In(0), Scalar("offset", number("offset"))});
    if (hook.kind == "clamp") return Add(ops::Clip{number("min"), number("max")});
    return BadInput("it is a hook that replaces values with code of its own");
  }

  absl::Status Add(const ops::FoldNorm& op) {
    for (const std::string& key : absl::MakeConstSpan(node_->inputs).subspan(op.undo ? 1 : 0)) {
      if (!constants_.contains(key)) return BadInput("its operand ", key, " is not a variable");
    }
    Tensor factor = constants_.at(node_->inputs[1]);
    const Tensor& variance = constants_.at(node_->inputs[2]);
    for (int64_t i = 0; i < factor.size(); ++i) {
      factor[i] /= std::sqrt(variance[i] + static_cast<float>(op.eps));
    }
    if (!op.undo) {
      Tensor weight = constants_.at(node_->inputs[0]);
      const int64_t inner = weight.size() / factor.size();
      for (int64_t i = 0; i < weight.size(); ++i) weight[i] *= factor[i / inner];
      constants_[node_->output()] = std::move(weight);
      return absl::OkStatus();
    }
    Shape shape(ShapeIn(0).size() - 1, 1);
    shape[0] = factor.size();
    const Names quotient = {In(0), Own("factor", ConstantOf(Type::kFloat, shape, factor))};
    if (node_->inputs.size() < 4) return Last("Div", quotient);
    const Constant bias = ConstantOf(Type::kFloat, shape, constants_.at(node_->inputs[3]));
    return Last("Add", {Step("Div", quotient), MarkedAs(node_->inputs[3], Own("bias", bias))});
  }

  absl::Status Add(const ops::Quantize& op) {
    const auto known = constants_.find(node_->inputs[0]);
    const bool is_weight = known != constants_.end();
    const Tensor x = is_weight ? known->second : Tensor(ShapeIn(0));
    std::vector<ConstView> parameters;
    for (const std::string& key : absl::MakeConstSpan(node_->inputs).subspan(1)) {
      parameters.push_back(constants_.at(key).view());
    }
    std::vector<Tensor> held;
    std::vector<ConstView> buffers;
    for (const std::string& key : node_->buffers) {
      held.push_back(constants_.at(key));
      buffers.push_back(constants_.at(key).view());
    }
    std::vector<View> moved;
    moved.reserve(held.size());
    for (Tensor& buffer : held) moved.push_back(buffer.view());
    // The optimizer has moved the weight since its quantizer last saw it.
    if (is_weight) op.quantizer->Observe({x.view(), buffers, parameters, eval_}, moved);
    const std::vector<ConstView> observed(moved.begin(), moved.end());
    const QuantizerCall call = {x.view(), observed, parameters, eval_};
    QP_ASSIGN_OR_RETURN(const std::optional<LevelGrid> grid, GridOf(*op.quantizer, call));
    if (!grid) return Last("Identity", {In(0)});
    if (!is_weight) return AddPair(op, *grid);
    Tensor y = Tensor::Uninitialized(x.shape());
    op.quantizer->Apply(call, y.view());
    return AddWeight(*grid, y);
  }

  // The scale and the zero point, as operands.
  Names Qparams(const LevelGrid& grid, Type type) {
    if (type == Type::kInt16 || type == Type::kUint16) Need(21);
    const Shape shape = grid.channels() > 1 ? Shape{grid.channels()} : Shape{};
    return {Own("scale", ConstantOf(Type::kFloat, shape, grid.scale)),
            Own("zero_point", ConstantOf(type, shape, grid.zero_point))};
  }
  static Attributes AxisOf(const LevelGrid& grid) {
    if (grid.channels() == 1) return {};
    return {{"axis", grid.axis.value_or(0)}};
  }

  absl::Status AddPair(const ops::Quantize& op, const LevelGrid& grid) {
    if (!grid.fixed || !grid.HasWholeZeroPoints()) {
      return BadInput("on an activation, ", op.quantizer->spec().kind,
                      " does not round to a fixed ",
                      "grid with a level for 0, as QuantizeLinear does");
    }
    for (const float scale : grid.scale) {
      if (scale > 0 && std::isfinite(scale)) continue;
      return BadInput("its scale is ", NumberText(scale), "; train on data that gives it a range");
    }
    const auto [least, most] = std::minmax_element(grid.zero_point.begin(), grid.zero_point.end());
    QP_ASSIGN_OR_RETURN(const IntegerType type,
                        TypeFor(std::fmin(grid.lowest, *least), std::fmax(grid.highest, *most)));
    const bool narrow = grid.lowest != type.lowest || grid.highest != type.highest;
    // Runtimes clip 8-bit integers, but not 16-bit ones.
    const bool clips_levels = narrow && type.highest <= 255;
    const auto clip = [&](const std::string& x, Type as, double zero, double scale) {
      return Step("Clip", {x, Scalar("min", (static_cast<double>(grid.lowest) - zero) * scale, as),
                           Scalar("max", (static_cast<double>(grid.highest) - zero) * scale, as)});
    };
    std::string x = In(0);
    if (narrow && !clips_levels) {
      if (grid.channels() > 1) {
        return BadInput("its levels and zero points need ", TypeName(type.type),
                        ", which cannot be clipped per channel");
      }
      x = clip(x, Type::kFloat, grid.zero_point[0], grid.scale[0]);
    }
    const Names qparams = Qparams(grid, type.type);
    x = Step("QuantizeLinear", {x, qparams[0], qparams[1]}, AxisOf(grid));
    if (clips_levels) x = clip(x, type.type, 0, 1);
    return Last("DequantizeLinear", {x, qparams[0], qparams[1]}, AxisOf(grid));
  }

  absl::Status AddWeight(LevelGrid grid, const Tensor& y) {
    QP_ASSIGN_OR_RETURN(const IntegerType type, TypeFor(static_cast<double>(grid.lowest),
                                                        static_cast<double>(grid.highest)));
    QP_ASSIGN_OR_RETURN(const std::vector<int32_t> levels, grid.LevelsOf(y.view()));
    // Any scale serves a channel of zeros, and ONNX's must be positive.
    std::replace(grid.scale.begin(), grid.scale.end(), 0.0F, 1.0F);
    const bool grouped = grid.channels() > 1 && !grid.axis;
    const Shape shape = grouped ? Shape{grid.channels(), grid.inner} : y.shape();

    // A zero point that no integer holds becomes an offset.
    std::optional<Constant> offset;
    if (!grid.HasWholeZeroPoints() ||
        std::any_of(grid.zero_point.begin(), grid.zero_point.end(), [&](double zero) {
          return zero < static_cast<double>(type.lowest) ||
                 zero > static_cast<double>(type.highest);
        })) {
      offset = {Type::kFloat, Shape(shape.size(), 1)};
      if (grid.channels() > 1) offset->shape[grid.axis.value_or(0)] = grid.channels();
      for (int64_t i = 0; i < grid.channels(); ++i) {
        offset->values.push_back(-double{std::exchange(grid.zero_point[i], 0.0F)} * grid.scale[i]);
      }
    }
    Names operands = Qparams(grid, type.type);
    operands.insert(operands.begin(), Levels(ConstantOf(type.type, shape, levels)));
    if (grid.lowest != type.lowest || grid.highest != type.highest) {
      file_.metadata[LevelsKey(operands[1])] = absl::StrCat(grid.lowest, " ", grid.highest);
    }
    if (!grouped && !offset) return Last("DequantizeLinear", operands, AxisOf(grid));
    std::string values = Step("DequantizeLinear", operands, AxisOf(grid));
    if (!grouped) return Last("Add", {values, Own("offset", *offset)});
    if (offset) values = Step("Add", {values, Own("offset", *offset)});
    return Last("Reshape", {values, List("shape", y.shape())});
  }

  // Stored under the weight's name, and once for all the calls that share them.
  std::string Levels(Constant levels) {
    const qparity::Node* fold = graph_.FindNode(LayerOf(node_->inputs[0]));
    const bool folded = fold != nullptr && fold->output() == node_->inputs[0];
    const std::string& key = (folded ? fold : node_)->inputs[0];
    std::string name = Dotted(key);
    const auto same = file_.initializers.find(name);
    if (same != file_.initializers.end() && same->second.type == levels.type &&
        same->second.shape == levels.shape && same->second.values == levels.values) {
      return name;
    }
    return StoreVariable(key, std::move(levels));
  }

  const Graph& graph_;
  const StepContext eval_;
  // By key: the variables, and what follows from them alone.
  TensorMap constants_;
  ShapeMap shapes_;
  // By key: the name in the file.
  std::map<std::string, std::string> names_;
  // The keys of the int64 inputs.
  std::set<std::string> integers_;
  const qparity::Node* node_ = nullptr;
  File file_{.opset = kOldestOpset, .producer = kProducer};
};

}  // namespace

absl::StatusOr<File> Export(const Graph& graph, const TensorMap& state, int64_t next_step) {
  return Exporter(graph, state, next_step).Run();
}

}  // namespace qparity::onnx
