#include "harness/reduce/starts.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "compare/judge/run/capture.h"
#include "harness/experiment.h"
#include "harness/portable_paths.h"
#include "qparity/core.h"
#include "scenario/toml.h"

namespace qparity::reduce {
namespace {

// Each trial writes and reads the case as text.
constexpr int64_t kMostElements = 2'000'000;

Case CaseOf(const Scenario& scenario, const RunFolder& run) {
  Case made{scenario.model,    {},       scenario.optimizer, scenario.seed, scenario.eager,
            scenario.compiled, run.rules};
  const DumpProperties& properties = run.dumps[kLeader].reader->properties();
  if (const auto fault = properties.find("fault"); fault != properties.end()) {
    made.fault = fault->second;
  }
  return made;
}

// Gives the scenario's layers the ops and quantizers that the stages so far have left them.
absl::StatusOr<Model> AsInStage(Model model, const Graph& stage) {
  model.weights.clear();
  for (Layer& layer : model.layers) {
    layer.quantizers.clear();
    layer.fusion = Fusion::kNone;
  }
  const auto folds = [](const Node& node) {
    return std::holds_alternative<ops::FoldNorm>(node.op);
  };
  // Nothing else of a fusion for training shows in a graph.
  if (std::any_of(stage.nodes.begin(), stage.nodes.end(), folds)) {
    QP_ASSIGN_OR_RETURN(FusedModel fused, Fuse(std::move(model), FuseFor::kTraining));
    model = std::move(fused.model);
  }
  for (size_t index = model.layers.size(); index-- > 0;) {
    Layer& layer = model.layers[index];
    // A batch norm that was folded for inference has no node, but may have hooks and quantizers.
    const Node* own = stage.FindNode(layer.name);
    layer.op = own != nullptr ? own->op : ops::Identity{};
    for (const Role role : {Role::kInput, Role::kWeight, Role::kOutput}) {
      const Node* node = stage.FindNode(absl::StrCat(layer.name, ".", RoleName(role), "_quant"));
      const auto* op = node != nullptr ? std::get_if<ops::Quantize>(&node->op) : nullptr;
      if (op != nullptr) layer.quantizers[role] = op->quantizer;
    }
    if (own == nullptr && layer.quantizers.empty() && layer.hooks.empty()) {
      RemoveLayer(model, index);
    }
  }
  return model;
}

// The run's scenario, with one batch in place of all that it reads from other files. That of a
// stage has no stages, but the model and the optimizer of that one.
absl::StatusOr<Scenario> ScenarioOn(const Step& step, const OpenedDump& dump) {
  QP_ASSIGN_OR_RETURN(DumpProperties properties, LocalProperties(dump));
  const Graph* stage =
      properties.contains("stage") && dump.header.graph ? &*dump.header.graph : nullptr;
  Case batch{.model = {.layers = {{"unused"}}}, .steps = {step}};
  QP_ASSIGN_OR_RETURN(const scenario::Value inlined, scenario::ParseToml(CaseText(batch), ""));
  QP_ASSIGN_OR_RETURN(scenario::Value root,
                      scenario::ParseToml(properties["scenario"], properties["scenario_path"]));
  std::erase_if(root.items, [](const scenario::Value& entry) {
    return entry.key == "data" || entry.key == "weights" || entry.key == "schedule" ||
           entry.key == "fault" || entry.key == "stage";
  });
  for (const char* key : {"data", "schedule"}) root.items.push_back(*inlined.Find(key));
  properties["scenario"] = scenario::TomlText(root);
  properties.erase("fault");
  QP_ASSIGN_OR_RETURN(Experiment experiment, Experiment::FromProperties(properties));
  if (stage != nullptr) {
    experiment.scenario.optimizer = stage->optimizer;
    QP_ASSIGN_OR_RETURN(experiment.scenario.model,
                        AsInStage(std::move(experiment.scenario.model), *stage));
  }
  return std::move(experiment.scenario);
}

std::string PlantedFrom(int64_t step, const std::string& fault) {
  if (fault.empty()) return fault;
  std::vector<std::string> parts = absl::StrSplit(fault, ',');
  std::erase_if(parts, [](const std::string& part) { return part.starts_with("step="); });
  if (step > 0) parts.push_back(absl::StrCat("step=", step));
  return absl::StrJoin(parts, ",");
}

// Some quantizers switch on or off at a step, by its number.
void BringForward(int64_t steps, QuantizerPtr& quantizer) {
  QuantizerSpec spec = quantizer->spec();
  for (auto& [name, setting] : spec.settings) {
    auto* step = std::get_if<int64_t>(&setting);
    if (step != nullptr && *step > 0 && (name.ends_with("_start") || name.ends_with("_stop"))) {
      *step = std::max<int64_t>(0, *step - steps);
    }
  }
  quantizer = MakeQuantizer(spec).value_or(quantizer);
}

// The case, for steps that stood `dropped` later in the run.
Case Shifted(Case shifted, int64_t dropped) {
  for (Layer& layer : shifted.model.layers) {
    for (auto& each : layer.quantizers) BringForward(dropped, each.second);
    if (auto* op = std::get_if<ops::Quantize>(&layer.op)) BringForward(dropped, op->quantizer);
  }
  shifted.fault = PlantedFrom(0, shifted.fault);
  return shifted;
}

}  // namespace

absl::StatusOr<std::vector<Case>> FromStoredStep(const RunFolder& run) {
  const int64_t at = run.verdict.first->step;
  DumpReader& reader = *run.dumps[kLeader].reader;
  QP_ASSIGN_OR_RETURN(const StepRecord stored, reader.Read(at));
  Step step{stored.context};
  for (const std::string& key : {InputKey("input"), InputKey("target")}) {
    if (stored.Find(key) == nullptr) return BadInput("the dumps lack the batch of step ", at);
    step.batch[key] = *stored.Find(key);
  }
  QP_ASSIGN_OR_RETURN(const Scenario scenario, ScenarioOn(step, run.dumps[kLeader]));
  Case whole = CaseOf(scenario, run);
  whole.steps = {step};
  whole.model.weights = StateBefore(stored);
  std::vector<Case> starts = {Shifted(whole, at)};

  // A side's buffers may be what is wrong.
  Case& fresh = starts.emplace_back(Shifted(whole, at));
  QP_ASSIGN_OR_RETURN(const Graph graph, BuildGraph(scenario.model));
  for (const Variable& variable : graph.variables) {
    if (variable.kind == Variable::Kind::kBuffer) fresh.model.weights.erase(variable.key);
  }
  if (at == 0) return starts;

  // A training step before it fills the optimizer's slots.
  whole.steps.push_back(step);
  whole.steps[0].context.mode = Mode::kTrain;
  starts.push_back(Shifted(whole, at - 1));
  if (!whole.fault.empty()) {
    starts.emplace_back(Shifted(whole, at - 1)).fault = PlantedFrom(1, whole.fault);
  }
  return starts;
}

absl::StatusOr<Case> FromFirstStep(const RunFolder& run) {
  DumpReader& reader = *run.dumps[kLeader].reader;
  TensorMap start;
  if (reader.properties().contains("stage")) {
    QP_ASSIGN_OR_RETURN(const StepRecord first, reader.Read(0));
    start = StateBefore(first);
  }
  QP_ASSIGN_OR_RETURN(const DumpProperties properties, LocalProperties(run.dumps[kLeader]));
  QP_ASSIGN_OR_RETURN(const Experiment experiment, Experiment::FromProperties(properties, start));
  Case whole = CaseOf(experiment.scenario, run);
  if (!experiment.stage.empty()) {
    QP_ASSIGN_OR_RETURN(whole.model, AsInStage(std::move(whole.model), experiment.graph));
    whole.model.weights = std::move(start);
  }
  int64_t elements = 0;
  for (int64_t index = 0; index <= run.verdict.first->step; ++index) {
    whole.steps.push_back(experiment.scenario.schedule->At(index));
    elements += whole.steps.back().batch.at(InputKey("input")).size();
    if (elements > kMostElements) {
      return BadInput("the batches up to it hold over ", kMostElements, " elements");
    }
  }
  return whole;
}

}  // namespace qparity::reduce
