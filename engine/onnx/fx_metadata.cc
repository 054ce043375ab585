#include "engine/onnx/fx_metadata.h"

#include <algorithm>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace qparity::onnx {
namespace {

using Names = std::vector<std::string>;

std::string Entry(const Metadata& metadata, const char* key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? "" : found->second;
}

std::string Between(const std::string& text, const std::string& open, const std::string& close) {
  const size_t found = text.find(open);
  if (found == std::string::npos) return "";
  const size_t start = found + open.size();
  return text.substr(start, text.find(close, start) - start);
}

struct FxCall {
  // "linear". Empty if the node has no call.
  std::string op;
  // Those that are tensors, with an empty name for None.
  Names arguments;
  // The first that is a number.
  std::optional<int64_t> number;

  std::string Argument(size_t index) const {
    return index < arguments.size() ? arguments[index] : "";
  }
  bool IsNorm() const { return absl::StrContains(op, "batch_norm"); }
  bool IsLayer() const { return op == "linear" || op.starts_with("conv"); }
};

// From "... [target=torch.ops.aten.linear.default](args = (%x, %p_fc_weight), kwargs = {})".
FxCall CallOf(const Node& node) {
  const std::string text = Entry(node.metadata, "pkg.torch.onnx.fx_node");
  FxCall call = {Between(text, "target=torch.ops.aten.", ".")};
  const Names words =
      absl::StrSplit(Between(text, "(args = (", "), kwargs"), absl::ByAnyChar(", []"));
  for (const std::string& word : words) {
    if (word.starts_with('%')) call.arguments.push_back(word.substr(1));
    if (word == "None") call.arguments.emplace_back();
    if (int64_t number = 0; !call.number && absl::SimpleAtoi(word, &number)) call.number = number;
  }
  return call;
}

// The tensors that the optimizer worked an initializer out from, at any depth.
Names Sources(const Metadata& metadata) {
  return absl::StrSplit(Entry(metadata, "pkg.onnxscript.optimizer.folded_from"),
                        absl::ByAnyChar("[]', "), absl::SkipEmpty());
}

// A call's result is named after its op: "slice" for "slice_2".
std::string OpOf(const std::string& result) {
  return result.substr(0, result.find_last_not_of("_0123456789") + 1);
}

bool HasWeight(const Node& node) {
  return node.type == "Conv" || node.type == "ConvTranspose" || node.type == "Gemm" ||
         node.type == "MatMul";
}

// For a node that a batch norm was folded into. Its running mean tells which.
Origin WithNorm(const FxCall& norm, const std::string& name) {
  Origin origin = Origin::Parameter(name);
  origin.norm = norm.Argument(3);
  return origin;
}

}  // namespace

FxMetadata::FxMetadata(const File& file) : file_(file) {
  // Its lines are like "p_fc_weight: PARAMETER target='fc.weight'".
  const Names lines = absl::StrSplit(
      Entry(file.metadata, "pkg.torch.export.ExportedProgram.graph_signature"), '\n');
  for (const std::string& line : lines) {
    const std::string kind = Between(line, ": ", " target='");
    if (kind != "PARAMETER" && kind != "BUFFER" && kind != "CONSTANT_TENSOR") continue;
    const std::string argument = line.substr(0, line.find(':'));
    const std::string name = Between(line, "target='", "'");
    state_[argument] = kind == "PARAMETER" ? Origin::Parameter(name) : Origin{name};
    arguments_[name] = argument;
  }
}

std::vector<std::string> FxMetadata::StateNames() const {
  Names names;
  for (const auto& entry : arguments_) names.push_back(entry.first);
  return names;
}

std::optional<Origin> FxMetadata::Named(const std::string& initializer) const {
  const auto found = arguments_.find(initializer);
  if (found == arguments_.end()) return std::nullopt;
  return state_.at(found->second);
}

std::optional<Origin> FxMetadata::OriginOf(const Node& node, size_t port,
                                           const std::string& initializer, bool is_number) const {
  const FxCall call = CallOf(node);
  if (call.op.empty()) return std::nullopt;
  if (HasWeight(node)) {
    if (call.IsNorm()) {
      const auto bias = state_.find(call.Argument(2));
      return WithNorm(call, port == 2 && bias != state_.end() ? bias->second.name : initializer);
    }
    // A node that the optimizer made of several has the call of just one.
    if (!call.IsLayer() && call.op != "matmul" && !call.op.ends_with("mm")) return std::nullopt;
  }
  size_t index = port;
  if (call.op == "linear" && !HasWeight(node)) index = node.type == "Add" ? 2 : 1;
  if (call.op == "addmm" && node.type == "Gemm") index = (port + 1) % 3;
  const std::string argument = call.Argument(index);
  if (argument.empty()) return Origin{initializer};
  if (state_.contains(argument)) {
    Origin origin = state_.at(argument);
    if (call.op == "embedding" && call.number.value_or(-1) >= 0 &&
        origin.as_weight == Origin::Trains::kYes) {
      origin.flaw = "has a padding row, which would train here; export it without padding_idx";
    }
    return origin;
  }
  const auto own = arguments_.find(initializer);
  if (own != arguments_.end() && absl::c_linear_search(call.arguments, own->second)) {
    return state_.at(own->second);
  }
  return Folded(argument, initializer, is_number);
}

std::optional<Origin> FxMetadata::Folded(const std::string& argument,
                                         const std::string& initializer, bool is_number) const {
  static const std::set<std::string> moves = {"val",  "t",       "numpy_t", "transpose", "permute",
                                              "view", "reshape", "squeeze", "unsqueeze", "clone"};
  static const std::set<std::string> slices = {"slice", "select", "arange"};
  const auto noted = file_.tensor_metadata.find(initializer);
  Names sources = noted == file_.tensor_metadata.end() ? Names() : Sources(noted->second);
  const bool was_folded = !sources.empty();
  sources.push_back(initializer);
  // It stands for another tensor that is equal to it, or it is a literal of the op's own formula.
  if (!was_folded || !absl::c_linear_search(sources, argument)) {
    if (is_number) return Origin{initializer};
    return Origin{argument, Origin::Trains::kUnknown, Origin::Trains::kUnknown};
  }
  const auto has = [&](const char* op) {
    return absl::c_any_of(sources, [&](const std::string& each) { return OpOf(each) == op; });
  };
  std::optional<Origin> parameter;
  bool computed = false;
  bool sliced = false;
  for (const std::string& source : sources) {
    const std::optional<Origin> state = Named(source);
    const std::string op = OpOf(source);
    if (state && state->as_weight == Origin::Trains::kYes) {
      computed |= parameter.has_value();
      parameter = state;
    } else if (slices.contains(op) || (op == "embedding" && has("arange"))) {
      sliced = true;
    } else {
      computed |= !moves.contains(op);
    }
  }
  if (!parameter) return Origin{initializer};
  if (computed) {
    parameter->flaw = "is replaced by a result worked out from it; export with optimize=False";
  }
  if (sliced) parameter->part = argument;
  return parameter;
}

std::optional<Origin> FxMetadata::DroppedBias(const Node& node) const {
  if (!HasWeight(node) || node.type == "MatMul" || node.inputs.size() != 2) return std::nullopt;
  const FxCall call = CallOf(node);
  const auto bias = state_.find(call.Argument(2));
  if (bias == state_.end()) return std::nullopt;
  if (call.IsNorm()) return WithNorm(call, bias->second.name);
  return call.IsLayer() ? std::optional(bias->second) : std::nullopt;
}

std::vector<std::string> FxMetadata::DroppedParameters() const {
  std::set<std::string> seen;
  for (const Node& node : file_.nodes) {
    for (const std::string& argument : CallOf(node).arguments) seen.insert(argument);
    seen.insert(node.inputs.begin(), node.inputs.end());
  }
  for (const auto& entry : file_.tensor_metadata) {
    for (const std::string& source : Sources(entry.second)) seen.insert(source);
  }
  Names dropped;
  for (const auto& [argument, origin] : state_) {
    // A tied weight is listed under each of its names, and used under one.
    const bool of_layer = origin.name.ends_with("weight") || origin.name.ends_with("bias");
    if (origin.as_weight == Origin::Trains::kYes && !of_layer && !seen.contains(argument) &&
        !seen.contains(origin.name)) {
      dropped.push_back(origin.name);
    }
  }
  return dropped;
}

}  // namespace qparity::onnx
