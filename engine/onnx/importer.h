#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "engine/onnx/origin.h"
#include "engine/onnx/qparams.h"
#include "engine/onnx/sharing.h"
#include "engine/onnx/training.h"
#include "qparity/core.h"
#include "qparity/model.h"
#include "qparity/onnx.h"

// What the rules that import each op work with.
namespace qparity::onnx {

using Ints = std::vector<int64_t>;

// At two batch sizes, which tells the sizes that follow the batch from those that do not.
using Shapes = std::array<Shape, 2>;

// In a constant that was computed from a shape, this stands for the batch size.
inline constexpr double kBatchUnit = 0x1p40;

// A tensor of the file: a constant, or the output of a layer.
struct Value {
  static Value Of(Constant constant, std::string source = "");

  // Another constant from the same stored tensor.
  Value With(Constant values) const;
  // The constant with its elements picked or moved. Its quantizer follows them.
  absl::StatusOr<Value> Rearranged(
      const std::function<absl::StatusOr<Constant>(const Constant&)>& move) const;
  // For an operand that is a weight or a bias, whichever layer it ends up in.
  Value AsWeight() const;

  const Shape& shape() const { return shapes[0]; }
  int64_t rank() const { return std::ssize(shape()); }

  Type type = Type::kFloat;
  Shapes shapes;
  std::string layer;
  std::shared_ptr<const Constant> constant;
  // The initializer that the constant comes from, if any.
  std::string source;
  Origin origin;
  // On a float constant: it was dequantized with these. On levels: QuantizeLinear has asked for
  // these, and a layer, if there is one, is that node's input.
  std::optional<Qparams> qparams;
  // On levels: what a Clip has left of their type's range.
  std::optional<Pair> clipped_to;
  // The constant before it was quantized, if the file has that. Training goes on from it.
  std::shared_ptr<const Constant> unrounded;
  // It is a linear layer's product, and only one node reads it, so a bias can still join.
  bool takes_bias = false;
};

// Grows a model, with a name of its own and a checked shape for each layer.
class ModelBuilder {
 public:
  ModelBuilder(const ImportOptions& options, const Metadata& metadata)
      : training(options), metadata(metadata) {}

  // `name` is changed as far as it must be to be a free, valid name.
  absl::StatusOr<Value> AddInput(const std::string& name, Type type, const Shapes& shapes);
  absl::StatusOr<Value> AddLayer(const std::string& name, const Op& op,
                                 const std::vector<Value>& inputs);

  // Checks that the constant fits the layer's variable of that name. A weight brings its
  // quantizer, decides whether the layer trains, and must be given first.
  absl::Status Give(const Value& layer, const std::string& variable, const Value& constant);
  // Gives the quantizer that the layers under `home` keep their state in, and starts that state.
  absl::StatusOr<QuantizerPtr> MakeQdq(const std::string& home, const Qparams& qparams);
  // A layer's output as it is, and a constant as a parameter layer.
  absl::StatusOr<Value> AsLayer(const Value& value, const std::string& name);
  // Without a `name`, the layer has that of the stored tensor.
  absl::StatusOr<Value> AddParameter(const Value& constant, const std::string& name);

  // Whether it is a constant that training moves.
  bool Trains(const Value& value);
  // For a constant that goes into an attribute or into another constant, where it cannot train.
  void TakeAsFixed(const Value& constant);

  // A free name for the layer that `weight` belongs to, if the weight's own name tells one.
  std::optional<std::string> OwnerOf(const Value& weight) const;
  Layer& LayerGiving(const Value& value) { return model.layers[index_.at(value.layer)]; }

  Model model;
  Training training;
  VariableOrigins origins;
  const Metadata& metadata;
  // Initializers that several nodes read. The name of one could be that of any of its layers.
  std::set<std::string> shared;
  // The two batch sizes of Shapes, and whether the file was written for the first alone.
  std::array<int64_t, 2> batch = {1, 1};
  bool fixed_batch = false;
  // Whether a float was cast to a whole number. That is skipped, which is sound for ids and labels
  // alone: there a fraction stops the step.
  bool truncates = false;

 private:
  std::string Claim(const std::string& name);

  std::set<std::string> taken_;
  std::map<std::string, size_t> index_;
  std::map<std::string, std::vector<Shape>> input_shapes_;
  // By initializer and origin: the parameter layer that gives it.
  std::map<std::pair<std::string, std::string>, Value> parameters_;
  // By initializer: the key of the first weight that was made of it.
  std::map<std::string, std::string> first_weights_;
};

// One node, as its rule sees it.
class Call {
 public:
  Call(const Node& node, std::string name, int64_t opset, std::vector<std::optional<Value>> inputs,
       ModelBuilder& builder)
      : name(std::move(name)),
        opset(opset),
        builder(builder),
        node_(node),
        inputs_(std::move(inputs)) {}

  size_t input_count() const { return inputs_.size(); }
  size_t output_count() const { return node_.outputs.size(); }
  bool Has(size_t input) const { return input < inputs_.size() && inputs_[input].has_value(); }
  bool IsConstant(size_t input) const { return Has(input) && inputs_[input]->constant != nullptr; }
  // The rule's table entry says how many inputs are sure to be there.
  const Value& operator[](size_t input) const { return *inputs_[input]; }

  // Each fails, saying why, if the input is missing or of another kind.
  absl::StatusOr<Value> Float(size_t input) const;
  absl::StatusOr<Value> Known(size_t input) const;
  absl::StatusOr<double> Number(size_t input) const;
  // Input 2 of a layer with `size` outputs. It is there if the exported model trained one, even of
  // zeros, and it is not if it only stands for a layer without one.
  std::optional<Value> Bias(int64_t size);
  // From the attribute in old opsets, and from the input in new ones.
  absl::StatusOr<Ints> Whole(const char* attribute, size_t input, const Ints& otherwise = {});

  // An attribute. One of another type stays unread.
  template <typename T>
  T Get(const char* attribute, T otherwise) {
    const auto found = node_.attributes.find(attribute);
    if (found == node_.attributes.end() || !std::holds_alternative<T>(found->second)) {
      return otherwise;
    }
    read_.insert(attribute);
    return std::get<T>(found->second);
  }
  int64_t Int(const char* attribute, int64_t otherwise) { return Get(attribute, otherwise); }
  bool HasAttribute(const char* attribute) const { return node_.attributes.contains(attribute); }
  // Fails on an attribute that the rule did not read, as that might change the result.
  absl::Status CheckAllRead() const;

  // The node's own layer, and a further one that it needs. Constants become parameter layers.
  absl::StatusOr<Value> Add(const Op& op, std::vector<Value> inputs);
  absl::StatusOr<Value> AddHelper(const Op& op, std::vector<Value> inputs);
  // The node's own layer, named after its weight if that has a telling name.
  absl::StatusOr<Value> AddWeighted(const Op& op, const Value& x, const Value& weight);
  // A reshape that keeps the batch size free. `own` makes it the node's own layer.
  absl::StatusOr<Value> Reshape(const Value& x, const Shapes& to, bool own = false);

  std::string name;
  const int64_t opset;
  ModelBuilder& builder;
  // A bias of zeros that the exporter has left out.
  std::optional<Origin> dropped_bias;

 private:
  absl::StatusOr<Value> AddAs(const std::string& layer, const Op& op, std::vector<Value> inputs);

  const Node& node_;
  std::vector<std::optional<Value>> inputs_;
  std::set<std::string> read_;
};

// An axis that may count from the end, as one that counts from the start.
absl::StatusOr<int64_t> CheckedAxis(int64_t axis, int64_t rank);
// `order` must be a permutation of the constant's axes.
absl::StatusOr<Value> Transposed(const Value& constant, const Ints& order);
// `shape` must be one that the constant broadcasts to.
Constant Expanded(const Constant& from, const Shape& shape);
// A vector of one value, which does not train.
Value Filled(int64_t size, double value);

// Whether `bias` can become the bias of the linear layer that gives `y`, and making it so.
bool IsBiasFor(Call& call, const Value& bias, const Value& y);
absl::StatusOr<Value> JoinBias(Call& call, Value y, const Value& bias);

struct Rule {
  absl::StatusOr<Value> (*apply)(Call& call);
  size_t least_inputs = 1;
  size_t most_inputs = 1;
};
using RuleTable = std::map<std::string, Rule>;

// Each is in the file of its name.
RuleTable ArithmeticRules();
RuleTable ElementwiseRules();
RuleTable QuantizeRules();
RuleTable TensorRules();
RuleTable WindowRules();

}  // namespace qparity::onnx
