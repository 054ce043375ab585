#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "engine/core/text.h"
#include "engine/onnx/importer.h"
#include "engine/onnx/origins.h"
#include "qparity/onnx.h"

namespace qparity::onnx {
namespace {

using Names = std::vector<std::string>;

// The newest whose versions of the imported ops have been held against the rules. A later one may
// change any of them. Old opsets need no limit: their ways came with attributes, which are refused.
constexpr int64_t kNewestOpset = 29;
constexpr int64_t kMostComputed = int64_t{1} << 29;

const RuleTable& Rules() {
  static const RuleTable rules = [] {
    RuleTable table = ArithmeticRules();
    table.merge(ElementwiseRules());
    table.merge(QuantizeRules());
    table.merge(TensorRules());
    table.merge(WindowRules());
    return table;
  }();
  return rules;
}

// How often each tensor is read.
std::map<std::string, int> CountUses(const File& file) {
  std::map<std::string, int> uses;
  for (const Port& port : file.outputs) ++uses[port.name];
  for (const Node& node : file.nodes) {
    for (const std::string& name : node.inputs) ++uses[name];
  }
  return uses;
}

// ONNX gives each tensor once, and what follows relies on that.
absl::Status CheckSingleAssignment(const File& file) {
  Names given;
  for (const auto& entry : file.initializers) given.push_back(entry.first);
  for (const Port& port : file.inputs) given.push_back(port.name);
  for (const Node& node : file.nodes) {
    given.insert(given.end(), node.outputs.begin(), node.outputs.end());
  }
  std::erase(given, "");
  std::sort(given.begin(), given.end());
  const auto twice = std::adjacent_find(given.begin(), given.end());
  if (twice == given.end()) return absl::OkStatus();
  return BadInput("it gives the tensor \"", Printable(*twice), "\" twice; export the model again");
}

void DropUnusedNodes(File& file) {
  std::set<std::string> needed;
  for (const Port& port : file.outputs) needed.insert(port.name);
  std::vector<Node> kept;
  for (auto node = file.nodes.rbegin(); node != file.nodes.rend(); ++node) {
    const auto is_needed = [&](const std::string& name) {
      return !name.empty() && needed.contains(name);
    };
    if (std::none_of(node->outputs.begin(), node->outputs.end(), is_needed)) continue;
    needed.insert(node->inputs.begin(), node->inputs.end());
    kept.push_back(std::move(*node));
  }
  std::reverse(kept.begin(), kept.end());
  file.nodes = std::move(kept);
}

// Before opset 20, exporters spell GELU out as 0.5 * x * (1 + erf(x / sqrt 2)).
class GeluFinder {
 public:
  explicit GeluFinder(const File& file) : file_(file) {
    for (const Node& node : file.nodes) {
      if (!node.outputs.empty()) makers_[node.outputs[0]] = &node;
    }
  }

  // The x of the GELU that `node` completes, or empty.
  std::string InputOf(const Node& node) const {
    if (node.type != "Mul" || node.inputs.size() != 2) return "";
    for (const int outer : {0, 1}) {
      const Node* inner = Maker(node.inputs[1 - outer], "Mul", 2);
      if (inner == nullptr) continue;
      Names factors = {node.inputs[outer], inner->inputs[0], inner->inputs[1]};
      std::sort(factors.begin(), factors.end());
      do {
        if (Is(factors[0], 0.5) && IsGate(factors[1], factors[2])) return factors[2];
      } while (std::next_permutation(factors.begin(), factors.end()));
    }
    return "";
  }

 private:
  const Node* Maker(const std::string& name, const char* type, size_t inputs) const {
    const auto found = makers_.find(name);
    const bool fits = found != makers_.end() && found->second->type == type &&
                      found->second->inputs.size() == inputs;
    return fits ? found->second : nullptr;
  }

  bool Is(const std::string& name, double number) const {
    const auto stored = file_.initializers.find(name);
    const Constant* constant = stored == file_.initializers.end() ? nullptr : &stored->second;
    if (const Node* node = Maker(name, "Constant", 0); node && node->attributes.contains("value")) {
      constant = std::get_if<Constant>(&node->attributes.at("value"));
    }
    return constant != nullptr && constant->values.size() == 1 && constant->shape.size() <= 1 &&
           constant->values[0] == static_cast<float>(number);
  }

  // The operand of the node that gives `name`, if its other one is `number`.
  std::string Beside(const std::string& name, const std::string& type, double number) const {
    const Node* node = Maker(name, type.c_str(), 2);
    if (node == nullptr) return "";
    if (Is(node->inputs[1], number)) return node->inputs[0];
    return type != "Div" && Is(node->inputs[0], number) ? node->inputs[1] : "";
  }

  bool IsGate(const std::string& name, const std::string& x) const {
    const Node* erf = Maker(Beside(name, "Add", 1), "Erf", 1);
    return erf != nullptr && !x.empty() &&
           (Beside(erf->inputs[0], "Div", std::numbers::sqrt2) == x ||
            Beside(erf->inputs[0], "Mul", 1 / std::numbers::sqrt2) == x);
  }

  const File& file_;
  std::map<std::string, const Node*> makers_;
};

void JoinGelus(File& file) {
  const GeluFinder finder(file);
  for (Node& node : file.nodes) {
    const std::string x = finder.InputOf(node);
    if (!x.empty()) node = {"Gelu", node.name, {x}, node.outputs};
  }
}

// Layer names from node names. PyTorch's older exporter writes "/layer1/layer1.0/relu/Relu", and
// its newer one "node_relu_1".
class Namer {
 public:
  explicit Namer(const File& file) {
    const Node* last = nullptr;
    for (const Node& node : file.nodes) {
      if (node.type == "Constant") continue;
      const Node* before = std::exchange(last, &node);
      // A linear layer is written as a product and the sum with its bias.
      if (before != nullptr && before->type == "MatMul" && node.type == "Add" &&
          Modules(*before) == Modules(node)) {
        continue;
      }
      for (const std::string& module : Modules(node)) ++nodes_in_[module];
    }
  }

  std::string NameOf(const Node& node) const {
    absl::string_view name = node.name;
    if (name.empty()) return absl::AsciiStrToLower(node.type);
    if (absl::ConsumePrefix(&name, "node_")) return absl::AsciiStrToLower(name);
    if (name[0] != '/') return node.name;
    std::string own = absl::AsciiStrToLower(name.substr(name.rfind('/') + 1));
    const Names modules = Modules(node);
    if (modules.empty()) return own;
    const auto count = nodes_in_.find(modules.back());
    const bool alone = count == nodes_in_.end() || count->second == 1;
    return alone ? modules.back() : absl::StrCat(modules.back(), ".", own);
  }

 private:
  // "layer1", "layer1.0", "layer1.0.relu"
  static Names Modules(const Node& node) {
    constexpr size_t kDeepest = 64;
    Names scopes = absl::StrSplit(node.name, '/', absl::SkipEmpty());
    if (scopes.empty() || node.name[0] != '/' || scopes.size() > kDeepest) return {};
    scopes.pop_back();
    Names modules;
    std::string outer;
    for (const std::string& scope : scopes) {
      absl::string_view part = scope;
      absl::ConsumePrefix(&part, outer + ".");
      modules.push_back(modules.empty() ? scope : absl::StrCat(modules.back(), ".", part));
      outer = scope;
    }
    return modules;
  }

  std::map<std::string, int> nodes_in_;
};

class Importer {
 public:
  Importer(File file, const ImportOptions& options)
      : file_(std::move(file)),
        options_(options),
        uses_(CountUses(file_)),
        namer_(file_),
        origins_(file_),
        builder_(options, file_.metadata) {}

  absl::StatusOr<ImportedModel> Run() && {
    for (const Port& port : file_.outputs) outputs_.insert(port.name);
    for (auto& [name, constant] : file_.initializers) {
      values_[name] = Value::Of(std::move(constant), name);
      if (uses_.contains(name) && uses_[name] > 1) builder_.shared.insert(name);
    }
    for (const Port& port : file_.inputs) {
      const absl::Status added = AddInput(port);
      if (!added.ok()) Fail("input " + Printable(port.name), added, {port.name});
    }
    for (const Node& node : file_.nodes) AddNode(node);
    QP_RETURN_IF_ERROR(Problems());
    Names outputs;
    for (const Port& port : file_.outputs) {
      QP_ASSIGN_OR_RETURN(outputs.emplace_back(),
                          At("output " + Printable(port.name), LayerFor(port)));
    }
    Model& model = builder_.model;
    if (!outputs.empty()) model.output = outputs[0];
    ShareVariables(model, std::move(builder_.origins), builder_.training);
    AttachQuantizers(model, {outputs.begin(), outputs.end()});
    QP_RETURN_IF_ERROR(CheckTraining());
    QP_RETURN_IF_ERROR(BuildGraph(model).status());
    return ImportedModel{std::move(model), std::move(outputs)};
  }

 private:
  absl::Status CheckTraining() {
    Training& training = builder_.training;
    for (const std::string& name : origins_.fx().DroppedParameters()) {
      if (training.IsListedAsBuffer(name)) continue;
      training.MoveTo("parameter " + Printable(name));
      training.Refuse(
          "the exporter has left it out, as it does with an added 0 or a factor of 1; export with "
          "optimize=False, or list it in `buffers` in [model]");
    }
    QP_RETURN_IF_ERROR(training.CheckPatterns(origins_.Names()));
    return training.Check();
  }

  absl::Status AddInput(const Port& port) {
    if (port.type != Type::kFloat && port.type != Type::kInt64 && port.type != Type::kInt32) {
      return BadInput("data type: it is ", TypeName(port.type),
                      "; inputs are float32, or int32 or int64 ids");
    }
    const bool first = builder_.model.inputs.empty();
    std::optional<Shape> example = first ? options_.example_shape : std::nullopt;
    if (example) example->insert(example->begin(), kFree);
    if (!port.shape && !example) return BadInput("the file does not give its shape");
    Shape shape = port.shape ? *port.shape : *example;
    const bool batched = options_.free_batch && !shape.empty();
    for (size_t axis = batched ? 1 : 0; axis < shape.size(); ++axis) {
      if (shape[axis] == kFree && example && example->size() == shape.size())
        shape[axis] = (*example)[axis];
      if (shape[axis] != kFree) continue;
      return BadInput("its shape ", ShapeText(*port.shape), " leaves axis ", axis,
                      " open; give data with as many axes");
    }
    Shapes shapes = {shape, shape};
    if (batched) {
      if (first) {
        builder_.fixed_batch = shape[0] != kFree;
        const int64_t size = builder_.fixed_batch ? std::min(shape[0], kMaxElements) : 2;
        builder_.batch = {size, size + 1};
      }
      for (const int which : {0, 1}) shapes[which][0] = builder_.batch[which];
    }
    QP_ASSIGN_OR_RETURN(values_[port.name],
                        builder_.AddInput(first ? "input" : port.name, port.type, shapes));
    return absl::OkStatus();
  }

  void AddNode(const Node& node) {
    const auto rule = Rules().find(node.type);
    const auto is_lost = [&](const std::string& name) {
      return !name.empty() && lost_.contains(name);
    };
    if (rule == Rules().end()) unsupported_[node.type].push_back(node.name);
    if (rule == Rules().end() || std::any_of(node.inputs.begin(), node.inputs.end(), is_lost)) {
      lost_.insert(node.outputs.begin(), node.outputs.end());
      return;
    }
    const std::string place =
        absl::StrCat(node.type, node.name.empty() ? " for \"" : " \"",
                     Printable(node.name.empty() ? node.outputs[0] : node.name), "\"");
    builder_.training.MoveTo(place);
    const absl::Status applied = Apply(node, rule->second);
    if (!applied.ok()) Fail(place, applied, node.outputs);
  }

  absl::Status Apply(const Node& node, const Rule& rule) {
    if (node.inputs.size() < rule.least_inputs || node.inputs.size() > rule.most_inputs) {
      return BadInput("it cannot have ", Counted(std::ssize(node.inputs), "input"));
    }
    for (size_t output = 1; output < node.outputs.size(); ++output) {
      if (node.outputs[output].empty() || !uses_.contains(node.outputs[output])) continue;
      return BadInput("second output: ", Printable(node.outputs[output]),
                      " is used, and a layer has one output");
    }
    std::vector<std::optional<Value>> inputs;
    for (const std::string& name : node.inputs) {
      if (name.empty() && inputs.size() >= rule.least_inputs) {
        inputs.emplace_back();
        continue;
      }
      const auto found = values_.find(name);
      if (found == values_.end())
        return BadInput("no earlier node gives its input \"", Printable(name), "\"");
      Value input = found->second;
      if (input.constant != nullptr)
        input.origin = origins_.Of(node, inputs.size()).value_or(input.origin);
      inputs.emplace_back(std::move(input));
    }
    Call call(node, namer_.NameOf(node), file_.opset, std::move(inputs), builder_);
    call.dropped_bias = origins_.fx().DroppedBias(node);
    QP_ASSIGN_OR_RETURN(Value value, rule.apply(call));
    QP_RETURN_IF_ERROR(call.CheckAllRead());
    value.takes_bias &= uses_[node.outputs[0]] == 1 && node.type == "MatMul";
    if (value.constant != nullptr && value.constant.use_count() == 1) {
      computed_ += std::ssize(value.constant->values);
      if (computed_ > kMostComputed) {
        return BadInput("the constants to compute are over the limit of ", kMostComputed,
                        " elements; export the model with constant folding");
      }
    }
    // What reads an output reads its layer, and not a copy.
    if (value.type == Type::kFloat && outputs_.contains(node.outputs[0])) {
      QP_ASSIGN_OR_RETURN(value, builder_.AsLayer(value, node.outputs[0]));
    }
    values_[node.outputs[0]] = std::move(value);
    // A weight is held several times over on its way to a layer.
    for (const std::string& name : node.inputs) {
      if (!name.empty() && ++reads_[name] == uses_[name]) values_.erase(name);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> LayerFor(const Port& port) {
    const auto found = values_.find(port.name);
    if (found == values_.end()) return BadInput("no node gives it");
    const Value& value = found->second;
    if (value.constant == nullptr && value.type != Type::kFloat) {
      return BadInput("data type: it is ", TypeName(value.type), ", and the engines give float32");
    }
    QP_ASSIGN_OR_RETURN(const Value layer, builder_.AsLayer(value, port.name));
    return layer.layer;
  }

  void Fail(const std::string& place, const absl::Status& status, const Names& outputs) {
    problems_.push_back(absl::StrCat(place, ": ", status.message()));
    lost_.insert(outputs.begin(), outputs.end());
  }

  absl::Status Problems() const {
    Names lines;
    for (const auto& [type, nodes] : unsupported_) {
      lines.push_back(absl::StrCat(Printable(type), ": unsupported op (",
                                   Counted(std::ssize(nodes), "node"), ", first \"",
                                   Printable(nodes[0]), "\")"));
    }
    if (lines.empty() && problems_.empty()) return absl::OkStatus();
    return BadInput(
        "these cannot be imported; export the model without them (docs/scenarios.md lists the "
        "ops):",
        lines.empty() ? "" : "\n  ", absl::StrJoin(lines, "\n  "), Itemized(problems_));
  }

  File file_;
  const ImportOptions& options_;
  std::map<std::string, int> uses_;
  std::map<std::string, int> reads_;
  const Namer namer_;
  const Origins origins_;
  ModelBuilder builder_;
  std::set<std::string> outputs_;
  std::map<std::string, Value> values_;
  int64_t computed_ = 0;
  // Tensors that a node which failed would have given.
  std::set<std::string> lost_;
  // By op type: the nodes' names.
  std::map<std::string, Names> unsupported_;
  Names problems_;
};

}  // namespace

absl::StatusOr<Model> Import(File file, const ImportOptions& options) {
  QP_ASSIGN_OR_RETURN(ImportedModel imported, ImportWithOutputs(std::move(file), options));
  return std::move(imported.model);
}

absl::StatusOr<ImportedModel> ImportWithOutputs(File file, const ImportOptions& options) {
  if (file.opset < 1 || file.opset > kNewestOpset) {
    return BadInput("it has opset ", file.opset, ", and this qparity knows the ops of opsets 1 to ",
                    kNewestOpset, "; export it for one of those");
  }
  QP_RETURN_IF_ERROR(CheckSingleAssignment(file));
  JoinGelus(file);
  DropUnusedNodes(file);
  return Importer(std::move(file), options).Run();
}

std::vector<std::string> ImportedTypes() {
  Names types;
  for (const auto& entry : Rules()) types.push_back(entry.first);
  return types;
}

}  // namespace qparity::onnx
