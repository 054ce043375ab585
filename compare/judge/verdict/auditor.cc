#include "compare/judge/verdict/auditor.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "compare/judge/verdict/mismatch.h"
#include "engine/core/thread_pool.h"
#include "engine/model/gradient_keys.h"

namespace qparity {
namespace {

std::vector<std::string> StateKeys(const Graph& graph) {
  std::vector<std::string> keys;
  keys.reserve(graph.variables.size());
  for (const Variable& variable : graph.variables) keys.push_back(variable.key);
  for (const Variable* parameter : TrainedParameters(graph)) {
    for (const OptimizerSlot& slot : OptimizerSlots(graph.optimizer)) {
      keys.push_back(SlotKey(parameter->key, slot.name));
    }
  }
  return keys;
}

referee::Expected Exactly(const Tensor& tensor) {
  referee::Expected expected(tensor.shape());
  expected.value = referee::Array(tensor);
  return expected;
}

}  // namespace

Auditor::Auditor(Graph graph)
    : graph_(std::move(graph)),
      referee_(graph_),
      train_(MakeLists(Mode::kTrain)),
      eval_(MakeLists(Mode::kEval)) {}

Auditor::Lists Auditor::MakeLists(Mode mode) const {
  Lists lists;
  const auto add = [&](const Entry& entry) {
    lists.first_step.push_back(entry);
    lists.later_steps.push_back(entry);
  };
  for (const ModelInput& input : graph_.inputs) {
    add({InputKey(input.name), kDataLayer, Phase::kStart});
  }
  const std::vector<std::string> state = StateKeys(graph_);
  for (const std::string& key : state) {
    lists.first_step.push_back({BeforeKey(key), std::string(LayerOf(key)), Phase::kStart});
    lists.last_report[AfterKey(key)] = BeforeKey(key);
  }
  const GradientKeys gradients(graph_);
  std::set<std::string> essential = {graph_.loss};
  for (const Variable* each : TrainedParameters(graph_))
    essential.insert(*gradients.Total(each->key));
  for (const Entry& entry : Outline(graph_, mode)) {
    add(entry);
    if (entry.phase == Phase::kObserve) {
      lists.last_report[AfterKey(graph_.nodes[entry.node].buffers[entry.port])] = entry.key;
    } else if (entry.phase == Phase::kOptimizer) {
      lists.last_report[AfterKey(entry.key)] = entry.key;
    }
    if (entry.phase == Phase::kObserve || essential.contains(entry.key)) {
      lists.essentials.push_back(entry);
    }
  }
  for (const std::string& key : state) add({AfterKey(key), std::string(LayerOf(key)), Phase::kEnd});
  return lists;
}

const std::vector<Entry>& Auditor::Entries(const StepContext& context) const {
  const Lists& lists = ByMode(context.mode);
  return context.step == 0 ? lists.first_step : lists.later_steps;
}

CallSite Auditor::CallOf(const Entry& entry) const {
  return {entry.node < 0 ? "" : OpType(graph_.nodes[entry.node].op)};
}

Elisions Auditor::Permitted(Mode mode, Elisions elided) const {
  elided.erase(graph_.output);
  for (const Entry& entry : Essentials(mode)) elided.erase(entry.key);
  for (const Entry& entry : ByMode(mode).first_step) {
    if (entry.node < 0 && entry.phase != Phase::kSum) elided.erase(entry.key);
  }
  return elided;
}

absl::StatusOr<referee::Expected> Auditor::ExpectStart(const StepRecord& record,
                                                       const Entry& entry) const {
  const Tensor* recorded = record.Find(entry.key);
  if (entry.layer == kDataLayer || recorded == nullptr) return absl::NotFoundError(entry.key);
  const Variable* variable = graph_.FindVariable(BaseKey(entry.key));
  // What is no variable is an optimizer slot.
  if (variable == nullptr) return referee::Expected(recorded->shape());
  const Tensor start = StartValue(*variable, record.context.seed);
  if (std::isnan(start[0])) return absl::NotFoundError("the graph does not hold the start value");
  referee::Expected expected = Exactly(start);
  if (variable->initializer.kind == Initializer::Kind::kNormal) {
    // Another machine's log and cos may round the other way.
    for (int64_t i = 0; i < start.size(); ++i) {
      expected.bound[i] = 2 * referee::kEpsilon * std::abs(start[i]);
    }
  }
  return expected;
}

absl::StatusOr<referee::Expected> Auditor::Expect(const StepRecord& record, const Entry& entry,
                                                  const Elisions& elided) const {
  if (entry.phase == Phase::kStart) return ExpectStart(record, entry);
  if (entry.phase != Phase::kEnd) return referee_.Expect(record, entry, elided);
  const Tensor* last = record.Used(ByMode(record.context.mode).last_report.at(entry.key));
  if (last == nullptr) return absl::NotFoundError(entry.key);
  return Exactly(*last);
}

bool Auditor::SameInputs(const Both<StepRecord>& records, const Entry& entry,
                         const Elisions& elided) const {
  if (entry.phase == Phase::kStart) return true;
  const std::vector<std::string> keys =
      entry.phase == Phase::kEnd
          ? std::vector{ByMode(records[0].context.mode).last_report.at(entry.key)}
          : referee_.Inputs(entry, elided);
  return std::all_of(keys.begin(), keys.end(), [&](const std::string& key) {
    const Tensor* a = records[0].Used(key);
    const Tensor* b = records[1].Used(key);
    return a != nullptr && b != nullptr && Identical(a->view(), b->view());
  });
}

std::vector<Entry> Auditor::StateInDoubt(const StepRecord& record, ThreadPool* pool) const {
  const Lists& lists = ByMode(record.context.mode);
  std::vector<std::vector<referee::Expected>> buffers(graph_.nodes.size());
  ThreadPool::ForEach(pool, buffers.size(), [&](size_t node) {
    auto expected = referee_.ExpectBuffers(record, static_cast<int>(node));
    if (expected.ok()) buffers[node] = *std::move(expected);
  });
  const auto in_doubt = [&](const Entry& entry) {
    if (entry.phase != Phase::kObserve && entry.phase != Phase::kEnd) return false;
    const Tensor* actual = record.Find(entry.key);
    if (actual == nullptr) return false;
    if (entry.phase == Phase::kEnd) {
      const Tensor* last = record.Used(lists.last_report.at(entry.key));
      return last != nullptr && !Identical(last->view(), actual->view());
    }
    if (buffers[entry.node].empty()) return false;
    const referee::Expected& expected = buffers[entry.node][entry.port];
    return actual->shape() != expected.value.shape || FindMismatch(*actual, expected).has_value();
  };
  std::vector<Entry> entries;
  std::copy_if(lists.later_steps.begin(), lists.later_steps.end(), std::back_inserter(entries),
               in_doubt);
  return entries;
}

Auditor::Audited Auditor::Audit(const StepRecord& record, const Entry& entry,
                                const Elisions& elided, const Rules& rules) const {
  const Tensor* actual = record.Find(entry.key);
  if (actual == nullptr || elided.contains(entry.key)) return {};
  absl::StatusOr<referee::Expected> expected = Expect(record, entry, elided);
  if (!expected.ok()) return {};
  if (auto finding = LayoutFinding(record.context, entry, {"recorded", "referee"},
                                   {&actual->shape(), &expected->value.shape})) {
    return {true, std::move(finding)};
  }
  if (const ToleranceOverride* tolerance = rules.ToleranceFor(entry)) {
    // An override is for the two sides; it must not hold one of them to more than float32 can.
    for (int64_t i = 0; i < actual->size(); ++i) {
      expected->bound[i] += Allowance(*tolerance, (*actual)[i], expected->value[i]);
    }
  }
  const std::optional<Mismatch> mismatch = FindMismatch(*actual, *expected);
  if (!mismatch) return {true};
  Finding finding = ValueFinding(record.context, entry, actual->shape(), *mismatch);
  finding.kind = Finding::Kind::kAudit;
  finding.expected = mismatch->values[1];
  return {true, std::move(finding)};
}

}  // namespace qparity
