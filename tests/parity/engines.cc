#include "tests/parity/engines.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "compare/oracles/referee/replay.h"
#include "qparity/eager.h"
#include "qparity/static.h"
#include "tests/support/status.h"
#include "tests/support/within_bound.h"

namespace qparity::testing {

Side Eager(const std::string& backend) {
  return {"eager_" + backend, [=](const Graph& graph, uint64_t seed) {
            return eager::MakeEngine(graph, seed, Must(MakeKernels(backend)));
          }};
}

Side Static(const std::string& backend, const std::vector<std::string>& disabled_passes) {
  std::string name = "static_" + backend;
  if (!disabled_passes.empty()) name += "_without_" + absl::StrJoin(disabled_passes, "_");
  return {name, [=](const Graph& graph, uint64_t seed) {
            return compiled::MakeEngine(graph, seed,
                                        {.kernels = Must(MakeKernels(backend)),
                                         .disabled_passes = disabled_passes,
                                         .poison_arena = true});
          }};
}

std::vector<Side> EverySide() {
  std::vector<Side> sides = {Static("plain", {"all"})};
  for (const std::string& backend : KernelBackends()) {
    sides.push_back(Eager(backend));
    sides.push_back(Static(backend));
  }
  return sides;
}

StepContext ContextOfStep(int64_t step) {
  return {.step = step, .mode = step == 2 ? Mode::kEval : Mode::kTrain};
}

std::string AuditErrors(const Graph& graph, const StepRecord& record, const Elisions& elided) {
  const referee::Referee referee(graph);
  std::string errors;
  for (const Entry& entry : Outline(graph, record.context.mode)) {
    if (elided.contains(entry.key)) continue;
    const Tensor* found = record.Find(entry.key);
    const referee::Expected expected = Must(referee.Expect(record, entry, elided));
    if (found == nullptr || found->shape() != expected.value.shape) {
      absl::StrAppend(&errors, entry.key, " is missing or has another shape\n");
      continue;
    }
    for (int64_t i = 0; i < found->size(); ++i) {
      if (ShareOfBound((*found)[i], expected, i) <= 1) continue;
      absl::StrAppendFormat(&errors, "step %d: %s[%d] is %.9g, not %.9g +- %.3g\n",
                            record.context.step, entry.key, i, (*found)[i], expected.value[i],
                            expected.bound[i]);
      break;
    }
  }
  return errors;
}

}  // namespace qparity::testing
