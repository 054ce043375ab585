#include "compare/judge/run/capture.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "absl/strings/strip.h"

namespace qparity {
namespace {

constexpr absl::string_view kProbeSuffix = "@probe";
// A run's last step also probes the mode that it never ran in, so a probe has a mode of its own.
constexpr char kProbeTrainsKey[] = "run@probe_trains";

Tensor Largest(const Tensor& bounds) {
  float largest = 0;
  for (const float bound : bounds) largest = std::fmax(largest, bound);
  return Tensor::Scalar(largest);
}

}  // namespace

absl::Status WriteStep(DumpWriter& dump, const Auditor& auditor, const StepRecord& record,
                       Capture capture, const StepRecord* probe, bool stops) {
  std::vector<KeyedView> tensors;
  std::deque<Tensor> scalars;
  const auto add = [&](const std::string& key) {
    if (const Tensor* tensor = record.Find(key)) tensors.push_back({key, tensor->view()});
  };
  const auto mark = [&](const char* key) {
    tensors.push_back({key, scalars.emplace_back(Tensor::Scalar(1)).view()});
  };
  const bool all = capture != Capture::kEssentials;
  if (all || record.context.step % kCheckpointEvery == 0) {
    for (const auto& each : record.tensors) {
      if (each.first.ends_with(kBeforeSuffix)) add(each.first);
    }
  }
  for (const Entry& entry :
       all ? auditor.Entries(record.context) : auditor.Essentials(record.context.mode)) {
    if (!entry.key.ends_with(kBeforeSuffix)) add(entry.key);
    if (all) add(AdoptedKey(entry.key));
    const Tensor* bound = record.Find(BoundKey(entry.key));
    if (bound == nullptr) continue;
    if (capture != Capture::kEvidence) bound = &scalars.emplace_back(Largest(*bound));
    tensors.push_back({BoundKey(entry.key), bound->view()});
  }
  if (probe != nullptr) {
    for (const auto& [key, tensor] : probe->tensors) {
      tensors.push_back({absl::StrCat(key, kProbeSuffix), tensor.view()});
    }
    if (probe->context.training()) mark(kProbeTrainsKey);
  }
  if (stops) mark(kStoppedKey);
  return dump.Append(record.context, tensors);
}

bool IsCaptured(const StepRecord& stored, const Graph& graph) {
  const auto stores = [&](const ModelInput& input) { return stored.Find(InputKey(input.name)); };
  return std::all_of(graph.inputs.begin(), graph.inputs.end(), stores) &&
         stored.Find(graph.output) != nullptr;
}

StepRecord ExtractProbe(StepRecord& stored) {
  StepRecord probe{stored.context};
  probe.context.mode = stored.Find(kProbeTrainsKey) != nullptr ? Mode::kTrain : Mode::kEval;
  for (auto each = stored.tensors.begin(); each != stored.tensors.end();) {
    if (absl::string_view key = each->first; absl::ConsumeSuffix(&key, kProbeSuffix)) {
      probe.tensors[std::string(key)] = std::move(each->second);
      each = stored.tensors.erase(each);
    } else {
      ++each;
    }
  }
  return probe;
}

TensorMap StateBefore(const StepRecord& stored) {
  TensorMap state;
  for (const auto& [key, tensor] : stored.tensors) {
    if (key.ends_with(kBeforeSuffix)) state[std::string(BaseKey(key))] = tensor;
  }
  return state;
}

}  // namespace qparity
