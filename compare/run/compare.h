#pragma once  // Public API.

#include <filesystem>
#include <functional>
#include <optional>

#include "compare/dump/dump.h"
#include "compare/probe/conventions.h"
#include "compare/run/engine_pair.h"
#include "compare/verdict/rules.h"
#include "compare/verdict/verdict.h"

namespace qparity {

// The steps of a run. `at` must give the same step whenever it is asked.
struct Steps {
  int64_t count = 0;
  std::function<Step(int64_t)> at;
};

// A run between two steps.
struct RunPoint {
  // The next one.
  int64_t step = 0;
  Both<TensorMap> state;
};

// Fails unless a run of `count` steps can go on with step `next`.
absl::Status CheckStepsLeft(int64_t next, int64_t count);

struct CompareOptions {
  // False lets each side train on its own; the referee then judges each op on that side's inputs.
  bool lockstep = true;
  // The referee checks scales and states at every step. It checks every op once in this many
  // steps, more often at the start, and in the first and the last step of each mode. 0 switches
  // the referee off.
  int64_t audit_every = 100;
  bool probes = true;
  // Goes on after the first divergence, which stays the finding.
  bool keep_going = false;
  Rules rules;
  // Goes on from there. The verdict and the dumps then cover the steps that are left.
  std::optional<RunPoint> resume;

  // The folder for `<side>.h5`. Empty writes nothing.
  std::filesystem::path out;
  bool capture_all = false;
  DumpProperties properties;

  // Sees each judged step. Returning false ends the run, which is then inconclusive. A fault that
  // both sides share is traced back by running again, so the steps may start over.
  std::function<bool(const Both<StepRecord>&)> on_step;
  // Just before `on_step`, as long as every step so far has agreed.
  std::function<void(const Both<StepRecord>&)> on_agreed;
  // May complete the verdict, which the dumps then keep. What it puts in `last` they keep too.
  std::function<void(Verdict& verdict, DumpProperties& last)> before_close;
  // At the end of a run that found nothing: what the probes showed of its quantizers.
  std::function<void(std::vector<Convention>)> on_conventions;

  // With more than one, the leader runs ahead, and it, `Steps::at`, the probes and the dumps work
  // beside the follower on other threads. The verdict and every tensor stay the same.
  int threads = 1;
};

// Trains `graph` on both sides and gives the verdict. The second side leads. An error means that
// there is no verdict: an engine refused the graph or a step, or a dump could not be written.
absl::StatusOr<Verdict> Compare(const Graph& graph, const Both<Side>& sides, const Steps& steps,
                                const CompareOptions& options = {});

}  // namespace qparity
