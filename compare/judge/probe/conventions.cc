#include "compare/judge/probe/conventions.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/strings/str_join.h"
#include "compare/judge/diagnosis/levels.h"
#include "compare/judge/diagnosis/op_call.h"
#include "compare/judge/formats/traits.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/oracles/referee/choices.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

bool Explains(const OpCall& hypothesis, const OpCall& call) {
  const Prediction prediction = hypothesis.Replay();
  const auto matches = [](const Tensor* actual, const referee::Expected& expected) {
    return Matches(*actual, expected);
  };
  return std::equal(call.results.begin(), call.results.end(), prediction.begin(), prediction.end(),
                    matches);
}

bool Moved(const OpCall& call) {
  const auto same = [](const referee::Array& a, const referee::Array& b) {
    return a.values == b.values;
  };
  return !std::equal(call.observed.begin(), call.observed.end(), call.operands.buffers.begin(),
                     same);
}

void MeasureObserver(const OpCall& call, Convention& convention) {
  if (!call.operands.context.training()) {
    convention.eval = Moved(call) ? "updated" : "frozen";
    return;
  }
  const Settings settings = OpSettings(call.node.op);
  for (const char* name : {"rate", "averaging_constant"}) {
    if (!settings.contains(name)) continue;
    const double rate = std::get<double>(settings.at(name));
    if (Explains(call, call) && !Explains(call.With({{name, rate / 2 + 0.25}}), call)) {
      convention.rate = absl::StrCat(name, " ", FittedText(rate));
    }
  }
}

void MeasureRounding(const OpCall& call, Convention& convention) {
  const absl::StatusOr<referee::Rounding> r = referee::Inside(call.node, call.AsObserved());
  if (!r.ok() || !r->active) return;
  const std::vector<double>& x = call.operands.inputs[0].values;
  const auto is_infinite = [](double value) { return std::isinf(value); };
  convention.ties_fed += CountTies(*r);
  convention.clipped_fed += referee::ChoicesOf(call.node, call.AsObserved()).clipped;
  convention.infinities_fed += std::count_if(x.begin(), x.end(), is_infinite);

  if (const RoundingRule* rule = TieRuleOf(*r, *call.output)) convention.ties = rule->name;
  const bool as_declared = Explains(call, call);
  if (as_declared && r->has_blocks()) {
    convention.format =
        formats::FormatText(std::get<ops::Quantize>(call.node.op).quantizer->spec().settings);
  } else if (as_declared) {
    const double top = r->highest[0];
    const bool centred = r->lowest[0] == -top;
    convention.levels =
        centred ? absl::StrCat(-top, " to ", top) : absl::StrCat(top - r->lowest[0] + 1);
  }
  OpCall stale = call;
  stale.observed = call.operands.buffers;
  if (call.operands.context.training() && as_declared != Explains(stale, call)) {
    convention.scale = as_declared ? "new" : "old";
  }
}

void MeasureGradient(const OpCall& call, Convention& convention) {
  const Tensor& dx = *call.results[0];
  int64_t passed = 0;
  int64_t stopped = 0;
  for (int64_t i = 0; i < dx.size(); ++i) {
    if (std::abs(dx[i] - call.dy[i]) <= 2 * referee::kEpsilon * std::abs(call.dy[i])) {
      ++passed;
    } else if (dx[i] == 0) {
      ++stopped;
    }
  }
  if (passed + stopped < dx.size()) return;
  if (stopped > 0) {
    convention.gradient = passed > 0 ? "masked" : "zero";
  } else {
    convention.gradient = "straight through";
  }
}

// Only a quantizer that carries something from step to step has start values that matter.
std::string StartText(const Node& node, const TensorMap& start) {
  std::vector<std::string> values;
  for (const std::string& key : node.buffers) {
    const auto found = start.find(key);
    if (found == start.end() || found->second.size() == 0 || key.ends_with("_enabled")) continue;
    values.push_back(absl::StrCat(NameOf(key), " ", NumberText(found->second[0])));
  }
  return absl::StrJoin(values, ", ");
}

auto Traits(const Convention& c) {
  return std::tie(c.kind, c.format, c.ties, c.levels, c.rate, c.start, c.scale, c.gradient, c.eval);
}

void AddToGroup(Convention one, std::vector<Convention>& groups) {
  const auto group = std::find_if(groups.begin(), groups.end(), [&](const Convention& each) {
    return Traits(each) == Traits(one);
  });
  if (group == groups.end()) return groups.push_back(std::move(one));
  group->layers.push_back(one.layers[0]);
  group->ties_fed = std::min(group->ties_fed, one.ties_fed);
  group->clipped_fed = std::min(group->clipped_fed, one.clipped_fed);
  group->infinities_fed = std::min(group->infinities_fed, one.infinities_fed);
}

}  // namespace

std::vector<Convention> MeasureConventions(const Graph& probe, const TensorMap& start,
                                           const StepRecord& training, const StepRecord& eval) {
  const referee::Referee referee(probe);
  std::map<int, Convention> by_node;
  for (const StepRecord* record : {&eval, &training}) {
    for (const Entry& entry : ProbeEntries(probe, record->context.mode)) {
      if (entry.port > 0) continue;
      const std::optional<OpCall> call = RecordedCall(probe, referee, *record, entry, {});
      if (!call) continue;
      Convention& convention = by_node[entry.node];
      if (entry.phase == Phase::kObserve) MeasureObserver(*call, convention);
      if (entry.phase == Phase::kForward) MeasureRounding(*call, convention);
      if (entry.phase == Phase::kBackward) MeasureGradient(*call, convention);
    }
  }
  std::vector<Convention> groups;
  for (auto& [index, convention] : by_node) {
    const Node& node = probe.nodes[index];
    convention.layers = {node.name};
    convention.kind = std::get<ops::Quantize>(node.op).quantizer->spec().kind;
    if (!convention.rate.empty()) convention.start = StartText(node, start);
    AddToGroup(std::move(convention), groups);
  }
  return groups;
}

std::string ConventionText(const Convention& convention) {
  std::vector<std::string> traits;
  const auto add = [&](const char* before, const std::string& trait, const char* after = "") {
    if (!trait.empty()) traits.push_back(absl::StrCat(before, trait, after));
  };
  add("", convention.format);
  add("ties ", convention.ties);
  const bool range = convention.levels.find(' ') != std::string::npos;
  add(range ? "levels " : "", convention.levels, range ? "" : " levels");
  add("", convention.rate);
  add("starts at ", convention.start);
  add("", convention.scale, " scale");
  add("gradient ", convention.gradient);
  add("", convention.eval, " in eval");
  const size_t others = convention.layers.size() - 1;
  return absl::StrCat(convention.layers[0],
                      others > 0 ? absl::StrCat(" and ", others, " more") : "", ": ",
                      traits.empty() ? "no trait measured" : absl::StrJoin(traits, "; "));
}

}  // namespace qparity
