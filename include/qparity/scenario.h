// Scenario files, and running one on our two engines; see docs/scenarios.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/compare.h"
#include "qparity/rewrite.h"
#include "qparity/static.h"

// ---- Scenarios ----

namespace qparity {

// What the command line may change in a scenario.
struct ScenarioOverrides {
  // Runs exactly this many steps, and no test stage.
  std::optional<int64_t> steps;
  std::optional<uint64_t> seed;
  // For every quantizer that has a bit width to set.
  std::optional<int64_t> bits;
};

// The tables [eager] and [static].
struct EngineSettings {
  std::string kernels = "auto";
  int threads = 1;
  // Static only.
  std::vector<std::string> disabled_passes;
};

// Every step of a run. Each is a pure function of the scenario, the seed and its number.
class Schedule {
 public:
  virtual ~Schedule() = default;

  // With the test stage.
  virtual int64_t steps() const = 0;
  // The test stage is eval steps from here to the end; steps() if there is none.
  virtual int64_t test_begin() const = 0;
  virtual Step At(int64_t step) const = 0;
};

// A [[stage]] table: a rewrite of the model, or none, and then steps on both engines.
struct Stage {
  enum class Kind { kTrain, kFuse, kPrepare, kCalibrate, kDynamic, kConvert, kExport };

  Kind kind = Kind::kTrain;
  // "2-fuse"
  std::string name;
  // "<file>:<line>"
  std::string place;
  Optimizer optimizer;
  std::shared_ptr<const Schedule> schedule;
  // Training batches, to calibrate on.
  std::shared_ptr<const Schedule> examples;

  // Each is for the kinds that have the key.
  FuseFor purpose = FuseFor::kTraining;
  Calibration method = Calibration::kMinMax;
  Selection selection;
  std::string file = "model.onnx";
};

// Gives a float model the quantizers that a scenario asks for.
using Preparation = std::function<absl::StatusOr<PreparedModel>(Model)>;

// A scenario file, checked and with its data loaded.
struct Scenario {
  // The file's name without its ending.
  std::string name;
  std::filesystem::path path;
  // With `extends` resolved, so ParseScenario(text, path, overrides) needs no other scenario file.
  std::string text;
  ScenarioOverrides overrides;
  // Every file that it was read from: its own, those it extends, and its model, weights and data.
  std::vector<std::filesystem::path> files;
  // What its files may not have been meant to say. No note holds a folder's path.
  std::vector<std::string> notes;

  // A planted fault, as --fault takes it; empty for none.
  std::string fault;
  uint64_t seed = 0;
  // With its quantizers. Its inputs are "input" and "target", and its loss layer is "loss".
  Model model;
  // What was quantized, what was not, and why.
  std::vector<LayerDecision> decisions;
  Optimizer optimizer;
  Rules rules;
  EngineSettings eager;
  EngineSettings compiled;
  std::shared_ptr<const Schedule> schedule;
  // What `fuse = true` fused, what it did not, and why.
  std::vector<FusionDecision> fusions;
  Preparation prepare;
  // With stages, `model` is the float model that they start from and `schedule` is the first one's.
  std::vector<Stage> stages;
  // The test data, which give each stage's accuracy. Null without them, or with --steps.
  std::shared_ptr<const Schedule> test;

  // Fails if `output` is one of `files`, under any name or link.
  absl::Status CheckNotRead(const std::filesystem::path& output) const;
};

// An error reads "<file>:<line>: <what is wrong>; <the fix>".
absl::StatusOr<Scenario> LoadScenario(const std::filesystem::path& path,
                                      const ScenarioOverrides& overrides = {});
// `path` names the text in errors, and relative paths in it start from that file's folder.
absl::StatusOr<Scenario> ParseScenario(const std::string& text, const std::filesystem::path& path,
                                       const ScenarioOverrides& overrides = {});

// ---- Our engines as sides ----

inline constexpr char kEagerSide[] = "eager";
inline constexpr char kStaticSide[] = "static";
inline Both<std::string> EngineNames() { return {kEagerSide, kStaticSide}; }

// How one of our two engines is put together. The functions are seams: each may be empty, and a
// planted fault is nothing but a use of them.
struct Recipe {
  bool compiled = false;
  EngineSettings settings;

  // Changes the graph openly, as Side::declare.
  std::function<void(Graph&)> declare;
  // Changes the graph that the engine is made from, unknown to the comparison. The graph may be
  // the probes', which holds the model's quantizers and none of its other layers.
  std::function<void(Graph&)> rewrite;
  std::function<std::shared_ptr<Kernels>(std::shared_ptr<Kernels>)> wrap_kernels;
  // Static only.
  std::function<void(const Graph&, compiled::Options&)> edit_compiler;
  // Gets the factory that the rest of the recipe makes.
  std::function<EngineFactory(EngineFactory)> wrap_factory;
  // The steps before this one run without the four seams above.
  int64_t first_step = 0;
};

// The eager engine, which follows, and the static one, which leads.
Both<Recipe> RecipesOf(const Scenario& scenario);

Side MakeSide(const Recipe& recipe);
Both<Side> MakeSides(const Both<Recipe>& recipes);

// What the static engine of this recipe runs.
absl::StatusOr<compiled::Listing> ListOps(const Recipe& recipe, Graph graph, Mode mode,
                                          int64_t batch_size);

// ---- Running ----

struct StageResult {
  std::string name;
  // The folder of its dumps.
  std::filesystem::path out;
  // What was fused or quantized, what was not, and why; in lines.
  std::string decisions;
  // The engines against each other; then, as far as they apply, the model before against after, and
  // int8 against fake-quantized, or the model against the exported file.
  std::vector<Verdict> checks;
  std::optional<Both<double>> loss;
  // On all the test data. An export stage measures the file, imported again.
  std::optional<double> accuracy;
  std::optional<double> int8_accuracy;
  std::filesystem::path exported;

  // The first check that does not agree, or else the engines'.
  const Verdict& verdict() const;
};

struct RunResult {
  Verdict verdict;
  // The static side's mean training loss over the first and the last tenth of the run.
  std::optional<Both<double>> loss;
  // Each side's share of right classes in the test stage, if that ran to its end.
  std::optional<Both<double>> accuracy;
  // The static side's after the last step, if that ran. Empty for a scenario with stages.
  TensorMap state;
  // Those that ran. The verdict's finding, if any, is in the last.
  std::vector<StageResult> stages;
  // Of the quantizers, if the engines agree.
  std::vector<Convention> conventions;
};

}  // namespace qparity
namespace qparity {

// Trains a scenario on both engines, with no dumps. `fault` is as --fault takes it.
absl::StatusOr<RunResult> RunScenario(const std::filesystem::path& path,
                                      const ScenarioOverrides& overrides = {},
                                      const std::string& fault = "");

}  // namespace qparity
