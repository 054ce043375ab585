#include "scenario/read_model.h"

#include <limits>
#include <utility>

#include "absl/strings/match.h"
#include "engine/core/text.h"
#include "qparity/model.h"
#include "qparity/rewrite.h"
#include "scenario/fit_data.h"
#include "scenario/read_layers.h"
#include "scenario/read_onnx_model.h"
#include "scenario/read_quantizers.h"
#include "scenario/read_weights.h"

namespace qparity::scenario {
namespace {

constexpr char kLoss[] = "loss";

ModelInput Batched(const char* name, Shape shape) {
  shape.insert(shape.begin(), kBatch);
  return {name, std::move(shape)};
}

absl::StatusOr<Graph> Build(const Model& model, const WrittenLayers& written, const Value& table) {
  absl::StatusOr<Graph> graph = BuildGraph(model);
  if (graph.ok()) return graph;
  const auto found = written.tables.find(LayerAtFault(graph.status()).value_or(""));
  return (found == written.tables.end() ? table : found->second).Locate(graph.status());
}

absl::StatusOr<std::string> ReadOutput(const Value& table, const WrittenLayers& written) {
  std::string name;
  QP_RETURN_IF_ERROR(table.Read("output", name));
  if (name.empty()) {
    // With a loss of the model's own, the prediction is what the first loss op is given.
    for (const Layer& layer : written.layers) {
      const bool is_loss = layer.name == kLoss ||
                           std::holds_alternative<ops::CrossEntropy>(layer.op) ||
                           std::holds_alternative<ops::MeanSquaredError>(layer.op);
      if (is_loss && !layer.inputs.empty()) return layer.inputs.front();
    }
    return written.layers.back().name;
  }
  Names known;
  for (const auto& entry : written.results) known.push_back(entry.first);
  if (written.results.contains(name)) return written.results.at(name);
  return table.Find("output")->Error("no layer is named \"", name, "\"; ", Suggestion(name, known));
}

// Gives the scenario's model its inputs, layers and output, from `layers` or from an ONNX file.
absl::StatusOr<WrittenLayers> ReadLayersInto(const Value& root, const Data& data, bool trains,
                                             Scenario& into) {
  const Value& table = *root.Find("model");
  Model& model = into.model;
  model.inputs = {Batched("input", data.train.input.shape),
                  Batched("target", data.train.target.shape)};
  WrittenLayers written;
  if (table.Find("onnx") != nullptr) {
    QP_ASSIGN_OR_RETURN(written, ReadOnnxModel(table, data.train.input.shape, trains, into));
  } else {
    for (const char* key : {"parameters", "buffers"}) {
      if (const Value* list = table.Find(key)) {
        return list->Error("it is for an ONNX file; set `trainable` on a layer instead");
      }
    }
    QP_ASSIGN_OR_RETURN(const Value* list, table.Require("layers", "[{ op = \"relu\" }]"));
    QP_ASSIGN_OR_RETURN(written, ReadLayers(*list, root.Section("blocks")));
  }
  model.layers = written.layers;
  if (model.output.empty() || table.Find("output") != nullptr) {
    QP_ASSIGN_OR_RETURN(model.output, ReadOutput(table, written));
  }
  return written;
}

// Appends the loss that [model] names, of the graph's output and the data's targets.
absl::Status AddLoss(const Value& root, const Graph& graph, Data& data, Model& model) {
  const Value& table = *root.Find("model");
  std::string type = ops::CrossEntropy::kType;
  QP_RETURN_IF_ERROR(
      table.Read(kLoss, type, {ops::CrossEntropy::kType, ops::MeanSquaredError::kType}));
  const bool classifies = type == ops::CrossEntropy::kType;
  QP_ASSIGN_OR_RETURN(const ShapeMap shapes,
                      table.Locate(InferShapes(graph, InputShapes(graph, 2))));
  const Shape& output = shapes.at(graph.output);
  if (output.size() >= (classifies ? 2 : 1)) {
    const Shape wanted(output.begin() + 1, output.end() - (classifies ? 1 : 0));
    const Shape scores(output.begin() + 1, output.end());
    const Value& source = *root.Find("data");
    if (classifies) QP_RETURN_IF_ERROR(TakeOneHot(source, scores, data));
    if (Squeezed(wanted) != Squeezed(data.train.target.shape)) {
      return table.Section(kLoss).Error(
          "for one example ", model.output, " gives ", ShapeText(scores), ", so ", type,
          " needs a target of ", ShapeText(wanted), ", but the data's is ",
          ShapeText(data.train.target.shape),
          "; change the last layers (is a flatten missing?), the targets or the loss");
    }
    data.train.target.shape = data.test.target.shape = wanted;
    model.inputs.back() = Batched("target", wanted);
    if (classifies) QP_RETURN_IF_ERROR(CheckLabels(source, output.back(), data));
  }
  QP_ASSIGN_OR_RETURN(Op op, MakeOp(type, {}));
  model.layers.push_back({.name = kLoss, .op = std::move(op), .inputs = {model.output, "target"}});
  return absl::OkStatus();
}

absl::Status CheckBatchSize(const Graph& graph, int64_t size, const WrittenLayers& written,
                            const Value& table) {
  const absl::Status status = InferShapes(graph, InputShapes(graph, size)).status();
  if (status.ok()) return status;
  const Value* place = &table;
  for (const auto& [name, layer] : written.tables) {
    if (absl::StartsWith(status.message(), absl::StrCat("layer ", name, ":"))) place = &layer;
  }
  return place->Error("with a batch of ", size, ", ", status.message());
}

absl::Status ReadHook(const Value& table, Model& model) {
  if (!table.Is<Value::Table>()) return table.MustBe("[[hook]] tables");
  std::string layer;
  std::string when = WhenName(When::kPost);
  std::string kind = Hook::kWatch;
  int64_t input = 1;
  QP_RETURN_IF_ERROR(table.Require("layer", "\"conv1\"").status());
  QP_RETURN_IF_ERROR(table.Read("layer", layer));
  QP_RETURN_IF_ERROR(table.Read("when", when, {WhenName(When::kPre), WhenName(When::kPost)}));
  QP_RETURN_IF_ERROR(table.Read("kind", kind, HookKinds()));
  QP_RETURN_IF_ERROR(table.Read("input", input, 1, std::numeric_limits<int>::max()));
  LayerHook hook{.when = when == WhenName(When::kPre) ? When::kPre : When::kPost,
                 .name = kind,
                 .port = static_cast<int>(input - 1)};
  QP_RETURN_IF_ERROR(table.Read("name", hook.name));
  const Names own = {"layer", "when", "kind", "input", "name"};
  Names known = own;
  QP_ASSIGN_OR_RETURN(const HookPtr plain, MakeHook(kind));
  for (const auto& setting : plain->settings) known.push_back(setting.first);
  QP_RETURN_IF_ERROR(table.CheckKeys(known));
  QP_ASSIGN_OR_RETURN(const Settings settings, table.SettingsExcept(own));
  QP_ASSIGN_OR_RETURN(hook.hook, table.Locate(MakeHook(kind, settings)));
  return table.Locate(AddHook(model, layer, std::move(hook))).status();
}

// Adds the hooks to a float model, and fuses it if [model] says so.
absl::Status HookAndFuse(const Value& root, const WrittenLayers& written, Scenario& into) {
  const Value& table = *root.Find("model");
  const Value* hooks = root.Find("hook");
  bool fuse = false;
  QP_RETURN_IF_ERROR(table.Read("fuse", fuse));
  if (hooks == nullptr && !fuse) return absl::OkStatus();
  QP_RETURN_IF_ERROR(Build(into.model, written, table).status());
  if (hooks != nullptr) {
    for (const Value* hook : hooks->AsList()) QP_RETURN_IF_ERROR(ReadHook(*hook, into.model));
  }
  if (!fuse) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(FusedModel fused, Fuse(std::move(into.model), FuseFor::kTraining));
  into.model = std::move(fused.model);
  into.fusions = std::move(fused.decisions);
  return absl::OkStatus();
}

void MoveQuantizerState(const Layer& layer, TensorMap& from, TensorMap& to) {
  for (const auto& entry : layer.quantizers) {
    const std::string home = absl::StrCat(layer.name, ".", RoleName(entry.first), "_quant/");
    auto next = from.lower_bound(home);
    while (next != from.end() && next->first.starts_with(home)) to.insert(from.extract(next++));
  }
}

// Takes the layers' own quantizers off the model, and gives a function that puts them back and
// applies the rules.
Preparation DeferQuantizers(const Value& root, std::optional<int64_t> bits, Model& model) {
  std::map<std::string, std::map<Role, QuantizerPtr>> own;
  // An imported model's quantizers come with their scales.
  TensorMap scales;
  for (Layer& layer : model.layers) {
    MoveQuantizerState(layer, model.weights, scales);
    own[layer.name] = std::exchange(layer.quantizers, {});
  }
  Value rules{.file = root.file};
  for (const char* key : {"quantize", "exclude"}) {
    if (const Value* found = root.Find(key)) rules.items.push_back(*found);
  }
  return [own = std::move(own), scales = std::move(scales), rules = std::move(rules),
          bits](Model plain) {
    for (Layer& layer : plain.layers) {
      if (own.contains(layer.name)) layer.quantizers = own.at(layer.name);
    }
    absl::StatusOr<PreparedModel> prepared = Quantized(std::move(plain), rules, bits);
    if (!prepared.ok()) return prepared;
    TensorMap left = scales;
    for (const Layer& layer : prepared->model.layers) {
      MoveQuantizerState(layer, left, prepared->model.weights);
    }
    return prepared;
  };
}

}  // namespace

absl::Status ReadModel(const Value& root, Data& data, const std::vector<int64_t>& batch_sizes,
                       bool trains, Scenario& into) {
  const Value& table = *root.Find("model");
  QP_RETURN_IF_ERROR(table.CheckKeys({"layers", "onnx", "parameters", "buffers", "weights",
                                      "partial_weights", "output", kLoss, "fuse"}));
  Model& model = into.model;
  QP_ASSIGN_OR_RETURN(const WrittenLayers written, ReadLayersInto(root, data, trains, into));
  if (std::optional<std::string> note = ChannelsLastNote(model, data.train.input.shape)) {
    into.notes.push_back(*std::move(note));
  }
  into.prepare = DeferQuantizers(root, into.overrides.bits, model);
  QP_RETURN_IF_ERROR(HookAndFuse(root, written, into));
  if (root.Find("stage") == nullptr) {
    QP_ASSIGN_OR_RETURN(PreparedModel prepared, into.prepare(std::move(model)));
    model = std::move(prepared.model);
    into.decisions = std::move(prepared.decisions);
  }

  if (!written.tables.contains(kLoss)) {
    QP_ASSIGN_OR_RETURN(const Graph forward, Build(model, written, table));
    QP_RETURN_IF_ERROR(AddLoss(root, forward, data, model));
  } else if (const Value* loss = table.Find(kLoss)) {
    return loss->Error("a layer is named \"loss\" already; remove this key, or rename the layer");
  }
  model.loss = kLoss;
  QP_ASSIGN_OR_RETURN(const Graph graph, Build(model, written, table));
  for (const int64_t size : batch_sizes) {
    QP_RETURN_IF_ERROR(CheckBatchSize(graph, size, written, table));
  }
  return ReadWeights(root, graph, into);
}

}  // namespace qparity::scenario
