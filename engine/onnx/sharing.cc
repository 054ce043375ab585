#include "engine/onnx/sharing.h"

#include <algorithm>
#include <array>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "engine/core/text.h"
#include "qparity/model.h"

namespace qparity::onnx {
namespace {

using Identity = Origin::Identity;
using LayerOrigins = std::map<std::string, Origin>;

// What follows a layer's name in the keys of its variables.
constexpr std::array kVariables = {"/weight",
                                   "/bias",
                                   "/running_mean",
                                   "/running_var",
                                   ".weight_quant/scale",
                                   ".weight_quant/zero_point"};

bool SameValue(const TensorMap& weights, const std::string& a, const std::string& b) {
  if (!weights.contains(a) || !weights.contains(b))
    return weights.contains(a) == weights.contains(b);
  return Identical(weights.at(a).view(), weights.at(b).view());
}

// A key for maps, valid as long as the tensor.
std::pair<Shape, std::string_view> ValueOf(const Tensor& tensor) {
  return {tensor.shape(),
          {reinterpret_cast<const char*>(tensor.data()), tensor.size() * sizeof(float)}};
}

Tensor Turned(const Tensor& matrix) {
  const int64_t rows = matrix.shape()[0];
  const int64_t columns = matrix.shape()[1];
  Tensor turned = Tensor::Uninitialized({columns, rows});
  for (int64_t i = 0; i < matrix.size(); ++i) turned[i % columns * rows + i / columns] = matrix[i];
  return turned;
}

QuantizerSpec WeightQuantizer(const Layer& layer) {
  const auto found = layer.quantizers.find(Role::kWeight);
  return found == layer.quantizers.end() ? QuantizerSpec{} : found->second->spec();
}

// PyTorch's older exporter numbers the further calls of a module: "/cell/fc", then "/cell_1/fc_1".
bool IsFurtherCall(const std::string& first, const std::string& later) {
  const std::vector<std::string> a = absl::StrSplit(first, '/');
  const std::vector<std::string> b = absl::StrSplit(later, '/');
  const auto same = [](const std::string& name, const std::string& numbered) {
    return name == numbered ||
           (numbered.starts_with(name + "_") &&
            absl::c_all_of(numbered.substr(name.size() + 1), absl::ascii_isdigit));
  };
  return !first.empty() && std::equal(a.begin(), a.end(), b.begin(), b.end(), same);
}

class Sharer {
 public:
  Sharer(Model& model, VariableOrigins origins, Training& training)
      : model_(model), origins_(std::move(origins)), training_(training) {}

  void Run() {
    TraceCopies();
    for (Layer& layer : model_.layers) {
      if (!origins_.contains(layer.name)) continue;
      training_.MoveTo("layer " + Printable(layer.name));
      if (ShareAll(layer)) continue;
      for (const auto& [variable, origin] : origins_.at(layer.name))
        ShareOne(layer, variable, origin);
    }
    for (const Layer& layer : model_.layers) {
      if (!layer.tied_to.empty()) model_.weights.erase(Key(layer.name, "weight"));
      if (layer.shares.empty()) continue;
      for (const char* variable : kVariables) model_.weights.erase(layer.name + variable);
    }
  }

 private:
  const Tensor& WeightOf(const Layer& layer) const {
    return model_.weights.at(Key(layer.name, "weight"));
  }
  Origin& OriginOfWeight(const Layer& layer) { return origins_.at(layer.name).at("weight"); }

  // Where the exporter made a copy for each use, only equal values tell that it was one weight.
  void TraceCopies() {
    std::vector<const Layer*> layers;
    for (const Layer& layer : model_.layers) {
      const auto found = origins_.find(layer.name);
      if (found != origins_.end() && found->second.contains("weight")) layers.push_back(&layer);
    }
    const auto is_copy = [&](const Layer* layer) {
      return OriginOfWeight(*layer).identity == Identity::kCopied;
    };
    if (absl::c_none_of(layers, is_copy)) return;
    std::map<std::pair<Shape, std::string_view>, std::vector<const Layer*>> by_value;
    for (const Layer* layer : layers) {
      std::vector<const Layer*>& equals = by_value[ValueOf(WeightOf(*layer))];
      std::vector<const Layer*> suspects;
      for (const Layer* other : equals) {
        if (is_copy(layer) || is_copy(other)) suspects.push_back(other);
      }
      if (suspects.empty() || !Trace(*layer, suspects)) equals.push_back(layer);
    }
    for (const Layer* layer : layers) {
      if (!is_copy(layer) || WeightOf(*layer).shape().size() != 2) continue;
      const Tensor turned = Turned(WeightOf(*layer));
      const auto found = by_value.find(ValueOf(turned));
      if (found != by_value.end() && !Identical(turned.view(), WeightOf(*layer).view())) {
        RefuseEqual(*layer, *found->second.front());
      }
    }
  }

  // Says whether the layer is dealt with, and need not be compared with later ones.
  bool Trace(const Layer& layer, const std::vector<const Layer*>& equals) {
    LayerOrigins& own = origins_.at(layer.name);
    for (const Layer* other : equals) {
      const LayerOrigins& theirs = origins_.at(other->name);
      const bool biased = own.contains("bias") && theirs.contains("bias") &&
                          own.at("bias").identity == Identity::kExact;
      if (other->op.index() == layer.op.index() && own.size() == theirs.size() &&
          (biased ? own.at("bias").name == theirs.at("bias").name
                  : IsFurtherCall(theirs.at("weight").module, own.at("weight").module))) {
        own = theirs;
        return true;
      }
    }
    // With a batch norm folded in, a convolution's weight is its own.
    if (std::holds_alternative<ops::Conv2d>(layer.op) || WeightOf(layer).shape().size() < 2)
      return false;
    const Layer& first = *equals.front();
    const Tensor& weight = WeightOf(layer);
    if (std::holds_alternative<ops::Embedding>(first.op) &&
        std::adjacent_find(weight.begin(), weight.end(), std::not_equal_to()) != weight.end()) {
      own.at("weight") = OriginOfWeight(first);
      return true;
    }
    RefuseEqual(layer, first);
    return true;
  }

  void RefuseEqual(const Layer& layer, const Layer& other) {
    training_.MoveTo("layer " + Printable(layer.name));
    training_.Refuse(absl::StrCat("its weight equals that of ", Printable(other.name),
                                  ", and the file does not say whether they are tied; export with "
                                  "do_constant_folding=False"));
  }

  // Makes the layer a further call of an earlier one, if it has all the same variables.
  bool ShareAll(Layer& layer) {
    const LayerOrigins& own = origins_.at(layer.name);
    const auto is_merged = [](const auto& entry) {
      return entry.second.identity == Identity::kMerged;
    };
    if (own.size() < 2 || absl::c_all_of(own, is_merged)) return false;
    std::vector<std::string> names = {OpType(layer.op)};
    for (const auto& [variable, origin] : own) {
      names.insert(names.end(), {variable, origin.name, origin.norm, origin.part});
    }
    const Layer& first = *callers_.emplace(names, &layer).first->second;
    const auto is_same = [&](const char* variable) {
      return SameValue(model_.weights, first.name + variable, layer.name + variable);
    };
    if (&first == &layer || WeightQuantizer(first) != WeightQuantizer(layer) ||
        !absl::c_all_of(kVariables, is_same)) {
      return false;
    }
    layer.shares = first.name;
    return true;
  }

  void ShareOne(Layer& layer, const std::string& variable, const Origin& origin) {
    const std::string key = Key(layer.name, variable);
    const std::string& first =
        holders_.emplace(std::pair(origin.name, origin.norm), key).first->second;
    const std::string holder(LayerOf(first));
    if (holder == layer.name) return;
    const std::string both = absl::StrCat("its ", variable, " is ", Printable(origin.name),
                                          ", as is ", Printable(first));
    if (origin.identity == Identity::kMerged) {
      // Every model has equal new biases and norms.
      if (model_.weights.at(key).shape().size() < 2) return;
      training_.Refuse(
          absl::StrCat(both, ", but exporters merge such tensors of one value; ",
                       "store one for each layer, or export the model once it has trained"));
    } else if (variable == "weight" && NameOf(first) == "weight" &&
               origin.part == origins_.at(holder).at("weight").part &&
               SameValue(model_.weights, first, key)) {
      layer.tied_to = holder;
    } else {
      training_.Refuse(absl::StrCat(both,
                                    ", and layers can share only a whole weight in one layout, ",
                                    "or all their variables; store one for each layer"));
    }
  }

  Model& model_;
  VariableOrigins origins_;
  Training& training_;
  // The first layer with each op and set of origins, and the first variable with each origin.
  std::map<std::vector<std::string>, const Layer*> callers_;
  std::map<std::pair<std::string, std::string>, std::string> holders_;
};

}  // namespace

void ShareVariables(Model& model, VariableOrigins origins, Training& training) {
  Sharer(model, std::move(origins), training).Run();
}

void AttachQuantizers(Model& model, const std::set<std::string>& outputs) {
  std::map<std::string, int> readers;
  std::map<std::string, const Layer*> by_name;
  // By the first: the calls of a layer. They have one quantizer between them.
  std::map<std::string, std::vector<Layer*>> calls;
  for (Layer& layer : model.layers) {
    by_name[layer.name] = &layer;
    for (const std::string& input : layer.inputs) ++readers[input];
    if (std::holds_alternative<ops::Conv2d>(layer.op) ||
        std::holds_alternative<ops::Linear>(layer.op) ||
        std::holds_alternative<ops::ConvTranspose2d>(layer.op)) {
      calls[layer.shares.empty() ? layer.name : layer.shares].push_back(&layer);
    }
  }
  const auto own_pair = [&](const Layer* layer) -> QuantizerPtr {
    const std::string& name = layer->inputs[0];
    const std::string home = layer->name + ".input_quant";
    const auto pair = by_name.find(name);
    if (pair == by_name.end() || readers[name] > 1 || outputs.contains(name)) return nullptr;
    const auto* op = std::get_if<ops::Quantize>(&pair->second->op);
    return op == nullptr || (name != home && by_name.contains(home)) ? nullptr : op->quantizer;
  };
  std::set<std::string> attached;
  for (const auto& [owner, layers] : calls) {
    const QuantizerPtr quantizer = own_pair(layers[0]);
    const std::string first = layers[0]->inputs[0];
    const auto has_it = [&](const Layer* layer) {
      const QuantizerPtr own = own_pair(layer);
      return own != nullptr && own->spec() == quantizer->spec() &&
             SameValue(model.weights, Key(first, "scale"), Key(layer->inputs[0], "scale")) &&
             SameValue(model.weights, Key(first, "zero_point"),
                       Key(layer->inputs[0], "zero_point"));
    };
    if (quantizer == nullptr || !absl::c_all_of(layers, has_it)) continue;
    for (Layer* layer : layers) {
      const std::string name = layer->inputs[0];
      layer->quantizers[Role::kInput] = quantizer;
      layer->inputs = by_name.at(name)->inputs;
      for (const char* buffer : {"scale", "zero_point"}) {
        auto entry = model.weights.extract(Key(name, buffer));
        entry.key() = Key(owner + ".input_quant", buffer);
        model.weights.insert(std::move(entry));
      }
      attached.insert(name);
    }
  }
  std::erase_if(model.layers, [&](const Layer& layer) { return attached.contains(layer.name); });
}

}  // namespace qparity::onnx
