#include "compare/tools/debug/names.h"

#include <set>

#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

bool Recorded(const Frame& frame, absl::string_view key) {
  return frame.records()[0].Find(key) != nullptr || frame.records()[1].Find(key) != nullptr;
}

}  // namespace

std::vector<std::string> Keys(const Frame& frame) {
  std::set<std::string> keys;
  for (const Stop& stop : frame.stops()) keys.insert(stop.key);
  for (const StepRecord& record : frame.records()) {
    for (const auto& each : record.tensors) {
      if (!each.first.ends_with(kBeforeSuffix)) continue;
      keys.insert(each.first);
      keys.emplace(BaseKey(each.first));
    }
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
    if ((at && !pending) || (!at && Recorded(frame, key))) return key;
    if (Recorded(frame, BeforeKey(key))) return BeforeKey(key);
  }
  for (const std::string& key : {name, Key(stop.entry.layer, name)}) {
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
  std::string mend = Suggestion(name, known);
  if (!mend.ends_with('?') && known.size() > 12) mend = "`info tensors` lists them";
  if (!frame.context().training() && name.ends_with(".grad"))
    mend = "an eval step has no gradients";
  return absl::NotFoundError(absl::StrCat("there is no tensor \"", name, "\" here; ", mend));
}

}  // namespace qparity::debug
