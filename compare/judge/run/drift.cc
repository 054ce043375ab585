#include "compare/judge/run/drift.h"

#include <cmath>

namespace qparity {
namespace {

double RelativeDistance(const std::vector<std::string>& keys, const Both<StepRecord>& records) {
  double distance = 0;
  double length = 0;
  for (const std::string& key : keys) {
    const Tensor* a = records[0].Find(key);
    const Tensor* b = records[1].Find(key);
    if (a == nullptr || b == nullptr || a->shape() != b->shape()) continue;
    for (int64_t i = 0; i < a->size(); ++i) {
      const double value = (*a)[i];
      distance += (value - (*b)[i]) * (value - (*b)[i]);
      length += value * value;
    }
  }
  return distance == 0 ? 0 : std::sqrt(distance / length);
}

}  // namespace

Drift MeasureDrift(const Auditor& auditor, const Both<StepRecord>& records) {
  std::vector<std::string> weights;
  std::vector<std::string> gradients;
  for (const Entry& entry : auditor.Essentials(Mode::kTrain)) {
    if (entry.subject.empty()) continue;
    weights.push_back(entry.subject);
    gradients.push_back(entry.key);
  }
  return {records[0].context.step, RelativeDistance(weights, records),
          RelativeDistance(gradients, records), RelativeDistance({auditor.graph().loss}, records)};
}

}  // namespace qparity
