#include "scenario/read_weights.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "engine/core/text.h"
#include "scenario/data/safetensors.h"
#include "scenario/read_data.h"

namespace qparity::scenario {
namespace {

constexpr char kPartial[] = "partial_weights";

using Variables = std::map<std::string, const Variable*>;
using Arrays = std::map<std::string, Array>;

std::string Listed(const Names& names, int64_t shown = 5) {
  const int64_t more = std::ssize(names) - shown;
  if (more <= 0) return Printable(absl::StrJoin(names, ", "));
  return absl::StrCat(Listed({names.begin(), names.begin() + shown}, shown), " and ", more,
                      " more");
}

std::string Dotted(const std::string& key) { return absl::StrReplaceAll(key, {{"/", "."}}); }

// By its own key, and by the key that each layer that shares it, or is tied to it, would give it.
Variables VariablesByKey(const Model& model, const Graph& graph) {
  Variables variables;
  for (const Variable& variable : graph.variables) variables[variable.key] = &variable;
  const auto alias = [&](absl::string_view layer, const std::string& key) {
    const auto found = variables.find(key);
    if (found != variables.end()) variables.emplace(Key(layer, NameOf(key)), found->second);
  };
  // A quantizer or a fold may stand between these two and their layer's node.
  for (const Layer& layer : model.layers) {
    alias(layer.name, Key(layer.shares.empty() ? layer.tied_to : layer.shares, "weight"));
    alias(layer.name, Key(layer.shares, "bias"));
  }
  for (const Node& node : graph.nodes) {
    for (size_t i = node.data_inputs; i < node.inputs.size(); ++i) alias(node.name, node.inputs[i]);
    for (const std::string& buffer : node.buffers) alias(node.name, buffer);
  }
  return variables;
}

// By each name that a file may have for it: "fc/weight", "fc.weight", and "fc" for a parameter
// layer.
Variables VariablesByName(const Variables& by_key, const Graph& graph) {
  Variables variables = by_key;
  for (const auto& [key, variable] : by_key) variables.emplace(Dotted(key), variable);
  for (const Node& node : graph.nodes) {
    const auto weight = by_key.find(Key(node.name, "weight"));
    if (std::holds_alternative<ops::Parameter>(node.op) && weight != by_key.end()) {
      variables.emplace(node.name, weight->second);
    }
  }
  return variables;
}

// PyTorch's compiler, FSDP and activation checkpoints put their names wherever they wrap a part.
const Variable* Named(const Variables& variables, const std::string& name) {
  auto found = variables.find(name);
  if (found == variables.end()) {
    found = variables.find(absl::StrReplaceAll(
        name,
        {{"_orig_mod.", ""}, {"_fsdp_wrapped_module.", ""}, {"_checkpoint_wrapped_module.", ""}}));
  }
  return found == variables.end() ? nullptr : found->second;
}

// Of the starts that all names have, such as "module.", the one without which the model knows most
// of them. It is empty if none helps.
std::string WrapperPrefix(const Arrays& arrays, const Variables& variables) {
  constexpr int kMostWrappers = 8;
  if (arrays.empty()) return "";
  const auto known_without = [&](const std::string& prefix) {
    return std::count_if(arrays.begin(), arrays.end(), [&](const auto& entry) {
      return Named(variables, entry.first.substr(prefix.size())) != nullptr;
    });
  };
  const std::string& first = arrays.begin()->first;
  std::string best;
  size_t dot = first.find('.');
  for (int i = 0; i < kMostWrappers && dot < first.size(); ++i, dot = first.find('.', dot + 1)) {
    const std::string prefix = first.substr(0, dot + 1);
    // The names are sorted, so all have what the first and the last have.
    if (!arrays.rbegin()->first.starts_with(prefix)) break;
    if (known_without(prefix) > known_without(best)) best = prefix;
  }
  return best;
}

// Gives variables their start values from one source, which may name each in several ways.
class Giver {
 public:
  Giver(const Graph& graph, TensorMap& weights) : weights_(weights) {
    for (const Node& node : graph.nodes) owners_[node.name] = &node.op;
  }

  bool Gave(const Variable& variable) const { return names_.contains(variable.key); }

  // A quantizer finds its own scale, and a hook its own count.
  bool FindsItself(const Variable& variable) const {
    return IsOf<ops::Quantize>(variable) || IsOf<ops::Hook>(variable);
  }

  // The array has the variable's elements, or one for all of them.
  absl::Status Give(const Variable& variable, const std::string& name, const Array& array,
                    bool from_file) {
    // Zero points and counts are integers, and a mask or a table of ids may be.
    const bool is_constant =
        IsOf<ops::Parameter>(variable) && variable.kind != Variable::Kind::kParameter;
    if (array.type.kind != ElementType::Kind::kFloat && !FindsItself(variable) && !is_constant) {
      return BadInput(name, " is stored as ", array.type.Name(), ", and the model needs floats; ",
                      "dequantize it if it holds levels, and save it as float32");
    }
    Tensor tensor = Tensor::Uninitialized(variable.shape);
    const int64_t count = ElementCount(array.shape);
    array.Read(0, count, tensor.data());
    std::fill(tensor.begin() + count, tensor.end(), tensor[0]);
    const float* nan =
        std::find_if(tensor.begin(), tensor.end(), [](float x) { return std::isnan(x); });
    if (from_file && nan != tensor.end()) {
      return BadInput(name, " has a NaN at ",
                      ShapeText(Coordinates(variable.shape, nan - tensor.begin())),
                      "; use weights from before their training broke down");
    }
    const auto [earlier, is_new] = names_.emplace(variable.key, name);
    if (!is_new && !Identical(tensor.view(), weights_.at(variable.key).view())) {
      return BadInput(earlier->second, " and ", name, " differ, but both are the model's ",
                      variable.key, "; keep one of them, or do not tie or share the layers");
    }
    weights_[variable.key] = std::move(tensor);
    return absl::OkStatus();
  }

 private:
  template <typename Kind>
  bool IsOf(const Variable& variable) const {
    const auto owner = owners_.find(LayerOf(variable.key));
    return owner != owners_.end() && std::holds_alternative<Kind>(*owner->second);
  }

  TensorMap& weights_;
  std::map<std::string, const Op*, std::less<>> owners_;
  // By a variable's key: the name that it was given under.
  std::map<std::string, std::string> names_;
};

absl::Status ReadTableEntry(const Value& value, const Variables& variables, Giver& giver) {
  if (!variables.contains(value.key)) {
    Names known;
    for (const auto& entry : variables) known.push_back(entry.first);
    return value.Error("the model has no variable \"", value.key, "\"; ",
                       Suggestion(value.key, known));
  }
  const Variable& variable = *variables.at(value.key);
  QP_ASSIGN_OR_RETURN(const Array array, ReadArray(value));
  if (!array.shape.empty() && Squeezed(array.shape) != Squeezed(variable.shape) &&
      array.shape != Shape{ElementCount(variable.shape)}) {
    return value.Error(value.key, " is given as ", ShapeText(array.shape), "; give it as ",
                       ShapeText(variable.shape), ", or as one flat list");
  }
  const absl::Status given = giver.Give(variable, value.key, array, value.Is<std::string>());
  return given.ok() ? given : ArrayError(value, given.message());
}

// `table` has given the variables that the file must leave alone.
absl::Status ReadFile(const Value& place, bool partial, const Graph& graph,
                      const Variables& variables, const Giver& table, Scenario& into) {
  QP_ASSIGN_OR_RETURN(const std::filesystem::path path, place.AsPath());
  QP_ASSIGN_OR_RETURN(Arrays arrays, place.Locate(ReadSafetensors(path)));
  const std::string prefix = WrapperPrefix(arrays, variables);
  Giver giver(graph, into.model.weights);
  Names unknown;
  int64_t taken = 0;
  for (auto& [name, stored] : arrays) {
    const Array array = std::move(stored);
    const Variable* variable = Named(variables, name.substr(prefix.size()));
    if (variable == nullptr) {
      // PyTorch's batch norm counts its steps, and ours has no use for that.
      if (!name.ends_with("num_batches_tracked")) unknown.push_back(name);
      continue;
    }
    ++taken;
    if (table.Gave(*variable)) continue;
    if (array.shape != variable->shape &&
        (ElementCount(array.shape) != 1 || ElementCount(variable->shape) != 1)) {
      return place.Error(path.string(), " has ", name, " as ", ShapeText(array.shape),
                         ", and the model as ", ShapeText(variable->shape), "; change one of them");
    }
    QP_RETURN_IF_ERROR(
        place.Locate(At(path.string(), giver.Give(*variable, name, array, /*from_file=*/true))));
  }
  Names known;
  Names missing;
  for (const Variable& variable : graph.variables) {
    known.push_back(prefix + Dotted(variable.key));
    if (into.model.weights.contains(variable.key) || giver.FindsItself(variable)) continue;
    missing.push_back(Dotted(variable.key));
  }
  if (taken == 0 && unknown.empty()) return place.Error(path.string(), " has no weights in it");
  if (!unknown.empty() && (!partial || taken == 0)) {
    const std::string suggestion = Suggestion(unknown[0], known);
    return place.Error(path.string(), " has tensors that the model lacks: ", Listed(unknown), "; ",
                       suggestion.ends_with("?") ? suggestion + " Otherwise " : "",
                       "name the layers as the file does",
                       taken == 0 ? "" : ", or set partial_weights = true");
  }
  if (!missing.empty() && !partial) {
    return place.Error(path.string(), " lacks ", Listed(missing),
                       "; add them, or set partial_weights = true to draw them from the seed");
  }
  constexpr int64_t kMostInANote = 40;
  const auto note = [&](const char* what, const Names& names) {
    if (names.empty()) return;
    into.notes.push_back(absl::StrCat(path.filename().string(), what, Listed(names, kMostInANote)));
  };
  if (!prefix.empty()) note(" was read without the prefix on all its names: ", {prefix});
  note(" has tensors that the model lacks, which were passed over: ", unknown);
  note(" lacks variables, which were drawn from the seed: ", missing);
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadWeights(const Value& root, const Graph& graph, Scenario& into) {
  const Variables variables = VariablesByKey(into.model, graph);
  const Value table = root.Section("weights");
  if (!table.Is<Value::Table>()) return table.MustBe("a table");
  Giver giver(graph, into.model.weights);
  for (const Value& value : table.items)
    QP_RETURN_IF_ERROR(ReadTableEntry(value, variables, giver));

  const Value& model = *root.Find("model");
  bool partial = false;
  QP_RETURN_IF_ERROR(model.Read(kPartial, partial));
  if (const Value* file = model.Find("weights")) {
    return ReadFile(*file, partial, graph, VariablesByName(variables, graph), giver, into);
  }
  return partial ? model.Find(kPartial)->Error("there is no weights file; name one")
                 : absl::OkStatus();
}

}  // namespace qparity::scenario
