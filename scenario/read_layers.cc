#include "scenario/read_layers.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "engine/core/text.h"
#include "engine/model/checks.h"
#include "scenario/read_quantizers.h"

namespace qparity::scenario {
namespace {

constexpr size_t kMostLayers = 10'000;
constexpr int kDeepestBlocks = 16;
constexpr int64_t kMostCopiedBytes = int64_t{256} << 20;

const Names& CallKeys() {
  static const Names keys = {"name", "inputs", "shares", "mode", "trainable", "block"};
  return keys;
}

const Names& LayerKeys() {
  static const Names keys = {"name",      "inputs", "shares",  "mode",
                             "trainable", "op",     "tied_to", "quantize"};
  return keys;
}

Names KeysOf(const Value& table, Names keys = {}) {
  for (const Value& item : table.items) keys.push_back(item.key);
  return keys;
}

// Blocks and their arguments are copied at each use, so a short file could grow without end.
class CopyBudget {
 public:
  absl::Status Spend(const Value& copied) {
    const auto* text = std::get_if<std::string>(&copied.content);
    spent_ += int64_t{sizeof(Value)} + std::ssize(copied.key) + (text ? std::ssize(*text) : 0);
    if (spent_ > kMostCopiedBytes) {
      return copied.Error("with its blocks spelt out, the model is over the limit of ",
                          kMostCopiedBytes >> 20, " MiB; use fewer calls or shorter arguments");
    }
    for (const Value& item : copied.items) QP_RETURN_IF_ERROR(Spend(item));
    return absl::OkStatus();
  }

 private:
  int64_t spent_ = 0;
};

// Replaces each "$name" by that argument.
absl::Status Substitute(const Value& arguments, Value& value, CopyBudget& budget) {
  for (Value& item : value.items) QP_RETURN_IF_ERROR(Substitute(arguments, item, budget));
  const auto* text = std::get_if<std::string>(&value.content);
  if (text == nullptr || !absl::StartsWith(*text, "$")) return absl::OkStatus();
  const std::string name = text->substr(1);
  const Value* argument = arguments.Find(name);
  if (argument == nullptr) {
    return value.Error("the block has no argument \"", name, "\"; ",
                       arguments.items.empty() ? "add arguments = { " + name + " = ... }"
                                               : Suggestion(name, KeysOf(arguments)));
  }
  QP_RETURN_IF_ERROR(budget.Spend(*argument));
  std::string key = std::move(value.key);
  value = *argument;
  value.key = std::move(key);
  return absl::OkStatus();
}

absl::StatusOr<Op> ReadOp(const Value& table) {
  std::string type;
  QP_RETURN_IF_ERROR(table.Read("op", type));
  if (SameKeyword(type, ops::Quantize::kType)) {
    QP_RETURN_IF_ERROR(table.Require("kind", "\"paddle.abs_max\"").status());
  } else if (SameKeyword(type, ops::Hook::kType)) {
    return table.Error("a hook is not a layer; add a [[hook]] table that names its layer");
  } else if (!type.empty()) {
    // Checked here too, so that a misspelt key of the layer's own gets its suggestion.
    QP_ASSIGN_OR_RETURN(const Op plain, table.Locate(MakeOp(type, {})));
    Names known = LayerKeys();
    for (const auto& setting : OpSettings(plain)) known.push_back(setting.first);
    QP_RETURN_IF_ERROR(table.CheckKeys(known));
  } else {
    return table.Error("the layer has no op; add one, as in op = \"relu\", or a block");
  }
  QP_ASSIGN_OR_RETURN(const Settings settings, table.SettingsExcept(LayerKeys()));
  return table.Locate(MakeOp(type, settings));
}

// One list of layers being read: the model's, or that of one call of a block.
struct Scope {
  const Scope* outer = nullptr;
  int depth = 0;
  // "stage1." in the call named stage1.
  std::string prefix;
  // The prefix of the call that this one shares, or empty.
  std::string shared_prefix;
  // What "input", "input2", ... stand for.
  Names inputs;
  std::optional<Mode> mode;
  bool trainable = true;

  // The result of the entry before.
  std::string previous;
  // An entry with no name is named after this one.
  std::string last_named;
};

class Reader {
 public:
  explicit Reader(const Value& blocks) : blocks_(blocks) {}

  absl::StatusOr<WrittenLayers> Read(const Value& list) && {
    written_.results = {{"input", "input"}, {"target", "target"}};
    Scope scope{.previous = "input"};
    QP_RETURN_IF_ERROR(ReadList(list, scope));
    return std::move(written_);
  }

 private:
  absl::Status ReadList(const Value& list, Scope& scope) {
    if (list.AsList().empty()) return list.Error("there are no layers; add one");
    for (const Value* entry : list.AsList()) {
      if (!entry->Is<Value::Table>()) return entry->MustBe("tables such as { op = \"relu\" }");
      if (entries_.size() >= kMostLayers) {
        return entry->Error("the model is over the limit of ", kMostLayers, " layers; shrink it");
      }
      QP_RETURN_IF_ERROR(ReadEntry(*entry, scope));
    }
    return absl::OkStatus();
  }

  absl::Status ReadEntry(Value table, Scope& scope) {
    Layer layer{.mode = scope.mode, .trainable = scope.trainable};
    QP_ASSIGN_OR_RETURN(layer.shares, Reference(table, "shares", scope));
    if (!layer.shares.empty()) QP_RETURN_IF_ERROR(Inherit(entries_.at(layer.shares), table));
    QP_ASSIGN_OR_RETURN(const std::string name, NameFor(table, scope));
    layer.name = scope.prefix + name;
    QP_RETURN_IF_ERROR(table.Locate(CheckNameLength(layer.name)));
    QP_RETURN_IF_ERROR(budget_.Spend(table));
    if (written_.results.contains(layer.name)) {
      return table.Error("the name \"", layer.name, "\" is taken; give this layer another name");
    }
    if (!scope.shared_prefix.empty()) layer.shares = scope.shared_prefix + name;
    std::string mode;
    QP_RETURN_IF_ERROR(table.Read("mode", mode, {"train", "eval"}));
    if (!mode.empty()) layer.mode = mode == "train" ? Mode::kTrain : Mode::kEval;
    QP_RETURN_IF_ERROR(table.Read("trainable", layer.trainable));
    QP_ASSIGN_OR_RETURN(layer.inputs, Inputs(table, scope));

    QP_ASSIGN_OR_RETURN(scope.previous, table.Find("block") != nullptr
                                            ? AddCall(table, layer, scope)
                                            : AddLayer(table, layer, scope));
    written_.results[layer.name] = scope.previous;
    entries_[layer.name] = std::move(table);
    return absl::OkStatus();
  }

  // A further call takes all but its name, inputs and mode from the entry that it shares.
  static absl::Status Inherit(const Value& owner, Value& table) {
    const Names own = {"name", "inputs", "shares", "mode"};
    for (const Value& item : table.items) {
      if (absl::c_linear_search(own, item.key)) continue;
      const bool repeats = (item.key == "op" || item.key == "block") && SameWord(item, owner);
      if (repeats) continue;
      return item.Error("a layer that shares another takes all but name, inputs and mode from it; ",
                        "remove ", item.key);
    }
    for (const Value& item : owner.items) {
      const bool passed_on = item.key == "mode" || !absl::c_linear_search(own, item.key);
      if (passed_on && table.Find(item.key) == nullptr) table.items.push_back(item);
    }
    return absl::OkStatus();
  }

  static bool SameWord(const Value& item, const Value& table) {
    const auto* word = std::get_if<std::string>(&item.content);
    std::string other;
    return word != nullptr && table.Read(item.key, other).ok() && SameKeyword(*word, other);
  }

  // The name within the scope.
  static absl::StatusOr<std::string> NameFor(const Value& table, Scope& scope) {
    std::string name;
    QP_RETURN_IF_ERROR(table.Read("name", name));
    if (!name.empty()) return scope.last_named = name;
    QP_RETURN_IF_ERROR(table.Read("block", name));
    if (table.Find("block") == nullptr) {
      // The op's own spelling, so that "ReLU" and "relu" give one name.
      QP_ASSIGN_OR_RETURN(const Op op, ReadOp(table));
      name = OpType(op);
    }
    return scope.last_named.empty() ? name : absl::StrCat(scope.last_named, "_", name);
  }

  // The full name of an earlier entry or of an input, looked up from the innermost scope outwards.
  absl::StatusOr<std::string> Resolve(const std::string& name, const Value& place,
                                      const Scope& innermost) const {
    Names known;
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
      if (written_.results.contains(scope->prefix + name)) return scope->prefix + name;
      for (size_t port = 0; port < scope->inputs.size(); ++port) {
        known.push_back(port == 0 ? "input" : absl::StrCat("input", port + 1));
        if (known.back() == name) return scope->inputs[port];
      }
    }
    for (const auto& entry : written_.results) {
      const bool local = absl::StartsWith(entry.first, innermost.prefix);
      known.push_back(entry.first.substr(local ? innermost.prefix.size() : 0));
    }
    return place.Error("no earlier layer or input is named \"", name, "\"; ",
                       Suggestion(name, known));
  }

  // Empty if the table lacks the key.
  absl::StatusOr<std::string> Reference(const Value& table, const char* key,
                                        const Scope& scope) const {
    std::string name;
    QP_RETURN_IF_ERROR(table.Read(key, name));
    if (name.empty()) return name;
    QP_ASSIGN_OR_RETURN(name, Resolve(name, *table.Find(key), scope));
    if (entries_.contains(name)) return name;
    return table.Find(key)->MustBe("the name of an earlier layer");
  }

  absl::StatusOr<Names> Inputs(const Value& table, const Scope& scope) const {
    const Value* given = table.Find("inputs");
    if (given == nullptr) return Names{scope.previous};
    Names inputs;
    QP_RETURN_IF_ERROR(table.Read("inputs", inputs));
    for (std::string& input : inputs) {
      QP_ASSIGN_OR_RETURN(const std::string name, Resolve(input, *given, scope));
      input = written_.results.at(name);
    }
    return inputs;
  }

  // This and AddCall return the layer that gives the entry's result.
  absl::StatusOr<std::string> AddLayer(const Value& table, Layer layer, const Scope& scope) {
    QP_ASSIGN_OR_RETURN(layer.op, ReadOp(table));
    if (std::holds_alternative<ops::Parameter>(layer.op) && table.Find("inputs") == nullptr) {
      layer.inputs.clear();
    }
    if (layer.shares.empty()) {
      QP_ASSIGN_OR_RETURN(layer.tied_to, Reference(table, "tied_to", scope));
      const Value quantize = table.Section("quantize");
      QP_RETURN_IF_ERROR(quantize.CheckKeys({"input", "weight", "output"}));
      QP_ASSIGN_OR_RETURN(layer.quantizers, ReadQuantizers(quantize));
    }
    written_.tables[layer.name] = table;
    written_.layers.push_back(std::move(layer));
    return written_.layers.back().name;
  }

  absl::StatusOr<std::string> AddCall(const Value& table, const Layer& call, const Scope& outer) {
    if (blocks_.items.empty()) return table.Error("there are no blocks; add a [blocks.NAME] table");
    std::string name;
    QP_RETURN_IF_ERROR(table.Read("block", name));
    const Value* block = blocks_.Find(name);
    if (block == nullptr) {
      return table.Error("no block is named \"", name, "\"; ", Suggestion(name, KeysOf(blocks_)));
    }
    if (outer.depth == kDeepestBlocks) {
      return table.Error("the block ", name, " calls itself, or blocks nest over ", kDeepestBlocks,
                         " deep; remove this call");
    }
    if (call.inputs.empty()) return table.Error("a block needs an input; list one in `inputs`");
    Value arguments = block->Section("arguments");
    QP_RETURN_IF_ERROR(table.CheckKeys(KeysOf(arguments, CallKeys())));
    for (Value& argument : arguments.items) {
      if (const Value* given = table.Find(argument.key)) argument = *given;
    }
    Value list = *block->Find("layers");
    QP_RETURN_IF_ERROR(Substitute(arguments, list, budget_));
    Scope scope{.outer = &outer,
                .depth = outer.depth + 1,
                .prefix = call.name + ".",
                .shared_prefix = call.shares.empty() ? "" : call.shares + ".",
                .inputs = call.inputs,
                .mode = call.mode,
                .trainable = call.trainable,
                .previous = call.inputs.front()};
    QP_RETURN_IF_ERROR(ReadList(list, scope));
    return scope.previous;
  }

  const Value& blocks_;
  CopyBudget budget_;
  WrittenLayers written_;
  // The tables of layers and of calls, by full name.
  std::map<std::string, Value> entries_;
};

absl::Status CheckBlock(const Value& block) {
  QP_RETURN_IF_ERROR(block.CheckKeys({"arguments", "layers"}));
  QP_RETURN_IF_ERROR(block.Require("layers", "[{ op = \"relu\" }]").status());
  const Value arguments = block.Section("arguments");
  if (!arguments.Is<Value::Table>()) return arguments.MustBe("a table of defaults: { size = 8 }");
  for (const Value& argument : arguments.items) {
    if (!absl::c_linear_search(CallKeys(), argument.key)) continue;
    return argument.Error("every call has a key \"", argument.key, "\"; rename the argument");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WrittenLayers> ReadLayers(const Value& list, const Value& blocks) {
  if (!blocks.Is<Value::Table>()) return blocks.MustBe("tables named [blocks.NAME]");
  for (const Value& block : blocks.items) QP_RETURN_IF_ERROR(CheckBlock(block));
  return Reader(blocks).Read(list);
}

}  // namespace qparity::scenario
