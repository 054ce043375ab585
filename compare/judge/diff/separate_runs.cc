#include "compare/judge/diff/separate_runs.h"

#include "compare/judge/run/capture.h"
#include "compare/judge/verdict/cause_ids.h"

namespace qparity {
namespace {

std::string FirstDifference(absl::string_view owner, Settings a, Settings b) {
  // Another order of the same operations, which only moves values that are next to a tie.
  a.erase("arithmetic");
  b.erase("arithmetic");
  for (const auto& [name, setting] : a) {
    const auto other = b.find(name);
    if (other == b.end() || other->second == setting) continue;
    return absl::StrCat(owner, " has ", name, " = ", SettingText(setting), " in the first run and ",
                        SettingText(other->second), " in the second");
  }
  return "";
}

// A counter moves in a training step, and by the same amount whatever the input.
std::set<std::string> Counters(const Graph& graph) {
  std::set<std::string> counters;
  const absl::StatusOr<ShapeMap> shapes = InferShapes(graph, InputShapes(graph, 2));
  if (!shapes.ok()) return counters;
  for (const Node& node : graph.nodes) {
    const auto* quantize = std::get_if<ops::Quantize>(&node.op);
    if (quantize == nullptr) continue;
    const auto formula = referee::FormulaFor(quantize->quantizer->spec());
    const auto state = quantize->quantizer->InitialState(shapes->at(node.inputs[0]));
    if (!formula.ok() || !state.ok()) continue;
    referee::QuantizerOperands operands;
    for (const NamedTensor& each : state->buffers) operands.buffers.emplace_back(each.value);
    for (const NamedTensor& each : state->parameters) operands.parameters.emplace_back(each.value);
    Both<std::vector<referee::Expected>> observed;
    for (const int trial : {0, 1}) {
      operands.x = referee::Array(shapes->at(node.inputs[0]), trial == 0 ? 300 : -7000);
      observed[trial] = (*formula)->Observe(operands);
    }
    for (size_t i = 0; i < node.buffers.size(); ++i) {
      const std::vector<double>& moved = observed[0][i].value.values;
      if (moved == observed[1][i].value.values && moved != operands.buffers[i].values) {
        counters.insert(node.BufferRecord(i));
      }
    }
  }
  return counters;
}

}  // namespace

std::string SettingsThatDiffer(const Graph& a, const Graph& b) {
  for (size_t i = 0; i < a.nodes.size(); ++i) {
    std::string difference =
        FirstDifference(a.nodes[i].name, OpSettings(a.nodes[i].op), OpSettings(b.nodes[i].op));
    if (!difference.empty()) return difference;
  }
  return FirstDifference("the optimizer", OptimizerSettings(a.optimizer),
                         OptimizerSettings(b.optimizer));
}

SeparateRuns::SeparateRuns(const PairJudge& judge, std::string settings, StartState start)
    : judge_(judge), settings_(std::move(settings)), start_(start) {}

void SeparateRuns::DropDriftedStart(std::vector<Entry>& entries, const Both<StepRecord>& records,
                                    Verdict& verdict) const {
  const size_t dropped = std::erase_if(entries, [&](const Entry& entry) {
    if (!entry.key.ends_with(kBeforeSuffix)) return false;
    const Tensor* a = records[0].Find(entry.key);
    const Tensor* b = records[1].Find(entry.key);
    return a != nullptr && b != nullptr && a->shape() == b->shape() &&
           !Identical(a->view(), b->view());
  });
  if (dropped == 0) return;
  if (start_ == StartState::kDrifted) {
    verdict.Note("the earlier stages have drifted, so a stage's start state was not compared");
  } else if (verdict.reason.empty()) {
    verdict.reason =
        "the runs come to this stage with different states, and only the earlier stages can tell "
        "drift from a fault; run the same stages with the whole folder as --baseline";
  }
}

std::optional<Finding> SeparateRuns::Judge(std::vector<Entry> entries, Both<StepRecord>& records,
                                           Verdict& verdict) {
  if (start_ != StartState::kEqual) DropDriftedStart(entries, records, verdict);
  const Graph& graph = judge_.auditor(0).graph();
  const bool captured = IsCaptured(records[0], graph) && IsCaptured(records[1], graph);
  if (captured) {
    if (auto reason = judge_.DeriveBounds(entries, records)) verdict.reason = *std::move(reason);
  }
  if (!captured && settings_.empty()) return JudgePartlyStored(entries, records, verdict);
  std::optional<Finding> finding = judge_.Judge(entries, records, verdict);
  if (finding && !settings_.empty()) {
    finding->side = "";
    finding->side_reason = "each side may be right for its own settings";
    finding->cause = cause::kSettingsDiffer;
    finding->explanation = settings_;
  }
  return finding;
}

std::optional<Finding> SeparateRuns::JudgePartlyStored(const std::vector<Entry>& entries,
                                                       const Both<StepRecord>& records,
                                                       Verdict& verdict) {
  const StepContext& context = records[0].context;
  std::optional<Finding> seen = judge_.Judge(entries, records, verdict);
  if (!seen || seen->kind != Finding::Kind::kValue || seen->phase == Phase::kStart) return seen;

  for (const int side : {0, 1}) {
    const Auditor& auditor = judge_.auditor(side);
    if (!IsCaptured(records[side], auditor.graph())) continue;
    if (auto wrong = judge_.Audit(side, auditor.Entries(context), records, verdict)) return wrong;
  }

  if (!counters_) counters_ = Counters(judge_.auditor(0).graph());
  std::vector<Entry> counting = entries;
  std::erase_if(counting, [&](const Entry& entry) { return !counters_->contains(entry.key); });
  Verdict uncounted{.sides = verdict.sides};
  if (auto miscounted = judge_.Judge(counting, records, uncounted)) return miscounted;

  if (verdict.reason.empty()) {
    verdict.reason = absl::StrCat(
        "the runs part at step ", context.step, " in ", seen->tensor,
        ", and without each op's inputs a rounding flip cannot be told from a fault; record both "
        "with --capture all");
  }
  return std::nullopt;
}

}  // namespace qparity
