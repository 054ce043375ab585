#include "harness/reduce/edits.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "qparity/core.h"
#include "qparity/static.h"

namespace qparity::reduce {
namespace {

// The layer that a node is, or is a part of.
size_t LayerAt(const Model& model, const std::string& node) {
  size_t found = model.layers.size() - 1;
  size_t longest = 0;
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const std::string& name = model.layers[i].name;
    if (name.size() > longest && (node == name || node.starts_with(name + "."))) {
      found = i;
      longest = name.size();
    }
  }
  return found;
}

// Ends the model with layer `last`, and a loss that gives each of its outputs a gradient.
void CutAfter(size_t last, Case& edited) {
  Model& model = edited.model;
  if (model.layers[last].name == model.loss) return;
  model.layers.resize(last + 1);
  model.output = model.layers.back().name;
  model.layers.push_back({model.loss, ops::MeanSquaredError{}, {model.output, "target"}});
  constexpr int64_t kTargets = 61;
  const RandomStream stream(edited.seed, "reduce/target");
  Tensor targets({kTargets});
  for (int64_t i = 0; i < kTargets; ++i) targets[i] = std::round(10 * stream.Normal(i)) / 10;
  for (Step& step : edited.steps) step.batch[InputKey("target")] = targets;
}

// Starts the model with layer `first`, on the values that it was given.
void CutBefore(size_t first, const FailingCase& failing, Case& edited) {
  Model upstream = failing.found_in.model;
  if (upstream.layers[first].inputs.empty()) return;
  upstream.output = upstream.layers[first].inputs[0];
  const std::string key = BuildGraph(upstream).value_or(Graph{}).output;
  for (size_t step = 0; step < edited.steps.size(); ++step) {
    const auto given = failing.outputs[step].find(key);
    if (given == failing.outputs[step].end()) continue;
    edited.steps[step].batch[InputKey("input")] = given->second;
  }
  for (size_t i = 0; i < first; ++i) RemoveLayer(edited.model, 0);
}

// Only a value that depends on a parameter has a gradient. This layer has two, and as it starts
// it changes no value.
void AddGradientSource(Model& model) {
  const std::string name = "upstream";
  for (Layer& layer : model.layers) absl::c_replace(layer.inputs, std::string("input"), name);
  model.layers.insert(
      model.layers.begin(),
      {.name = name, .op = ops::BatchNorm{.eps = 1e-9}, .inputs = {"input"}, .mode = Mode::kEval});
}

// Keeps a few layers around the finding's.
std::vector<Edit> Windows(const FailingCase& failing) {
  const size_t count = failing.found_in.model.layers.size();
  const size_t at = LayerAt(failing.found_in.model, failing.layer);
  std::vector<Edit> edits;
  const auto add = [&](size_t before, size_t after, bool with_source) {
    edits.push_back({[=, &failing](Case& edited) {
      CutAfter(std::min(at + after, count - 1), edited);
      CutBefore(at - std::min(before, at), failing, edited);
      if (with_source) AddGradientSource(edited.model);
    }});
  };
  add(0, 0, false);
  for (size_t reach = 1; reach < 2 * count; reach *= 2) {
    add(reach, 0, false);
    add(reach / 2, reach / 2, true);
    add(0, reach, false);
    add(reach, reach, false);
  }
  return edits;
}

std::vector<Edit> FewerLayers(const FailingCase& failing) {
  std::vector<Edit> edits;
  const size_t count = failing.found_in.model.layers.size() - 1;
  for (const Layer& call : failing.found_in.model.layers) {
    if (call.shares.empty()) continue;
    edits.push_back({[owner = call.shares](Case& edited) {
      for (size_t i = edited.model.layers.size(); i-- > 0;) {
        const Layer& layer = edited.model.layers[i];
        if (layer.name == owner || layer.shares == owner) RemoveLayer(edited.model, i);
      }
    }});
  }
  // Two at a time too, as one may undo the other's change of shape.
  for (const size_t run : {size_t{1}, size_t{2}}) {
    for (size_t first = 0; first + run <= count && run < count; ++first) {
      edits.push_back({[=](Case& edited) {
        for (size_t i = 0; i < run; ++i) RemoveLayer(edited.model, first);
      }});
    }
  }
  return edits;
}

std::vector<Edit> FewerSteps(const FailingCase& failing) {
  std::vector<Edit> edits;
  const int64_t count = std::ssize(failing.found_in.steps);
  for (int64_t run = count / 2; run > 0; run /= 2) {
    for (int64_t first = 0; first + run <= count; first += run) {
      edits.push_back({[=](Case& edited) {
        edited.steps.erase(edited.steps.begin() + first, edited.steps.begin() + first + run);
      }});
    }
  }
  return edits;
}

// Changes a layer's attributes or quantizers, and those of its further calls.
Edit OfLayer(const Layer& layer, const std::function<void(Layer&)>& change,
             Keep keep = Keep::kFirst) {
  return {[&layer, change](Case& edited) {
            for (Layer& each : edited.model.layers) {
              if (each.name == layer.name || each.shares == layer.name) change(each);
            }
          },
          keep};
}

// Quantizers, hooks and fusion.
std::vector<Edit> FewerParts(const FailingCase& failing) {
  std::vector<Edit> edits = {{[](Case& edited) {
    for (Layer& layer : edited.model.layers) layer.fusion = Fusion::kNone;
  }}};
  for (const Layer& layer : failing.found_in.model.layers) {
    for (const LayerHook& hook : layer.hooks) {
      edits.push_back(OfLayer(layer, [&hook](Layer& call) {
        std::erase_if(call.hooks, [&](const LayerHook& each) {
          return each.name == hook.name && each.when == hook.when;
        });
      }));
    }
    for (const auto& each : layer.quantizers) {
      const Role role = each.first;
      edits.push_back(OfLayer(layer, [role](Layer& call) { call.quantizers.erase(role); }));
    }
  }
  return edits;
}

std::vector<Edit> FewerPasses(const FailingCase& /*failing*/) {
  std::vector<Edit> edits = {{[](Case& edited) { edited.compiled.disabled_passes = {"all"}; }}};
  for (const std::string& pass : compiled::PassNames()) {
    edits.push_back({[pass](Case& edited) { edited.compiled.disabled_passes.push_back(pass); }});
  }
  return edits;
}

std::set<int64_t> SmallerSizes(int64_t size) {
  if (size <= 1) return {};
  return {1, std::min<int64_t>(2, size - 1), (size + 1) / 2, size - 1};
}

// Whether an attribute is a size, or a list of them.
bool IsSize(const std::string& name) {
  static const std::set<std::string> sizes = {"count",        "groups", "kernel", "out_channels",
                                              "out_features", "shape",  "size"};
  return sizes.contains(name);
}

std::vector<Setting> SmallerSettings(const std::string& name, const Setting& setting) {
  std::vector<Setting> smaller;
  if (name == "bias") smaller.emplace_back(false);
  if (!IsSize(name)) return smaller;
  if (const auto* number = std::get_if<int64_t>(&setting)) {
    for (const int64_t size : SmallerSizes(*number)) smaller.emplace_back(size);
  } else if (const auto* list = std::get_if<std::vector<int64_t>>(&setting)) {
    for (size_t axis = 0; axis < list->size(); ++axis) {
      for (const int64_t size : SmallerSizes((*list)[axis])) {
        std::get<std::vector<int64_t>>(smaller.emplace_back(*list))[axis] = size;
      }
    }
  }
  return smaller;
}

void AddOpEdit(const Layer& layer, const Settings& settings, Keep keep, std::vector<Edit>& edits) {
  const absl::StatusOr<Op> op = MakeOp(OpType(layer.op), settings);
  if (op.ok())
    edits.push_back(OfLayer(
        layer, [op](Layer& call) { call.op = *op; }, keep));
}

// Sizes that are equal may have to stay so, as in a layer that is called on its own output.
void ReplaceSize(int64_t from, int64_t to, Keep keep, Case& edited) {
  Tensor& batch = edited.steps.back().batch.at(InputKey("input"));
  Shape shape = batch.shape();
  std::replace(shape.begin() + 1, shape.end(), from, to);
  batch = Resized(batch, shape, keep);
  for (Layer& layer : edited.model.layers) {
    Settings settings = OpSettings(layer.op);
    for (auto& [name, setting] : settings) {
      if (IsSize(name) && setting == Setting(from)) setting = to;
    }
    layer.op = MakeOp(OpType(layer.op), settings).value_or(layer.op);
  }
}

std::vector<Edit> FewerElements(const FailingCase& failing) {
  std::vector<Edit> edits;
  const Shape& input = failing.found_in.steps.back().batch.at(InputKey("input")).shape();
  for (size_t axis = 0; axis < input.size(); ++axis) {
    for (const int64_t size : SmallerSizes(input[axis])) {
      Shape shape = input;
      shape[axis] = size;
      for (const Keep keep : {Keep::kFirst, Keep::kLast}) {
        const auto cut = [=](Case& edited) {
          Tensor& batch = edited.steps.back().batch.at(InputKey("input"));
          batch = Resized(batch, shape, keep);
        };
        edits.push_back({cut, keep});
        const auto cut_all = [=, from = input[axis]](Case& edited) {
          ReplaceSize(from, size, keep, edited);
        };
        if (axis > 0) edits.push_back({cut_all, keep});
      }
    }
  }
  for (const Layer& layer : failing.found_in.model.layers) {
    for (const auto& [name, setting] : OpSettings(layer.op)) {
      for (const Setting& smaller : SmallerSettings(name, setting)) {
        Settings settings = OpSettings(layer.op);
        settings[name] = smaller;
        for (const Keep keep : {Keep::kFirst, Keep::kLast}) AddOpEdit(layer, settings, keep, edits);
      }
    }
  }
  return edits;
}

// Puts back one default at a time.
std::vector<Edit> FewerSettings(const FailingCase& failing) {
  const Case& found_in = failing.found_in;
  std::vector<Edit> edits = {
      {[](Case& edited) { edited.fault.clear(); }},
      {[](Case& edited) { edited.rules = {}; }},
      {[](Case& edited) { edited.seed = 0; }},
      {[](Case& edited) { edited.optimizer = Sgd{}; }},
      {[](Case& edited) { edited.eager = {}; }},
      {[](Case& edited) {
        edited.compiled = {.disabled_passes = edited.compiled.disabled_passes};
      }}};
  const auto each_left_out = [](const Settings& settings, const auto& add) {
    for (const auto& each : settings) {
      Settings fewer = settings;
      fewer.erase(each.first);
      add(fewer);
    }
  };
  each_left_out(OptimizerSettings(found_in.optimizer), [&](const Settings& fewer) {
    const absl::StatusOr<Optimizer> made = MakeOptimizer(OptimizerType(found_in.optimizer), fewer);
    if (made.ok()) edits.push_back({[made](Case& edited) { edited.optimizer = *made; }});
  });
  for (const Layer& layer : found_in.model.layers) {
    each_left_out(OpSettings(layer.op),
                  [&](const Settings& fewer) { AddOpEdit(layer, fewer, Keep::kFirst, edits); });
    for (const auto& each : layer.quantizers) {
      const QuantizerSpec spec = each.second->spec();
      each_left_out(spec.settings, [&, role = each.first](const Settings& fewer) {
        const absl::StatusOr<QuantizerPtr> made = MakeQuantizer({spec.kind, fewer});
        if (!made.ok()) return;
        edits.push_back(OfLayer(layer, [=](Layer& call) { call.quantizers[role] = *made; }));
      });
    }
  }
  const Graph graph = BuildGraph(found_in.model).value_or(Graph{});
  for (const Variable& variable : graph.variables) {
    if (variable.kind != Variable::Kind::kBuffer) continue;
    edits.push_back({[key = variable.key](Case& edited) { edited.model.weights.erase(key); }});
  }
  return edits;
}

void Round(Tensor& tensor, int digits) {
  for (float& value : tensor) {
    float rounded = 0;
    if (absl::SimpleAtof(absl::StrFormat("%.*g", digits, value), &rounded)) value = rounded;
  }
}

std::vector<Edit> FewerDigits(const FailingCase& failing) {
  std::vector<Edit> edits;
  for (const int digits : {1, 2, 4}) {
    for (const auto& each : failing.found_in.model.weights) {
      edits.push_back({[digits, key = each.first](Case& edited) {
        Round(edited.model.weights.at(key), digits);
      }});
    }
    for (const char* name : {"input", "target"}) {
      edits.push_back({[=](Case& edited) {
        for (Step& step : edited.steps) Round(step.batch.at(InputKey(name)), digits);
      }});
    }
  }
  return edits;
}

}  // namespace

std::vector<EditKind> EditKinds() {
  return {Windows,     FewerSteps,    FewerLayers,   FewerParts,
          FewerPasses, FewerElements, FewerSettings, FewerDigits};
}

}  // namespace qparity::reduce
