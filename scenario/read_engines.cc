#include "scenario/read_engines.h"

#include "qparity/kernels.h"
#include "qparity/static.h"

namespace qparity::scenario {
namespace {

absl::StatusOr<EngineSettings> ReadEngine(const Value& table, const Names& keys) {
  constexpr int64_t kMostThreads = 1024;
  EngineSettings settings;
  int64_t threads = settings.threads;
  QP_RETURN_IF_ERROR(table.CheckKeys(keys));
  QP_RETURN_IF_ERROR(table.Read("kernels", settings.kernels, KernelBackends()));
  QP_RETURN_IF_ERROR(table.Read("threads", threads, 1, kMostThreads));
  if (const Value* disabled = table.Find("disabled_passes")) {
    Names passes = compiled::PassNames();
    passes.emplace_back("all");
    for (const Value* pass : disabled->AsList()) {
      QP_ASSIGN_OR_RETURN(settings.disabled_passes.emplace_back(), pass->AsChoice(passes));
    }
  }
  settings.threads = static_cast<int>(threads);
  return settings;
}

}  // namespace

absl::Status ReadEngines(const Value& root, Scenario& into) {
  QP_ASSIGN_OR_RETURN(into.eager, ReadEngine(root.Section("eager"), {"kernels", "threads"}));
  QP_ASSIGN_OR_RETURN(
      into.compiled, ReadEngine(root.Section("static"), {"kernels", "threads", "disabled_passes"}));
  return absl::OkStatus();
}

}  // namespace qparity::scenario
