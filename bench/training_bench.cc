// One engine's training step on a scenario, with no tap. Run it from the project's root.
#include <vector>

#include "benchmark/benchmark.h"
#include "harness/experiment.h"

namespace qparity {
namespace {

void Train(benchmark::State& state, const char* scenario, int side) {
  constexpr int64_t kBatches = 10;
  const Experiment experiment =
      Experiment::Create(LoadScenario(scenario, {.steps = kBatches}).value()).value();
  const std::unique_ptr<Engine> engine =
      MakeSide(experiment.recipes[side]).make(experiment.graph, /*seed=*/0).value();
  std::vector<Step> steps;
  for (int64_t step = 0; step < kBatches; ++step) steps.push_back(experiment.steps().at(step));
  // The first step compiles.
  bool ok = engine->RunStep(steps[0], nullptr).ok();
  size_t next = 0;
  for ([[maybe_unused]] auto iteration : state) {
    ok &= engine->RunStep(steps[next++ % kBatches], nullptr).ok();
  }
  if (!ok) state.SkipWithError("a step failed");
}

BENCHMARK_CAPTURE(Train, lenet_eager, "bench/speed/lenet.toml", kFollower);
BENCHMARK_CAPTURE(Train, lenet_static, "bench/speed/lenet.toml", kLeader);
BENCHMARK_CAPTURE(Train, resnet20_eager, "fixtures/scenarios/resnet20.toml", kFollower);
BENCHMARK_CAPTURE(Train, resnet20_static, "fixtures/scenarios/resnet20.toml", kLeader);

}  // namespace
}  // namespace qparity
