#include "engine/onnx/importer.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "engine/core/text.h"
#include "qparity/model.h"
#include "qparity/ops.h"

namespace qparity::onnx {
namespace {

Tensor TensorOf(const Shape& shape, const std::vector<double>& values) {
  return {shape, std::vector<float>(values.begin(), values.end())};
}

absl::Status CheckFloat(const Value& value) {
  if (value.type == Type::kFloat) return absl::OkStatus();
  return BadInput("data type: it takes ", TypeName(value.type), ", and the engines have float32");
}

std::string ValidName(std::string name) {
  for (char& letter : name) {
    if (letter == '/') letter = '.';
    if (letter == '@' || absl::ascii_iscntrl(letter)) letter = '_';
  }
  return name.find_first_not_of('.') == std::string::npos ? "layer" : name;
}

Constant Permuted(const Constant& from, const Ints& order) {
  Constant to = {from.type, {}, std::vector<double>(from.values.size())};
  Shape strides;
  for (const int64_t axis : order) {
    to.shape.push_back(from.shape[axis]);
    strides.push_back(StrideOf(from.shape, axis));
  }
  for (int64_t i = 0; i < std::ssize(to.values); ++i) {
    int64_t source = 0;
    int64_t rest = i;
    for (size_t axis = order.size(); axis-- > 0; rest /= to.shape[axis]) {
      source += rest % to.shape[axis] * strides[axis];
    }
    to.values[i] = from.values[source];
  }
  return to;
}

}  // namespace

Value Value::Of(Constant constant, std::string source) {
  Value value = {constant.type, {constant.shape, constant.shape}};
  value.constant = std::make_shared<Constant>(std::move(constant));
  value.source = std::move(source);
  return value;
}

Value Value::With(Constant values) const {
  Value value = Of(std::move(values), source);
  value.origin = origin;
  return value;
}

absl::StatusOr<Value> Value::Rearranged(
    const std::function<absl::StatusOr<Constant>(const Constant&)>& move) const {
  QP_ASSIGN_OR_RETURN(Constant moved, move(*constant));
  Value result = With(std::move(moved));
  result.qparams = qparams;
  result.clipped_to = clipped_to;
  if (unrounded != nullptr) {
    QP_ASSIGN_OR_RETURN(moved, move(*unrounded));
    result.unrounded = std::make_shared<Constant>(std::move(moved));
  }
  if (result.qparams && result.qparams->scale.size() > 1) {
    ElementQparams each = ElementQparams::Of(*result.qparams, shape());
    QP_ASSIGN_OR_RETURN(each.scale, move(each.scale));
    QP_ASSIGN_OR_RETURN(each.zero_point, move(each.zero_point));
    each.CompactInto(*result.qparams);
  }
  return result;
}

Value Value::AsWeight() const {
  Value weight = *this;
  weight.origin.elsewhere = origin.as_weight;
  return weight;
}

Constant Expanded(const Constant& from, const Shape& shape) {
  Constant to = {from.type, shape, std::vector<double>(ElementCount(shape))};
  const size_t added = shape.size() - from.shape.size();
  for (int64_t i = 0; i < std::ssize(to.values); ++i) {
    const Shape place = Coordinates(shape, i);
    int64_t index = 0;
    for (size_t axis = 0; axis < from.shape.size(); ++axis) {
      index = index * from.shape[axis] + place[added + axis] % from.shape[axis];
    }
    to.values[i] = from.values[index];
  }
  return to;
}

Value Filled(int64_t size, double value) {
  return Value::Of({Type::kFloat, {size}, std::vector<double>(size, value)});
}

absl::StatusOr<int64_t> CheckedAxis(int64_t axis, int64_t rank) {
  if (axis >= -rank && axis < rank) return FromStart(axis, rank);
  return BadInput("a tensor of rank ", rank, " has no axis ", axis);
}

absl::StatusOr<Value> Transposed(const Value& constant, const Ints& order) {
  const auto move = [&](const Constant& from) { return Permuted(from, order); };
  if (!constant.qparams || !constant.qparams->axis) return constant.Rearranged(move);
  // Its channels stay what they are, even where their scales are equal.
  Value plain = constant;
  plain.qparams.reset();
  QP_ASSIGN_OR_RETURN(Value result, plain.Rearranged(move));
  result.qparams = constant.qparams;
  result.qparams->axis =
      std::find(order.begin(), order.end(), *constant.qparams->axis) - order.begin();
  return result;
}

bool ModelBuilder::Trains(const Value& value) {
  if (value.constant == nullptr || value.type != Type::kFloat) return false;
  const bool is_literal = value.origin.elsewhere == Origin::Trains::kUnknownUnlessNumber &&
                          value.constant->values.size() == 1;
  return training.Trains(value.origin, is_literal ? Origin::Trains::kNo : value.origin.elsewhere);
}

void ModelBuilder::TakeAsFixed(const Value& constant) {
  if (!Trains(constant)) return;
  training.Refuse(absl::StrCat("the engines cannot train ", Printable(constant.origin.name),
                               " through it; list that in `buffers` in [model] to keep it fixed"));
}

std::string ModelBuilder::Claim(const std::string& name) {
  const std::string stem = ValidName(name);
  std::string free = stem;
  // A scenario has uses of its own for these.
  const auto reserved = [&] {
    return free == kDataLayer || free == "target" || free == "loss" ||
           (free == "input" && !model.inputs.empty());
  };
  for (int copy = 2; reserved() || !taken_.insert(free).second; ++copy) {
    // The jump keeps thousands of nodes with one name from taking quadratic time.
    free = absl::StrCat(stem, "_", copy <= 100 ? copy : taken_.size() + copy);
  }
  return free;
}

std::optional<std::string> ModelBuilder::OwnerOf(const Value& weight) const {
  absl::string_view owner = weight.source;
  if (shared.contains(weight.source) || !absl::ConsumeSuffix(&owner, ".weight"))
    return std::nullopt;
  std::string name = ValidName(std::string(owner));
  if (taken_.contains(name)) return std::nullopt;
  return name;
}

absl::StatusOr<Value> ModelBuilder::AddInput(const std::string& name, Type type,
                                             const Shapes& shapes) {
  QP_RETURN_IF_ERROR(SignatureOf(ops::Identity{}, {shapes[0]}).status());
  ModelInput input = {Claim(name), shapes[0]};
  if (shapes[0] != shapes[1]) input.shape[0] = kBatch;
  model.inputs.push_back(input);
  return Value{type, shapes, input.name};
}

absl::StatusOr<Value> ModelBuilder::AddLayer(const std::string& name, const Op& op,
                                             const std::vector<Value>& inputs) {
  Value result;
  std::array<std::vector<Shape>, 2> shapes;
  for (const int which : {0, 1}) {
    for (const Value& input : inputs) shapes[which].push_back(input.shapes[which]);
    const absl::StatusOr<Signature> signature = SignatureOf(op, shapes[which]);
    if (which == 1) QP_RETURN_IF_ERROR(At("at another batch size", signature.status()));
    QP_RETURN_IF_ERROR(signature.status());
    result.shapes[which] = signature->output;
  }
  result.layer = Claim(name);
  index_[result.layer] = model.layers.size();
  input_shapes_[result.layer] = shapes[0];
  Layer& layer = model.layers.emplace_back(Layer{.name = result.layer, .op = op});
  for (const Value& input : inputs) layer.inputs.push_back(input.layer);
  return result;
}

absl::Status ModelBuilder::Give(const Value& layer, const std::string& variable,
                                const Value& constant) {
  if (constant.constant == nullptr) {
    return BadInput("its ", variable, " is computed; it must be stored in the file");
  }
  QP_RETURN_IF_ERROR(CheckFloat(constant));
  Layer& owner = LayerGiving(layer);
  QP_ASSIGN_OR_RETURN(Signature signature, SignatureOf(owner.op, input_shapes_.at(owner.name)));
  signature.parameters.insert(signature.parameters.end(), signature.buffers.begin(),
                              signature.buffers.end());
  for (const VariableSpec& spec : signature.parameters) {
    if (spec.name != variable || spec.shape == constant.shape()) continue;
    return BadInput("its ", variable, " is ", ShapeText(constant.shape()), " where ",
                    ShapeText(spec.shape), " is needed");
  }
  const bool is_weight = variable == "weight";
  const bool is_buffer = !is_weight && variable != "bias";
  const bool trains = !is_buffer && Trains(constant.AsWeight());
  if (is_weight) owner.trainable = trains;
  if (!is_buffer && trains != owner.trainable) {
    training.Refuse(
        "only one of its weight and its bias trains, and a layer's train together; "
        "list both in `parameters` or in `buffers` in [model]");
  }
  if (trains || is_buffer) origins[owner.name][variable] = constant.origin;
  if (is_weight && constant.qparams) {
    QP_ASSIGN_OR_RETURN(owner.quantizers[Role::kWeight],
                        MakeQdq(owner.name + ".weight_quant", *constant.qparams));
  } else if (trains && constant.qparams) {
    training.Refuse(
        "its bias is quantized, and a layer's cannot be; export it as float32 or int32");
  }
  const bool unrounded = is_weight && constant.qparams && constant.unrounded != nullptr;
  const std::string key = Key(owner.name, variable);
  Tensor& tensor = model.weights[key] =
      TensorOf(constant.shape(), (unrounded ? constant.unrounded : constant.constant)->values);
  if (is_weight) {
    // However many nodes read a weight, it takes memory once.
    const Tensor& first =
        model.weights.at(first_weights_.emplace(constant.source, key).first->second);
    if (&first != &tensor && Identical(first.view(), tensor.view())) tensor = first.Share();
  }
  return absl::OkStatus();
}

absl::StatusOr<QuantizerPtr> ModelBuilder::MakeQdq(const std::string& home,
                                                   const Qparams& qparams) {
  const Shape shape =
      qparams.axis || qparams.block > 0 ? Shape{std::ssize(qparams.scale)} : Shape{};
  model.weights[Key(home, "scale")] = TensorOf(shape, qparams.scale);
  model.weights[Key(home, "zero_point")] = TensorOf(shape, qparams.zero_point);
  return MakeQuantizer({"onnx.qdq",
                        {{"quant_min", qparams.lowest},
                         {"quant_max", qparams.highest},
                         {"per_channel", qparams.axis.has_value()},
                         {"axis", qparams.axis.value_or(0)},
                         {"block_size", qparams.block}}});
}

absl::StatusOr<Value> ModelBuilder::AsLayer(const Value& value, const std::string& name) {
  if (value.constant == nullptr) return value;
  const bool is_named = !value.source.empty();
  return AddParameter(value, OwnerOf(value).value_or(is_named ? "" : name));
}

absl::StatusOr<Value> ModelBuilder::AddParameter(const Value& value, const std::string& name) {
  const Origin& origin = value.origin;
  const bool trains = Trains(value);
  Value& earlier = parameters_[{value.source, origin.name}];
  if (earlier.constant == value.constant && LayerGiving(earlier).trainable == trains &&
      !(trains && origin.identity == Origin::Identity::kMerged)) {
    return Value{value.type, value.shapes, earlier.layer};
  }
  const std::vector<double>& values = value.constant->values;
  const bool is_float = value.type == Type::kFloat;
  // Whole numbers serve as ids and labels.
  if (!is_float &&
      (std::ssize(values) != ElementCount(value.shape()) || value.type == Type::kDouble ||
       std::any_of(values.begin(), values.end(),
                   [](double each) { return std::abs(each) > 0x1p24; }))) {
    return CheckFloat(value);
  }
  // An initializer that several nodes read may bear the name of another tensor that is equal.
  const std::string& stored = shared.contains(value.source) ? origin.name : value.source;
  QP_ASSIGN_OR_RETURN(Value layer,
                      AddLayer(name.empty() ? stored : name,
                               ops::Parameter{{value.shape().begin(), value.shape().end()}}, {}));
  Value weight = is_float ? value : Value::Of({Type::kFloat, value.shape(), values});
  weight.origin.as_weight = weight.origin.elsewhere;
  QP_RETURN_IF_ERROR(Give(layer, "weight", weight));
  layer.type = value.type;
  earlier = {.layer = layer.layer, .constant = value.constant};
  return layer;
}

absl::StatusOr<Value> Call::Float(size_t input) const {
  if (!Has(input)) return BadInput("its input ", input, " is missing");
  QP_RETURN_IF_ERROR(CheckFloat((*this)[input]));
  return (*this)[input];
}

absl::StatusOr<Value> Call::Known(size_t input) const {
  if (!IsConstant(input)) {
    return BadInput("its input ", input, " depends on the data; it must be a constant");
  }
  const Value& value = (*this)[input];
  if (std::ssize(value.constant->values) != ElementCount(value.shape())) return CheckFloat(value);
  return value;
}

absl::StatusOr<double> Call::Number(size_t input) const {
  QP_ASSIGN_OR_RETURN(const Value value, Known(input));
  builder.TakeAsFixed(value);
  if (value.constant->values.size() == 1) return value.constant->values[0];
  return BadInput("its input ", input, " is ", ShapeText(value.shape()), "; it must be one number");
}

std::optional<Value> Call::Bias(int64_t size) {
  if (!Has(2)) {
    if (!dropped_bias) return std::nullopt;
    Value zeros = Filled(size, 0);
    zeros.origin = *dropped_bias;
    return zeros;
  }
  Value bias = (*this)[2].AsWeight();
  const auto is_zero = [](double value) { return value == 0; };
  if (bias.constant != nullptr && bias.shape() == Shape{size} && bias.type == Type::kFloat &&
      std::all_of(bias.constant->values.begin(), bias.constant->values.end(), is_zero) &&
      !builder.Trains(bias) && builder.Trains((*this)[1].AsWeight())) {
    return std::nullopt;
  }
  return bias;
}

absl::StatusOr<Ints> Call::Whole(const char* attribute, size_t input, const Ints& otherwise) {
  if (!Has(input)) return Get(attribute, otherwise);
  QP_ASSIGN_OR_RETURN(const Value value, Known(input));
  if (value.type != Type::kInt64 && value.type != Type::kInt32) {
    return BadInput("its input ", input, " is ", TypeName(value.type), "; it must be int64");
  }
  Ints whole;
  for (const double each : value.constant->values) {
    whole.push_back(static_cast<int64_t>(std::clamp(each, -0x1p62, 0x1p62)));
  }
  return whole;
}

absl::Status Call::CheckAllRead() const {
  for (const auto& entry : node_.attributes) {
    if (read_.contains(entry.first)) continue;
    return BadInput("attribute: the engines have nothing like its ", Printable(entry.first));
  }
  return absl::OkStatus();
}

absl::StatusOr<Value> Call::AddAs(const std::string& layer, const Op& op,
                                  std::vector<Value> inputs) {
  for (Value& input : inputs) {
    if (input.constant == nullptr && input.qparams) {
      return BadInput("data type: it takes the levels of a QuantizeLinear, which only Clip and ",
                      "DequantizeLinear can");
    }
    QP_ASSIGN_OR_RETURN(input, builder.AsLayer(input, name + "_constant"));
  }
  return builder.AddLayer(layer, op, inputs);
}

absl::StatusOr<Value> Call::Add(const Op& op, std::vector<Value> inputs) {
  return AddAs(name, op, std::move(inputs));
}

absl::StatusOr<Value> Call::AddHelper(const Op& op, std::vector<Value> inputs) {
  return AddAs(absl::StrCat(name, "_", OpType(op)), op, std::move(inputs));
}

absl::StatusOr<Value> Call::AddWeighted(const Op& op, const Value& x, const Value& weight) {
  name = builder.OwnerOf(weight).value_or(name);
  QP_ASSIGN_OR_RETURN(Value y, Add(op, {x}));
  QP_RETURN_IF_ERROR(builder.Give(y, "weight", weight));
  return y;
}

absl::StatusOr<Value> Call::Reshape(const Value& x, const Shapes& to, bool own) {
  if (x.constant != nullptr && to[0] == to[1] && to[0].size() <= kMaxRank &&
      ElementCount(to[0]) == ElementCount(x.shape())) {
    if (x.shape() == to[0]) return x;
    return x.Rearranged([&](const Constant& from) {
      return Constant{from.type, to[0], from.values};
    });
  }
  if (!own && x.shapes == to) return x;
  ops::Reshape op = {{to[0].begin(), to[0].end()}};
  for (int64_t axis = 0; axis < std::ssize(op.shape); ++axis) {
    if (to[0][axis] == to[1][axis]) continue;
    const bool kept =
        axis < x.rank() && x.shapes[0][axis] == to[0][axis] && x.shapes[1][axis] == to[1][axis];
    op.shape[axis] = kept ? 0 : -1;
  }
  QP_ASSIGN_OR_RETURN(Value result, own ? Add(op, {x}) : AddHelper(op, {x}));
  result.type = x.type;
  return result;
}

}  // namespace qparity::onnx
