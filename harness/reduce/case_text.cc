#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "engine/core/overloaded.h"
#include "engine/core/text.h"
#include "harness/reduce/case.h"
#include "scenario/toml.h"

namespace qparity::reduce {
namespace {

using scenario::Value;

template <typename Content>
Value Entry(std::string key, Content content) {
  Value value;
  value.content = std::move(content);
  value.key = std::move(key);
  return value;
}

Value Table(std::string key) { return Entry(std::move(key), Value::Table{}); }

template <typename Item>
Value List(const std::string& key, const std::vector<Item>& items) {
  Value list = Entry(key, Value::List{});
  for (const Item& item : items) list.items.push_back(Entry(key, item));
  return list;
}

template <typename Content>
void Add(Value& table, std::string key, Content content) {
  table.items.push_back(Entry(std::move(key), std::move(content)));
}

void AddUnlessEmpty(Value& table, Value part) {
  if (!part.items.empty()) table.items.push_back(std::move(part));
}

// Nested lists of the values at `next`, which moves past them.
Value Numbers(const std::string& key, absl::Span<const int64_t> shape, const float*& next) {
  if (shape.empty()) {
    // The double nearest to the float's shortest text, which is then written as short.
    double number = 0;
    return Entry(key, absl::SimpleAtod(NumberText(*next++), &number) ? number : NAN);
  }
  Value list = Entry(key, Value::List{});
  for (int64_t i = 0; i < shape[0]; ++i) list.items.push_back(Numbers("", shape.subspan(1), next));
  return list;
}

Value Numbers(const std::string& key, const Tensor& tensor) {
  const float* next = tensor.data();
  return Numbers(key, tensor.shape(), next);
}

// Adds those settings without which `complete` would not give them all again.
template <typename Complete>
void AddSettings(Value& table, const Settings& settings, const Complete& complete) {
  Settings needed = settings;
  for (const auto& each : settings) {
    needed.erase(each.first);
    if (each.first == "kind" || complete(needed) != settings) needed.insert(each);
  }
  for (const auto& each : needed) {
    const std::string& name = each.first;
    table.items.push_back(
        std::visit(Overloaded{[&](const std::vector<int64_t>& list) { return List(name, list); },
                              [&](const auto& plain) { return Entry(name, plain); }},
                   each.second));
  }
}

Value QuantizerTable(Role role, const QuantizerSpec& spec) {
  Value table = Table(RoleName(role));
  Add(table, "kind", spec.kind);
  AddSettings(table, spec.settings, [&](const Settings& some) {
    const absl::StatusOr<QuantizerPtr> made = MakeQuantizer({spec.kind, some});
    return made.ok() ? (*made)->spec().settings : Settings();
  });
  return table;
}

Value LayerTable(const Layer& layer, const std::string& previous) {
  Value table = Table("");
  Add(table, "name", layer.name);
  if (layer.shares.empty()) {
    Add(table, "op", std::string(OpType(layer.op)));
    AddSettings(table, OpSettings(layer.op), [&](const Settings& some) {
      const absl::StatusOr<Op> made = MakeOp(OpType(layer.op), some);
      return made.ok() ? OpSettings(*made) : Settings();
    });
    if (!layer.tied_to.empty()) Add(table, "tied_to", layer.tied_to);
    if (!layer.trainable) Add(table, "trainable", false);
    Value quantize = Table("quantize");
    for (const auto& [role, quantizer] : layer.quantizers) {
      quantize.items.push_back(QuantizerTable(role, quantizer->spec()));
    }
    AddUnlessEmpty(table, std::move(quantize));
  } else {
    Add(table, "shares", layer.shares);
  }
  if (layer.inputs != std::vector{previous}) AddUnlessEmpty(table, List("inputs", layer.inputs));
  if (layer.mode) Add(table, "mode", std::string(ModeName(*layer.mode)));
  return table;
}

Value ModelTable(const Model& model) {
  const bool plain_loss = HasPlainLoss(model);
  Value layers = Entry("layers", Value::List{});
  std::string previous = "input";
  for (const Layer& layer : absl::MakeSpan(model.layers).first(model.layers.size() - plain_loss)) {
    layers.items.push_back(LayerTable(layer, previous));
    previous = layer.name;
  }
  Value table = Table("model");
  table.items.push_back(std::move(layers));
  if (model.output != previous) Add(table, "output", model.output);
  if (plain_loss) Add(table, "loss", std::string(OpType(model.layers.back().op)));
  const auto fused = [](const Layer& layer) { return layer.fusion != Fusion::kNone; };
  if (absl::c_any_of(model.layers, fused)) Add(table, "fuse", true);
  return table;
}

Value HookList(const Model& model) {
  Value hooks = Entry("hook", Value::List{});
  for (const Layer& layer : model.layers) {
    for (const LayerHook& each : layer.hooks) {
      Value& table = hooks.items.emplace_back();
      Add(table, "layer", layer.name);
      Add(table, "when", std::string(WhenName(each.when)));
      Add(table, "name", each.name);
      if (each.port > 0) Add(table, "input", int64_t{each.port} + 1);
      Add(table, "kind", each.hook->kind);
      AddSettings(table, each.hook->settings, [](const Settings& some) { return some; });
    }
  }
  return hooks;
}

// Training steps take the training data in order, and eval steps the test data if there is any.
void AddSteps(const std::vector<Step>& steps, Value& root) {
  std::vector<int64_t> evals;
  for (int64_t i = 0; i < std::ssize(steps); ++i) {
    if (!steps[i].context.training()) evals.push_back(i);
  }
  Value data = Table("data");
  for (const bool test : {false, true}) {
    for (const char* name : {"input", "target"}) {
      Value rows = Entry(absl::StrCat(test ? "test_" : "", name), Value::List{});
      for (const Step& step : steps) {
        if (test != (!step.context.training() && evals.size() < steps.size())) continue;
        for (Value& row : Numbers("", step.batch.at(InputKey(name))).items) {
          rows.items.push_back(std::move(row));
        }
      }
      AddUnlessEmpty(data, std::move(rows));
    }
  }
  root.items.push_back(std::move(data));
  Value schedule = Table("schedule");
  Add(schedule, "steps", int64_t{std::ssize(steps)});
  Add(schedule, "batch_size", steps[0].batch.at(InputKey("input")).shape()[0]);
  Add(schedule, "shuffle", false);
  AddUnlessEmpty(schedule, List("eval_at", evals));
  root.items.push_back(std::move(schedule));
}

Value OptimizerTable(const Optimizer& optimizer) {
  Value table = Table("optimizer");
  const std::string kind = OptimizerType(optimizer);
  if (kind != Sgd::kType) Add(table, "kind", kind);
  AddSettings(table, OptimizerSettings(optimizer), [&](const Settings& some) {
    const absl::StatusOr<Optimizer> made = MakeOptimizer(kind, some);
    return made.ok() ? OptimizerSettings(*made) : Settings();
  });
  return table;
}

Value EngineTable(const char* side, const EngineSettings& settings) {
  const EngineSettings usual;
  Value table = Table(side);
  if (settings.kernels != usual.kernels) Add(table, "kernels", settings.kernels);
  if (settings.threads != usual.threads) Add(table, "threads", int64_t{settings.threads});
  AddUnlessEmpty(table, List("disabled_passes", settings.disabled_passes));
  return table;
}

void AddRules(const Rules& rules, Value& root) {
  Value accepted = Entry("accept", Value::List{});
  for (const AcceptedDifference& rule : rules.accepted) {
    Value& table = accepted.items.emplace_back();
    Add(table, "match", rule.pattern);
    if (!rule.cause.empty()) Add(table, "cause", rule.cause);
    Add(table, "reason", rule.reason);
  }
  Value tolerances = Entry("tolerance", Value::List{});
  for (const ToleranceOverride& rule : rules.tolerances) {
    Value& table = tolerances.items.emplace_back();
    Add(table, "match", rule.pattern);
    Add(table, "rtol", rule.rtol);
    Add(table, "atol", rule.atol);
  }
  AddUnlessEmpty(root, std::move(accepted));
  AddUnlessEmpty(root, std::move(tolerances));
}

}  // namespace

std::string CaseText(const Case& reduced) {
  Value root;
  if (!reduced.fault.empty()) Add(root, "fault", reduced.fault);
  if (reduced.seed != 0) Add(root, "seed", static_cast<int64_t>(reduced.seed));
  AddRules(reduced.rules, root);
  AddUnlessEmpty(root, HookList(reduced.model));
  root.items.push_back(ModelTable(reduced.model));
  Value weights = Table("weights");
  for (const auto& [key, tensor] : reduced.model.weights) {
    weights.items.push_back(Numbers(key, tensor));
  }
  AddUnlessEmpty(root, std::move(weights));
  AddSteps(reduced.steps, root);
  AddUnlessEmpty(root, OptimizerTable(reduced.optimizer));
  AddUnlessEmpty(root, EngineTable("eager", reduced.eager));
  AddUnlessEmpty(root, EngineTable("static", reduced.compiled));
  return scenario::TomlText(root);
}

}  // namespace qparity::reduce
