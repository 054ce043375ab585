#include "harness/export_check.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "compare/judge/pair/engine_pair.h"
#include "compare/judge/verdict/mismatch.h"
#include "compare/oracles/referee/ops.h"
#include "qparity/core.h"
#include "qparity/onnx.h"

namespace qparity {
namespace {

using referee::Array;
using referee::kEpsilon;

constexpr int kModel = 0;
constexpr int kFile = 1;

bool IsQuantizer(const Node& node) { return std::holds_alternative<ops::Quantize>(node.op); }

// The export works these out once, and stores the result as the weight.
bool PreparesWeight(const Node& node) {
  if (IsQuantizer(node)) return std::get<ops::Quantize>(node.op).role == Role::kWeight;
  const auto* fold = std::get_if<ops::FoldNorm>(&node.op);
  return fold != nullptr && !fold->undo;
}

// The nodes that the output needs, other than those that prepare a weight, in order.
std::vector<const Node*> ExportedLayers(const Graph& graph) {
  std::set<std::string> needed = {graph.output};
  std::vector<const Node*> layers;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!needed.contains(node->output()) || PreparesWeight(*node)) continue;
    needed.insert(node->inputs.begin(), node->inputs.end());
    layers.push_back(&*node);
  }
  std::reverse(layers.begin(), layers.end());
  return layers;
}

std::map<std::string, const Node*> NodesByOutput(const Graph& graph) {
  std::map<std::string, const Node*> nodes;
  for (const Node& node : graph.nodes) nodes[node.output()] = &node;
  return nodes;
}

// What a node read under this key.
const Tensor& Operand(const StepRecord& record, const std::string& key) {
  const Tensor* variable = record.Find(BeforeKey(key));
  return variable != nullptr ? *variable : *record.Used(key);
}

referee::Operands OperandsOf(const Node& node, const StepRecord& record) {
  referee::Operands operands{.context = record.context};
  for (const std::string& key : node.inputs) operands.inputs.emplace_back(Operand(record, key));
  for (size_t i = 0; i < node.buffers.size(); ++i) {
    operands.buffers.emplace_back(*record.Used(node.BufferRecord(i)));
  }
  return operands;
}

// One tensor of the model, and the file's for it.
struct Twins {
  Both<std::string> keys;
  // The nodes that give them. A variable has none.
  Both<const Node*> nodes;
};

class ExportCheck {
 public:
  ExportCheck(const Graph& graph, const EngineFactory& factory, Verdict& verdict)
      : graph_(graph), factory_(factory), verdict_(verdict) {}

  // An error is the model's. What is wrong with the file goes into the verdict.
  absl::Status Run(onnx::File file, const Steps& steps) {
    const absl::Status imported = Import(std::move(file));
    if (!imported.ok())
      verdict_.reason = absl::StrCat("the file cannot be imported: ", imported.message());
    while (verdict_.steps < steps.count && IsOpen()) {
      const Step step = steps.at(verdict_.steps);
      if (verdict_.steps == 0) QP_RETURN_IF_ERROR(At("model", FreezeObservers(step)));
      QP_ASSIGN_OR_RETURN(const std::optional<StepRecord> record, Compare(step, {}));
      if (verdict_.steps == 0 && record) QP_RETURN_IF_ERROR(Probe(step, *record));
      if (verdict_.first) verdict_.first->step = verdict_.steps;
      ++verdict_.steps;
    }
    return absl::OkStatus();
  }

 private:
  bool IsOpen() const { return !verdict_.first && verdict_.reason.empty(); }

  // The file's tensors have the names of the model's keys. Each becomes an output, to find its
  // layer.
  absl::Status Import(onnx::File file) {
    const std::vector<const Node*> layers = ExportedLayers(graph_);
    std::set<std::string> given;
    for (const onnx::Node& node : file.nodes)
      given.insert(node.outputs.begin(), node.outputs.end());
    if (file.outputs.size() != 1) return BadInput("it must have one output");
    const onnx::Port output = file.outputs[0];
    file.outputs.clear();
    for (const Node* layer : layers) {
      file.outputs.push_back(layer->output() == graph_.output ? output
                                                              : onnx::Port{layer->output()});
      if (given.contains(file.outputs.back().name)) continue;
      verdict_.first = Finding{.kind = Finding::Kind::kMissing,
                               .mode = Mode::kEval,
                               .layer = layer->name,
                               .tensor = layer->output(),
                               .detail = "no node of the file gives it"};
      return absl::OkStatus();
    }
    const std::vector<onnx::Port> inputs = file.inputs;
    QP_ASSIGN_OR_RETURN(const onnx::ImportedModel imported,
                        onnx::ImportWithOutputs(std::move(file), {.trains = false}));
    QP_ASSIGN_OR_RETURN(imported_, BuildGraph(imported.model));
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs_[InputKey(inputs[i].name)] = InputKey(imported_.inputs[i].name);
    }
    const Both<std::map<std::string, const Node*>> makers = {NodesByOutput(graph_),
                                                             NodesByOutput(imported_)};
    const auto add = [&](const std::string& own, const std::string& theirs) {
      Twins& twins = twins_.emplace_back(Twins{{own, theirs}, {nullptr, nullptr}});
      for (const int side : {kModel, kFile}) {
        const auto maker = makers[side].find(twins.keys[side]);
        if (maker != makers[side].end()) twins.nodes[side] = maker->second;
      }
    };
    for (size_t i = 0; i < layers.size(); ++i) {
      const Node& own = *layers[i];
      const auto found = makers[kFile].find(OutputKey(imported.outputs[i]));
      if (found == makers[kFile].end()) return BadInput(own.output(), " is just its input there");
      const Node& theirs = *found->second;
      // The data need not reach each element of a weight, so those are compared as well.
      if (own.op.index() == theirs.op.index() && !IsQuantizer(own)) {
        for (size_t port = own.data_inputs;
             port < std::min(own.inputs.size(), theirs.inputs.size()); ++port) {
          add(own.inputs[port], theirs.inputs[port]);
        }
        for (size_t index = 0; index < std::min(own.buffers.size(), theirs.buffers.size());
             ++index) {
          add(own.buffers[index], theirs.buffers[index]);
        }
      }
      add(own.output(), theirs.output());
    }
    return absl::OkStatus();
  }

  // Each step starts from the start values. `adopted` takes the place of the side's own tensors.
  absl::StatusOr<StepRecord> Record(int side, Step step, const StepRecord& adopted) {
    step.context.mode = Mode::kEval;
    for (auto& [key, tensor] : step.batch) {
      if (const Tensor* other = adopted.Find(key)) tensor = *other;
    }
    if (engines_[side] == nullptr) {
      QP_ASSIGN_OR_RETURN(engines_[side],
                          factory_(side == kModel ? graph_ : imported_, step.context.seed));
      starts_[side] = engines_[side]->ExportState();
    }
    if (!engines_[side]->Elided(Mode::kEval).empty()) {
      return BadInput("an export is checked on every tensor; use an engine that elides none");
    }
    QP_RETURN_IF_ERROR(engines_[side]->ImportState(starts_[side]));
    return RecordStep(*engines_[side], step, &adopted);
  }

  // The export has frozen each observer: an activation's as it stands, and a weight's after one
  // look, however often its layer is called. The model's are held there too.
  absl::Status FreezeObservers(const Step& step) {
    QP_ASSIGN_OR_RETURN(const StepRecord record, Record(kModel, step, {}));
    for (const Node& node : graph_.nodes) {
      for (size_t i = 0; IsQuantizer(node) && i < node.buffers.size(); ++i) {
        const std::string& key = node.buffers[i];
        frozen_.tensors[node.BufferRecord(i)] =
            record.tensors.at(PreparesWeight(node) ? key : BeforeKey(key));
      }
    }
    return absl::OkStatus();
  }

  // `built` replaces the inputs of quantizers. Gives the model's record, unless the verdict is in.
  absl::StatusOr<std::optional<StepRecord>> Compare(const Step& step, TensorMap built) {
    const bool probe = !built.empty();
    StepRecord adopted = frozen_;
    adopted.tensors.merge(built);
    Both<StepRecord> records;
    QP_ASSIGN_OR_RETURN(records[kModel], At("model", Record(kModel, step, adopted)));
    absl::StatusOr<StepRecord> followed = Follow(step, records[kModel]);
    if (!followed.ok()) {
      verdict_.reason = absl::StrCat("the file cannot be run: ", followed.status().message());
      return std::nullopt;
    }
    records[kFile] = *std::move(followed);
    for (const Twins& twins : twins_) {
      if (probe && !IsProbed(twins)) continue;
      verdict_.first = Judge(twins, records);
      if (!verdict_.first) continue;
      verdict_.first->probe = probe;
      return std::nullopt;
    }
    if (!probe) Review(records[kModel]);
    return IsOpen() ? std::optional(std::move(records[kModel])) : std::nullopt;
  }

  absl::StatusOr<StepRecord> Follow(const Step& step, const StepRecord& model) {
    Step theirs = {step.context};
    for (const auto& [own, key] : inputs_) {
      const Tensor* input = model.Find(own);
      if (input == nullptr) return BadInput("the model has no input ", NameOf(own));
      theirs.batch[key] = input->Share();
    }
    StepRecord adopted;
    for (const Twins& twins : twins_) {
      if (twins.nodes[kFile] == nullptr) continue;
      adopted.tensors[twins.keys[kFile]] = Operand(model, twins.keys[kModel]).Share();
    }
    return Record(kFile, std::move(theirs), adopted);
  }

  // Says what the agreement of a step leaves open.
  void Review(const StepRecord& model) {
    const Tensor& output = *model.Find(graph_.output);
    if (std::none_of(output.begin(), output.end(),
                     [](float value) { return std::isfinite(value); })) {
      verdict_.reason =
          "the model's output is not finite, so the file was not tested; fix its training";
    }
    for (const Twins& twins : twins_) {
      if (!IsProbed(twins)) continue;
      const Node& node = *twins.nodes[kModel];
      for (size_t i = 0; i < node.buffers.size(); ++i) {
        if (NameOf(node.buffers[i]) != "scale" ||
            model.Find(AdoptedKey(node.BufferRecord(i))) == nullptr)
          continue;
        verdict_.Note(
            "some of the model's scales follow the data in eval steps; the file has them "
            "frozen, and so had the model for this check");
      }
    }
  }

  static bool IsProbed(const Twins& twins) {
    const Node* node = twins.nodes[kModel];
    return node != nullptr && IsQuantizer(*node) && !PreparesWeight(*node);
  }

  // The data may never reach the ends of a quantizer's range.
  absl::Status Probe(const Step& step, const StepRecord& model) {
    std::map<std::string, double> reaches;
    for (const Twins& twins : twins_) {
      if (!IsProbed(twins)) continue;
      const Node& node = *twins.nodes[kModel];
      const auto inside = referee::Inside(node, OperandsOf(node, model));
      if (!inside.ok() || !inside->active) continue;
      double& reach = reaches[node.inputs[0]];
      for (int64_t i = 0; i < inside->spacing.size(); ++i) {
        const double span = (inside->highest[i] - inside->lowest[i] + 1) * inside->spacing[i];
        reach = std::max(reach, std::abs(inside->output.value[i]) + 2 * span);
      }
    }
    for (const double sign : {-1, 1}) {
      TensorMap built;
      for (const auto& [key, reach] : reaches) {
        built[key] = Tensor(Operand(model, key).shape(), static_cast<float>(sign * reach));
      }
      if (!built.empty() && IsOpen()) QP_RETURN_IF_ERROR(Compare(step, std::move(built)).status());
    }
    return absl::OkStatus();
  }

  std::optional<Finding> Judge(const Twins& twins, const Both<StepRecord>& records) {
    Both<const Tensor*> values;
    for (const int side : {kModel, kFile}) {
      const std::string& key = twins.keys[side];
      values[side] = records[side].Find(twins.nodes[side] != nullptr ? key : BeforeKey(key));
    }
    const Entry entry = {twins.keys[kModel], std::string(LayerOf(twins.keys[kModel])),
                         twins.nodes[kModel] != nullptr ? Phase::kForward : Phase::kStart};
    const StepContext& context = records[kModel].context;
    const Tensor* a = values[kModel];
    const Tensor* b = values[kFile];
    ++verdict_.compared;
    if (auto finding = LayoutFinding(context, entry, verdict_.sides,
                                     {a ? &a->shape() : nullptr, b ? &b->shape() : nullptr})) {
      return finding;
    }
    if (Identical(a->view(), b->view())) return std::nullopt;
    const Array bound = Bound(twins, records, *b);
    const auto mismatch = FindMismatch(*a, *b, [&](int64_t i) { return bound[i]; });
    if (!mismatch) return std::nullopt;
    return ValueFinding(context, entry, a->shape(), *mismatch);
  }

  Array Bound(const Twins& twins, const Both<StepRecord>& records, const Tensor& theirs) {
    Array bound(theirs.shape());
    const Node* node = twins.nodes[kModel];
    if (node == nullptr) return bound;
    const referee::Operands operands = OperandsOf(*node, records[kModel]);
    if (!IsQuantizer(*node)) {
      // The file may take a few more roundings, as where it multiplies by a reciprocal.
      const absl::StatusOr<referee::Expected> expected = referee::Forward(*node, operands);
      for (int64_t i = 0; expected.ok() && i < bound.size(); ++i) bound[i] = 2 * expected->bound[i];
      return bound;
    }
    const auto inside = referee::Inside(*node, operands);
    for (int64_t i = 0; inside.ok() && inside->active && i < bound.size(); ++i) {
      // Each formula rounds up to four times on its way to the axis of levels, or from it.
      const double value = inside->output.value[i];
      const double spacing = inside->spacing[i];
      bound[i] =
          4 * kEpsilon * ((inside->highest[i] - inside->lowest[i]) * spacing + std::abs(value));
      // The file holds a weight's levels, so it has no ties to break.
      const double position = inside->position[i];
      if (PreparesWeight(*node) || position < inside->lowest[i] || position > inside->highest[i] ||
          std::abs(position - std::floor(position) - 0.5) * spacing > bound[i]) {
        continue;
      }
      bound[i] += spacing;
      if (std::abs(value - theirs[i]) > spacing / 2) ++verdict_.near_ties;
    }
    return bound;
  }

  const Graph& graph_;
  const EngineFactory& factory_;
  Verdict& verdict_;
  Graph imported_;
  StepRecord frozen_;
  // By the model's key: the file's.
  std::map<std::string, std::string> inputs_;
  // Causes before effects.
  std::vector<Twins> twins_;
  Both<std::unique_ptr<Engine>> engines_;
  Both<TensorMap> starts_;
};

}  // namespace

absl::StatusOr<Verdict> CheckExport(const Graph& graph, onnx::File file,
                                    const EngineFactory& factory, const Steps& steps) {
  Verdict verdict{.sides = {"model", "file"}};
  QP_RETURN_IF_ERROR(ExportCheck(graph, factory, verdict).Run(std::move(file), steps));
  if (verdict.first)
    verdict.first->explanation = "the exported file does not compute what the model does";
  verdict.Conclude();
  return verdict;
}

}  // namespace qparity
