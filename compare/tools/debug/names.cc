#include "compare/tools/debug/names.h"

#include <set>

#include "compare/storage/dump/suffixes.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

void AddState(const std::string& key, std::set<std::string>& keys) {
  if (key.ends_with(kBeforeSuffix)) keys.insert(key);
  if (key.ends_with(kBeforeSuffix) || key.ends_with(kComputedSuffix)) keys.emplace(BaseKey(key));
}

// The layer's own tensors keep their names: `weight` is not an op's quantized operand.
std::optional<std::string> OperandNamed(const Stop& stop, const std::string& name) {
  if (!stop.is_call() || !stop.listed->operands.contains(name)) return std::nullopt;
  return OperandKey(stop.key, name);
}

}  // namespace

std::vector<std::string> Keys(const Frame& frame) {
  std::set<std::string> keys;
  for (const Stop& stop : frame.stops()) keys.insert(stop.key);
  if (frame.stored() == nullptr) {
    for (const StepRecord& record : frame.records()) {
      for (const auto& each : record.tensors) AddState(each.first, keys);
    }
  } else {
    for (const std::string& key : frame.stored()->keys()) AddState(key, keys);
  }
  if (frame.listing() != nullptr) {
    for (const auto& each : frame.listing()->names) keys.insert(each.first);
  }
  return {keys.begin(), keys.end()};
}

absl::StatusOr<std::string> Resolve(const Frame& frame, int here, const std::string& name) {
  const Stop& stop = frame.stops()[here];
  if (name.empty()) return stop.key;
  std::vector<std::string> meanings = {name, Key(stop.entry.layer, name), OutputKey(name)};
  for (const absl::string_view layer :
       {OwnerOf(stop.entry.layer), absl::string_view(stop.fused_head)}) {
    const std::string part = absl::StrCat(layer, ".", name);
    meanings.insert(meanings.end(), {Key(layer, name), part, OutputKey(part)});
    if (name != kInputName) meanings.push_back(absl::StrCat(layer, ".input_quant/", name));
  }
  for (const std::string& key : meanings) {
    const std::optional<int> at = frame.Find(key);
    const bool pending = at && *at > here && frame.stops()[*at].stage == Stage::kOptimizer;
    if ((at && !pending) || (!at && frame.Holds(key))) return key;
    if (frame.Holds(BeforeKey(key))) return BeforeKey(key);
  }
  if (std::optional<std::string> operand = OperandNamed(stop, name)) return *std::move(operand);
  for (const std::string& key : {name, Key(stop.entry.layer, name)}) {
    if (frame.Holds(key + kDigestSuffix) || frame.Holds(BeforeKey(key) + kDigestSuffix) ||
        frame.Holds(key + kComputedSuffix + kDigestSuffix)) {
      return BadInput("the dumps hold only a digest of ", key,
                      " in this step; give check capture=\"all\" to store it whole");
    }
    const Node* node = frame.graph() == nullptr ? nullptr : frame.graph()->FindNode(LayerOf(key));
    if (node == nullptr || node->inputs.empty() || NameOf(key) != kInputName) continue;
    return Resolve(frame, here, node->inputs[0]);
  }
  std::vector<std::string> known;
  for (const std::string& key : Keys(frame)) {
    if (name.find('/') != std::string::npos) {
      known.push_back(key);
    } else if (LayerOf(key) == stop.entry.layer && BaseKey(key) == key) {
      known.emplace_back(NameOf(key));
    }
  }
  if (stop.is_call()) {
    for (const auto& each : stop.listed->operands) known.push_back(each.first);
  }
  std::string fix = Suggestion(name, known);
  if (!fix.ends_with('?') && known.size() > 12) fix = "`info tensors` lists them";
  if (!frame.context().training() && name.ends_with(".grad")) fix = "an eval step has no gradients";
  return absl::NotFoundError(absl::StrCat("there is no tensor \"", name, "\" here; ", fix));
}

}  // namespace qparity::debug
