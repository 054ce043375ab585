#include "compare/tools/report/comparer.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/strip.h"
#include "compare/judge/diff/by_graph.h"
#include "compare/judge/diff/by_name.h"
#include "compare/judge/diff/default_tolerance.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/judge/run/capture.h"
#include "compare/judge/verdict/mismatch.h"
#include "compare/storage/dump/suffixes.h"
#include "qparity/core.h"

namespace qparity::report {
namespace {

constexpr char kProbeSuffix[] = "@probe";

// Where a tensor's tolerance comes from if no rule gives one. With neither, none is known.
struct Tolerance {
  std::optional<std::vector<double>> bound;
  std::optional<ToleranceOverride> by_type;
};

std::vector<double> BoundsOf(const ComparedTensor& tensor, const Tolerance& tolerance) {
  const auto& [a, b] = tensor.values;
  std::vector<double> bounds;
  if (tolerance.by_type) {
    bounds.reserve(a.size());
    for (size_t i = 0; i < a.size(); ++i) {
      bounds.push_back(Allowance(*tolerance.by_type, a[i], b[i]));
    }
  } else if (const std::optional<std::vector<double>>& bound = tolerance.bound) {
    if (bound->size() == a.size()) return *bound;
    const double largest = bound->size() == 1 ? (*bound)[0] : 0;
    if (std::isfinite(largest)) bounds.assign(a.size(), largest);
  }
  return bounds;
}

Standing StandingOf(ComparedTensor& tensor, const Tolerance& tolerance) {
  if (!tensor.shapes[0] || tensor.shapes[0] != tensor.shapes[1]) return Standing::kMismatched;
  const auto& [a, b] = tensor.values;
  const auto same = [](double x, double y) { return Within(x, y, 0); };
  if (std::equal(a.begin(), a.end(), b.begin(), same) &&
      tensor.remainders[0] == tensor.remainders[1]) {
    return Standing::kEqual;
  }
  tensor.bounds = BoundsOf(tensor, tolerance);
  if (tensor.bounds.empty()) return Standing::kUnjudged;
  bool within = true;
  for (size_t i = 0; i < a.size(); ++i) {
    within = within && WithinExactly(tensor.Exact(0, i), tensor.Exact(1, i), tensor.bounds[i]);
    tensor.ratio = std::max(tensor.ratio, tensor.RatioAt(i));
  }
  return within ? Standing::kWithin : Standing::kOver;
}

void Measure(ComparedTensor& tensor, Tolerance tolerance, const Rules& rules) {
  const ToleranceOverride* given = rules.ToleranceFor(tensor.entry);
  if (given != nullptr && !tolerance.by_type) tolerance.by_type = *given;
  tensor.standing = StandingOf(tensor, tolerance);
  if (tensor.standing >= Standing::kOver && rules.MayAccept(tensor.entry) != nullptr) {
    tensor.standing = Standing::kAccepted;
  }
}

// Within a step of a user's model a difference spreads, and only a finding is a fault of its own.
void MarkFollowers(ComparedStep& step) {
  if (step.listing == nullptr) return;
  for (ComparedTensor& tensor : step.tensors) {
    const auto names_it = [&](const Finding& each) { return each.tensor == tensor.entry.key; };
    if (tensor.standing == Standing::kOver && absl::c_none_of(step.listing->findings, names_it)) {
      tensor.standing = Standing::kFollows;
    }
  }
}

}  // namespace

void ComparedTensor::Take(int side, ExactTensor tensor) {
  shapes[side] = std::move(tensor.shape);
  values[side] = std::move(tensor.values);
  remainders[side] = std::move(tensor.remainders);
}

long double ComparedTensor::Exact(int side, size_t index) const {
  const long double rounded = values[side][index];
  return rounded + (remainders[side].empty() ? 0 : remainders[side][index]);
}

double ComparedTensor::RatioAt(size_t index) const {
  const long double a = Exact(0, index);
  const long double b = Exact(1, index);
  if (WithinExactly(a, b, 0)) return 0;
  const double ratio = static_cast<double>(std::abs(a - b)) / (bounds.empty() ? 1 : bounds[index]);
  return std::isnan(ratio) ? INFINITY : ratio;
}

Comparer::Comparer(const RunFolder& run) : run_(run) {
  if (!ShareGraph(run.dumps)) return;
  const auto& [a, b] = run.dumps;
  // As in Diff, another run's settings excuse nothing.
  judge_.emplace(Both<Graph>{*a.header.graph, *(run.OneRun() ? b : a).header.graph},
                 Both<ElisionsByMode>{a.header.elided, b.header.elided}, run.rules);
}

std::vector<StepContext> Comparer::Steps() const {
  const std::vector<StepContext>& a = run_.dumps[0].reader->steps();
  const std::vector<StepContext>& b = run_.dumps[1].reader->steps();
  std::vector<StepContext> steps;
  std::set_union(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(steps),
                 [](const StepContext& x, const StepContext& y) { return x.step < y.step; });
  return steps;
}

bool Comparer::Holds(int side, int64_t step) const { return run_.dumps[side].reader->Holds(step); }

absl::StatusOr<ComparedStep> Comparer::Stored(const StepContext& context) const {
  const bool plain = run_.dumps[0].reader->plain() || run_.dumps[1].reader->plain();
  ComparedStep step{context};
  if (!plain && !(Holds(0, context.step) && Holds(1, context.step))) return step;
  if (judge_) {
    Both<StepRecord> records;
    Both<StepRecord> probes;
    for (const int side : {0, 1}) {
      QP_ASSIGN_OR_RETURN(records[side], run_.dumps[side].reader->Read(context.step));
      probes[side] = ExtractProbe(records[side]);
    }
    step = ByGraph(std::move(records), run_.OneRun());
    AddProbe(probes, step);
  } else {
    QP_ASSIGN_OR_RETURN(step, ByName(context));
    if (!plain) QP_RETURN_IF_ERROR(AddUncompared(step));
    const Finding* finding = run_.StoredFinding();
    if (!plain && finding != nullptr && finding->step == context.step) {
      QP_ASSIGN_OR_RETURN(step.listing, calls::ReadListing(run_.dumps, context.step));
      MarkFollowers(step);
      QP_RETURN_IF_ERROR(AddWrongCall(step));
    }
  }
  MarkFinding(step);
  return step;
}

ComparedStep Comparer::Replayed(Both<StepRecord> records) const {
  return ByGraph(std::move(records), /*has_bounds=*/false);
}

ComparedStep Comparer::ByGraph(Both<StepRecord> records, bool has_bounds) const {
  const Auditor& auditor = judge_->auditor(0);
  ComparedStep step{records[0].context};
  step.whole = IsCaptured(records[0], auditor.graph()) && IsCaptured(records[1], auditor.graph());
  const std::vector<Entry> entries = StoredEntries(auditor, records);
  if (!has_bounds && step.whole && records[0].context.mode == records[1].context.mode) {
    judge_->DeriveBounds(entries, records);
    has_bounds = true;
  }
  for (const Entry& entry : entries) {
    ComparedTensor& tensor = step.tensors.emplace_back(FromRecords(entry, records, has_bounds));
    if (judge_->Elided(step.context.mode).contains(entry.key)) {
      tensor.standing = Standing::kFused;
    }
    // The state that a step leaves repeats tensors that it reported, unless it is wrong.
    const Finding* found = run_.StoredFinding();
    const bool suspect =
        found != nullptr && found->phase == Phase::kEnd && found->layer == entry.layer;
    if (entry.phase == Phase::kEnd && tensor.standing <= Standing::kWithin && !suspect) {
      step.tensors.pop_back();
    }
  }
  step.records = std::move(records);
  return step;
}

ComparedTensor Comparer::FromRecords(const Entry& entry, const Both<StepRecord>& records,
                                     bool has_bounds, const Both<ExactTensors>& wide) const {
  ComparedTensor tensor{entry};
  Tolerance tolerance;
  if (has_bounds) {
    tolerance.bound = FindExactBound(records, wide, entry.key).value_or(ExactTensor()).values;
  }
  for (const int side : {0, 1}) {
    if (auto own = FindExact(records[side], wide[side], entry.key))
      tensor.Take(side, *std::move(own));
  }
  Measure(tensor, std::move(tolerance), run_.rules);
  return tensor;
}

absl::StatusOr<ComparedStep> Comparer::ByName(const StepContext& context) const {
  const bool plain = run_.dumps[0].reader->plain() || run_.dumps[1].reader->plain();
  ComparedStep step{context};
  std::map<std::string, size_t> places;
  std::map<std::string, Both<DumpReader::Stored>> described;
  Both<StepRecord> records;
  for (const int side : {0, 1}) {
    if (!Holds(side, context.step)) continue;
    DumpReader& reader = *run_.dumps[side].reader;
    if (run_.OneRun()) {
      QP_ASSIGN_OR_RETURN(records[side], reader.Read(context.step));
    }
    QP_ASSIGN_OR_RETURN(const auto listed, reader.List(context.step));
    for (const DumpReader::Stored& stored : listed) {
      const std::string suffix = stored.key.substr(BaseKey(stored.key).size());
      const bool state = suffix == kAfterSuffix ||
                         (suffix == kBeforeSuffix && context.step == reader.steps().front().step);
      if (!reader.plain() && !suffix.empty() && (plain || !state)) continue;
      const auto [place, is_new] = places.emplace(stored.key, step.tensors.size());
      if (is_new) step.tensors.push_back({EntryFor(stored.key)});
      described[stored.key][side] = stored;
      if (run_.OneRun()) continue;
      QP_ASSIGN_OR_RETURN(ExactTensor exact, ReadAllDigits(reader, context.step, stored));
      if (OneIsRounded(run_.dumps)) RoundToFloat32(exact);
      step.tensors[place->second].Take(side, std::move(exact));
    }
  }
  Both<ExactTensors> wide;
  if (run_.OneRun()) {
    QP_ASSIGN_OR_RETURN(wide, ReadWide(run_.dumps, context.step));
  }
  for (ComparedTensor& tensor : step.tensors) {
    const Both<DumpReader::Stored>& stored = described[tensor.entry.key];
    if (run_.OneRun()) tensor = FromRecords(tensor.entry, records, /*has_bounds=*/true, wide);
    tensor.types = {stored[0].type, stored[1].type};
    if (!run_.OneRun()) {
      NamedPair pair = {context.step, stored};
      for (const int side : {0, 1}) pair.tensors[side].values = tensor.values[side];
      const ToleranceOverride by_type =
          ToleranceOf(pair, run_.rules.ToleranceFor(tensor.entry), *run_.dumps[0].reader);
      Measure(tensor, {.by_type = by_type}, run_.rules);
      continue;
    }
    for (const OpenedDump& dump : run_.dumps) {
      if (dump.header.elided.In(context.mode).contains(tensor.entry.key)) {
        tensor.standing = Standing::kFused;
      }
    }
  }
  return step;
}

// Digests and computed scales.
absl::Status Comparer::AddUncompared(ComparedStep& step) const {
  const int64_t number = step.context.step;
  std::map<std::string, ComparedTensor> found;
  for (const int side : {0, 1}) {
    DumpReader& reader = *run_.dumps[side].reader;
    QP_ASSIGN_OR_RETURN(const auto listed, reader.List(number));
    for (const DumpReader::Stored& stored : listed) {
      absl::string_view key = stored.key;
      if (absl::ConsumeSuffix(&key, kDigestSuffix)) {
        QP_ASSIGN_OR_RETURN(found[std::string(key)].digests[side], ReadDigest(reader, number, key));
      } else if (absl::EndsWith(key, kComputedSuffix)) {
        QP_ASSIGN_OR_RETURN(ExactTensor exact, ReadAllDigits(reader, number, stored));
        found[stored.key].Take(side, std::move(exact));
      }
    }
  }
  const Finding* finding = run_.StoredFinding();
  const bool agreed = run_.OneRun() && (finding == nullptr || number < finding->step);
  for (auto& [key, tensor] : found) {
    const bool computed = key.ends_with(kComputedSuffix);
    tensor.entry = EntryFor(std::string(absl::StripSuffix(key, kComputedSuffix)));
    if (computed) tensor.entry.phase = Phase::kObserve;
    const auto& [a, b] = tensor.digests;
    const bool equal = a || b ? a && b && a->SameTensor(*b) : tensor.values[0] == tensor.values[1];
    tensor.standing = agreed && !computed ? Standing::kWithin : Standing::kShown;
    if (equal) tensor.standing = Standing::kEqual;
    step.tensors.push_back(std::move(tensor));
  }
  return absl::OkStatus();
}

// A finding in a call's own result names no tensor that the sides were compared in.
absl::Status Comparer::AddWrongCall(ComparedStep& step) const {
  if (step.listing == nullptr) return absl::OkStatus();
  const Finding& finding = *run_.StoredFinding();
  const auto named = [&](const auto& each) { return BaseKey(each.entry.key) == finding.tensor; };
  if (absl::c_any_of(step.tensors, named)) return absl::OkStatus();
  ComparedTensor& tensor = step.tensors.emplace_back(ComparedTensor{
      .entry = {finding.tensor, finding.layer, finding.phase}, .standing = Standing::kOver});
  const auto stop = absl::c_find_if(step.listing->stops,
                                    [](const calls::Stop& each) { return each.finding == 0; });
  for (int side = 0; side < 2 && stop != step.listing->stops.end(); ++side) {
    DumpReader& reader = *run_.dumps[side].reader;
    QP_ASSIGN_OR_RETURN(const auto listed, reader.List(step.context.step));
    for (const DumpReader::Stored& stored : listed) {
      if (stored.key != stop->values[side]) continue;
      QP_ASSIGN_OR_RETURN(ExactTensor exact, ReadAllDigits(reader, step.context.step, stored));
      tensor.Take(side, std::move(exact));
      tensor.types[side] = stored.type;
    }
  }
  return absl::OkStatus();
}

void Comparer::AddProbe(const Both<StepRecord>& probes, ComparedStep& step) const {
  const Finding* finding = run_.StoredFinding();
  if (finding == nullptr || probes[0].tensors.empty() || probes[1].tensors.empty()) return;
  const Graph graph = ProbeGraph(judge_->auditor(0).graph());
  for (const Entry& entry : ProbeEntries(graph, probes[0].context.mode)) {
    if (entry.layer != finding->layer) continue;
    step.tensors.push_back(FromRecords(entry, probes, /*has_bounds=*/true));
    step.tensors.back().entry.key += kProbeSuffix;
  }
}

void Comparer::MarkFinding(ComparedStep& step) const {
  const Finding* finding = run_.StoredFinding();
  if (finding == nullptr || finding->step != step.context.step) return;
  for (ComparedTensor& tensor : step.tensors) {
    const std::string& key = tensor.entry.key;
    if (key != finding->tensor && BaseKey(key) != finding->tensor) continue;
    // A name does not tell the phase, except that of the state around a step.
    const auto around = [](Phase phase) { return phase == Phase::kStart || phase == Phase::kEnd; };
    const bool told = judge_ || around(tensor.entry.phase) || around(finding->phase);
    if (told && tensor.entry.phase != finding->phase) continue;
    if (judge_ && finding->probe != key.ends_with(kProbeSuffix)) continue;
    tensor.is_finding = true;
    if (tensor.standing < Standing::kOver || tensor.standing == Standing::kAccepted) {
      const bool shared = finding->kind == Finding::Kind::kAudit && !finding->judged_alone;
      tensor.standing = shared ? Standing::kWrong : Standing::kOver;
    }
    // A fault may first show in a tensor of a later layer, whose row then has it too.
    if (step.listing != nullptr && tensor.entry.layer != finding->layer) {
      ComparedTensor there = tensor;
      there.entry = {Key(finding->layer, "shows in " + key), finding->layer, finding->phase};
      step.tensors.push_back(std::move(there));
    }
    return;
  }
}

}  // namespace qparity::report
