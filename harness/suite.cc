#include "harness/suite.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <numeric>
#include <set>

#include "compare/judge/run/out_folder.h"
#include "engine/core/thread_pool.h"
#include "harness/baseline.h"
#include "qparity/core.h"

namespace qparity {
namespace {

constexpr char kScenarioIdProperty[] = "scenario_id";

// Tells scenario files apart without telling where they are. It stays if the project moves.
std::string ScenarioId(const std::filesystem::path& scenario, const std::filesystem::path& out) {
  std::error_code ignored;
  const std::string place = proximate(scenario, absolute(out, ignored), ignored).string();
  return absl::StrCat(absl::Hex(RandomStream(0, place).Bits(0), absl::kZeroPad16));
}

absl::Status CheckSameScenario(const Scenario& scenario, const std::filesystem::path& out) {
  const auto dump = DumpReader::Open(DumpIn(out, kStaticSide));
  // What is no dump of ours is refused when the run opens its own.
  if (!dump.ok()) return absl::OkStatus();
  DumpProperties old = (*dump)->properties();
  std::error_code ignored;
  const bool same =
      old.contains(kScenarioIdProperty)
          ? old[kScenarioIdProperty] == ScenarioId(scenario.path, out)
          : !old.contains("scenario") ||
                std::filesystem::equivalent(old["scenario_path"], scenario.path, ignored);
  if (same || (old["scenario"] == scenario.text && scenario.files.size() == 1))
    return absl::OkStatus();
  return BadInput(out.string(), " holds the run of another scenario than ", scenario.path.string(),
                  "; give --out another folder, or remove this one");
}

class Suite {
 public:
  Suite(const std::vector<std::string>& scenarios, const SuiteOptions& options)
      : options_(options), done_(scenarios.size()), planned_(scenarios.size()) {
    std::set<std::string> taken;
    for (const std::filesystem::path scenario : scenarios) {
      std::string name = scenario.stem().string();
      for (int copy = 2; !taken.insert(name).second; ++copy) {
        name = absl::StrCat(scenario.stem().string(), "-", copy);
      }
      entries_.push_back({scenario, name});
    }
    for (SuiteEntry& entry : entries_) {
      const std::filesystem::path& out = options.compare.out;
      entry.out = out.empty() ? std::filesystem::path("runs") / entry.name : Within(out, entry);
    }
  }

  std::vector<SuiteEntry> Run() && {
    ThreadPool pool(static_cast<int>(jobs()));
    ThreadPool::ForEach(&pool, entries_.size(), [this](size_t index) { Work(index); });
    return std::move(entries_);
  }

 private:
  int64_t jobs() const {
    return std::max<int64_t>(1, std::min(options_.jobs, std::ssize(entries_)));
  }

  std::filesystem::path Within(const std::filesystem::path& path, const SuiteEntry& entry) const {
    return entries_.size() == 1 ? path : path / entry.name;
  }

  void Work(size_t index) {
    const auto start = std::chrono::steady_clock::now();
    try {
      entries_[index].result = RunOne(index);
    } catch (const std::bad_alloc&) {
      entries_[index].result = BadInput(entries_[index].scenario.string(),
                                        ": out of memory; make the model or the batch smaller");
    }
    entries_[index].seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  absl::StatusOr<RunResult> RunOne(size_t index) {
    const SuiteEntry& entry = entries_[index];
    if (stopped_) {
      return RunResult{
          .verdict = {.sides = EngineNames(),
                      .reason = "the job was stopped before this scenario ran; run it again"}};
    }
    QP_ASSIGN_OR_RETURN(Scenario scenario, LoadScenario(entry.scenario, options_.overrides));
    std::optional<Baseline> baseline;
    if (options_.baseline) {
      QP_ASSIGN_OR_RETURN(baseline, Baseline::Open(Within(*options_.baseline, entry), entry.out));
      QP_RETURN_IF_ERROR(baseline->CheckSpared(scenario));
    }
    // A folder that the user named for this one scenario is theirs to reuse.
    const bool named = entries_.size() == 1 && !options_.compare.out.empty();
    if (!named) QP_RETURN_IF_ERROR(CheckSameScenario(scenario, entry.out));
    QP_ASSIGN_OR_RETURN(const Experiment experiment,
                        Experiment::Create(std::move(scenario), options_.fault));
    CompareOptions options = options_.compare;
    options.out = entry.out;
    options.properties[kScenarioIdProperty] = ScenarioId(entry.scenario, entry.out);
    options.threads = static_cast<int>(std::max<int64_t>(1, options.threads / jobs()));
    options.on_step = [&](const Both<StepRecord>& records) {
      return Report(index, experiment, records[kLeader]);
    };
    options.capture_all |= baseline && baseline->captured();
    QP_ASSIGN_OR_RETURN(RunResult result, RunExperiment(experiment, options, options_.checkpoints));
    if (baseline) QP_RETURN_IF_ERROR(baseline->Check(result));
    return result;
  }

  bool Report(size_t index, const Experiment& experiment, const StepRecord& record) {
    if (!options_.progress) return true;
    const std::scoped_lock lock(mutex_);
    const std::vector<Stage>& stages = experiment.scenario.stages;
    planned_[index] = stages.empty() ? experiment.steps().count : 0;
    for (const Stage& stage : stages) planned_[index] += stage.schedule->steps();
    // Each stage numbers its steps from 0.
    done_[index] =
        std::min(planned_[index], 1 + (stages.empty() ? record.context.step : done_[index]));
    const Tensor* loss = entries_.size() == 1 ? record.Find(experiment.graph.loss) : nullptr;
    if (!options_.progress(std::reduce(done_.begin(), done_.end()),
                           std::reduce(planned_.begin(), planned_.end()),
                           loss == nullptr ? std::nullopt : std::optional((*loss)[0]))) {
      stopped_ = true;
    }
    return !stopped_;
  }

  const SuiteOptions& options_;
  std::vector<SuiteEntry> entries_;
  std::atomic<bool> stopped_ = false;
  std::mutex mutex_;
  std::vector<int64_t> done_;
  std::vector<int64_t> planned_;
};

}  // namespace

std::vector<SuiteEntry> RunSuite(const std::vector<std::string>& scenarios,
                                 const SuiteOptions& options) {
  return Suite(scenarios, options).Run();
}

}  // namespace qparity
