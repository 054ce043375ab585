#include "compare/tools/debug/frame.h"

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "compare/judge/diagnosis/diagnosis.h"
#include "compare/judge/diff/by_name.h"
#include "compare/judge/diff/run_verdict.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/oracles/quantizers/low_bit.h"
#include "engine/core/text.h"

namespace qparity::debug {
namespace {

constexpr std::array kStageNames = {"observe",   "update",     "block_scale", "scale",    "clip",
                                    "round",     "dequantize", "forward",     "backward", "sum",
                                    "optimizer", "start",      "end"};

Stage StageOf(Phase phase) {
  switch (phase) {
    case Phase::kStart:
      return Stage::kStart;
    case Phase::kObserve:
      return Stage::kUpdate;
    case Phase::kForward:
      return Stage::kForward;
    case Phase::kBackward:
      return Stage::kBackward;
    case Phase::kSum:
      return Stage::kSum;
    case Phase::kOptimizer:
      return Stage::kOptimizer;
    case Phase::kEnd:
      return Stage::kEnd;
  }
  return Stage::kForward;
}

bool Covers(absl::string_view wanted, absl::string_view layer) {
  return wanted == layer || MatchesPattern(wanted, layer) ||
         absl::StartsWith(layer, absl::StrCat(wanted, "."));
}

}  // namespace

const char* StageName(Stage stage) { return kStageNames[static_cast<size_t>(stage)]; }
std::vector<std::string> StageNames() { return {kStageNames.begin(), kStageNames.end()}; }

bool Stop::In(absl::string_view layer) const {
  return Covers(layer, entry.layer) || (!fused_head.empty() && Covers(layer, fused_head));
}

Stage Stop::pass() const {
  if (stage <= Stage::kForward) return Stage::kForward;
  return stage == Stage::kSum ? Stage::kBackward : stage;
}

absl::string_view OwnerOf(absl::string_view layer) {
  return absl::EndsWith(layer, "_quant") ? layer.substr(0, layer.rfind('.')) : layer;
}

bool HasBlocks(const Node& quantizer) {
  return referee::LowBitFormatOf(std::get<ops::Quantize>(quantizer.op).quantizer->spec())
      .has_value();
}

Frame::Frame(Parts parts) : parts_(std::move(parts)) {
  if (listing() != nullptr) {
    for (const auto& [name, as] : listing()->names) stored()->Name(name, as);
    for (const calls::Stop& listed : listing()->stops) AddListed(listed);
    return;
  }
  if (graph() == nullptr) {
    for (const std::string& key : parts_.order) AddStops(EntryFor(key));
    return;
  }
  parts_.elided = judge()->Elided(context().mode);
  parts_.rules = judge()->rules();
  if (probe())
    parts_.note = "a probe feeds each quantizer built inputs: ties, and values beyond its range";
  const std::vector<Entry> entries = probe() ? ProbeEntries(*graph(), context().mode)
                                             : judge()->auditor(kLeader).Entries(context());
  for (const Entry& entry : entries) AddStops(entry);
}

void Frame::AddStops(const Entry& entry) {
  Stop stop{StageOf(entry.phase), entry, entry.key};
  const bool carried = entry.phase == Phase::kStart || entry.phase == Phase::kEnd;
  if (graph() == nullptr) {
    stop.result = !carried;
    stops_.push_back(std::move(stop));
    return;
  }
  stop.quiet = carried && entry.layer != kDataLayer;
  stop.result = entry.phase == Phase::kOptimizer ? entry.key == entry.subject
                                                 : entry.phase != Phase::kObserve && !stop.quiet &&
                                                       !elided().contains(entry.key);
  const auto add_inner = [&](Stage stage, const char* name) {
    stops_.push_back({stage, entry, Key(entry.layer, name)});
  };
  if (stop.pass() == Stage::kForward) {
    const Node& node = graph()->nodes[entry.node];
    const bool quantizes = std::holds_alternative<ops::Quantize>(node.op);
    if (quantizes && (stops_.empty() || stops_.back().entry.node != entry.node)) {
      add_inner(Stage::kObserve, kInputName);
    }
    if (quantizes && entry.phase == Phase::kForward) {
      if (HasBlocks(node)) add_inner(Stage::kBlockScale, kBlockScaleName);
      add_inner(Stage::kScale, kScaledName);
      add_inner(Stage::kClip, kClippedName);
      add_inner(Stage::kRound, HasBlocks(node) ? kCodeName : kLevelName);
      stop.stage = Stage::kDequantize;
    }
    if (!node.inputs.empty() && elided().contains(node.inputs[0])) {
      stop.fused_head = std::string(LayerOf(node.inputs[0]));
    }
  }
  stops_.push_back(std::move(stop));
}

void Frame::AddListed(const calls::Stop& listed) {
  const std::string& key = listed.entry.key;
  Stop stop{StageOf(listed.entry.phase), listed.entry, key};
  const auto* named = std::find(kStageNames.begin(), kStageNames.end(), listed.stage);
  if (named != kStageNames.end()) stop.stage = static_cast<Stage>(named - kStageNames.begin());
  stop.quiet = stop.stage == Stage::kStart || stop.stage == Stage::kEnd;
  stop.result = !stop.quiet && !listed.inside;
  stop.listed = &listed;
  if (listed.is_call) {
    stored()->Name(key, listed.values);
    stored()->Name(ExpectedKey(key), listed.expected);
    for (const auto& [name, as] : listed.operands) stored()->Name(OperandKey(key, name), as);
  }
  if (listed.is_call || listed.finding != calls::kNone || Holds(key)) stops_.push_back(stop);
}

const Both<ExactTensors>& Frame::wide() const {
  static const Both<ExactTensors> none;
  return stored() ? stored()->wide() : none;
}

const Tensor* Frame::TensorOf(int side, const std::string& key) const {
  if (stored()) stored()->Fetch(key);
  return records()[side].Find(key);
}

bool Frame::Holds(const std::string& key) const {
  return stored() ? stored()->Holds(key) : TensorOf(kFollower, key) || TensorOf(kLeader, key);
}

DType Frame::TypeOf(int side, const std::string& key) const {
  return stored() ? stored()->TypeOf(side, key) : DType::kFloat32;
}

bool Frame::Changed(const std::string& key) const {
  return stored() ? stored()->Replaced(key) : parts_.changed.contains(key);
}

const Graph* Frame::graph() const {
  return judge() == nullptr ? nullptr : &judge()->auditor(kLeader).graph();
}

const Node* Frame::Quantizer(absl::string_view layer) const {
  const Node* node = graph() == nullptr ? nullptr : graph()->FindNode(layer);
  return node != nullptr && std::holds_alternative<ops::Quantize>(node->op) ? node : nullptr;
}

std::optional<int> Frame::Find(absl::string_view key) const {
  const auto found =
      std::find_if(stops_.begin(), stops_.end(), [&](const Stop& stop) { return stop.key == key; });
  if (found == stops_.end()) return std::nullopt;
  return static_cast<int>(found - stops_.begin());
}

std::vector<std::string> Frame::Layers() const {
  std::vector<std::string> layers;
  std::set<std::string> seen;
  for (const bool quiet : {false, true}) {
    for (const Stop& stop : stops_) {
      if (stop.quiet != quiet) continue;
      for (const std::string& layer : {std::string(OwnerOf(stop.entry.layer)), stop.entry.layer}) {
        if (seen.insert(layer).second) layers.push_back(layer);
      }
    }
  }
  return layers;
}

std::optional<Finding> Frame::Compare(const Stop& stop) {
  const Entry& entry = stop.entry;
  Verdict verdict{.sides = sides()};
  if (judge() != nullptr) {
    judge()->DeriveBounds({entry}, parts_.records);
    std::optional<Finding> finding = judge()->Judge({entry}, records(), verdict);
    if (finding && parts_.recalled) SettleCause(*parts_.recalled, *finding);
    return finding;
  }
  if (stop.listed != nullptr && stop.listed->finding != calls::kNone) {
    const Finding& finding = listing()->findings[stop.listed->finding];
    const bool gone = parts_.fixed && stop.listed->finding == 0;
    if (gone || (!parts_.as_checked && Excuses(rules(), finding, verdict))) return std::nullopt;
    return finding;
  }
  // The check has judged every tensor that leads to its findings, and those after them follow.
  if (stop.is_call() || parts_.as_checked || Changed(entry.key)) return std::nullopt;
  for (const std::string& key : {entry.key, BoundKey(entry.key)}) stored()->Fetch(key);
  std::optional<Difference> found =
      JudgeStep({entry}, elided(), records(), rules(), verdict, nullptr, wide());
  if (!found) return std::nullopt;
  const std::optional<Finding>& recalled = parts_.recalled;
  // Without a graph, a key tells the state around a step from what is made in it, and no more.
  const auto moment = [](Phase phase) {
    return phase == Phase::kStart || phase == Phase::kEnd ? phase : Phase::kForward;
  };
  if (recalled && recalled->step == step() && recalled->tensor == found->finding.tensor &&
      moment(recalled->phase) == moment(entry.phase)) {
    return recalled;
  }
  return std::move(found->finding);
}

std::optional<Finding> Frame::Audit(const Entry& entry) const {
  if (judge() == nullptr || Changed(entry.key)) return std::nullopt;
  Verdict own{.sides = sides()};
  return judge()->Audit(kLeader, {entry}, records(), own);
}

const std::optional<Finding>& Frame::FindingAt(int stop, bool audit) {
  const Stop& at = stops_[stop];
  const auto [compared, is_new] = compared_.try_emplace(stop);
  if (is_new && at.reported()) compared->second = Compare(at);
  if (compared->second || !audit || !at.reported()) return compared->second;
  if (!audited_.contains(stop)) audited_[stop] = Audit(at.entry);
  return audited_[stop];
}

// A listing marks the call to blame as well as the tensor that the verdict names. That tensor is
// the place to begin, unless it lies in a later layer.
int Frame::TensorOfFinding(int stop) const {
  for (int later = stop; stops_[stop].is_call() && later < std::ssize(stops_); ++later) {
    const Stop& each = stops_[later];
    if (!each.is_call() && each.listed->finding == stops_[stop].listed->finding &&
        each.entry.layer == stops_[stop].entry.layer) {
      return later;
    }
  }
  return stop;
}

std::optional<int> Frame::FirstFinding(absl::string_view layer) {
  for (const bool audit : {false, true}) {
    for (int stop = 0; stop < std::ssize(stops_); ++stop) {
      if (stops_[stop].In(layer) && FindingAt(stop, audit)) return TensorOfFinding(stop);
    }
  }
  return std::nullopt;
}

std::string StepText(const Frame& frame) {
  return absl::StrCat("step ", frame.step(), " (", ModeName(frame.context().mode),
                      frame.probe() ? ", probe)" : ")");
}

std::string OperandKey(const std::string& stop, const std::string& argument) {
  return absl::StrCat(stop, ":", argument);
}

std::string ExpectedKey(const std::string& stop) { return stop + "@float64"; }

absl::Status NeedsCalls(absl::string_view what) {
  return absl::FailedPreconditionError(absl::StrCat(
      what,
      " needs the step's calls, and the dumps hold only its tensors; qparity.check stores "
      "those of a step in which a call diverges, and of every step with capture=\"all\""));
}

}  // namespace qparity::debug
