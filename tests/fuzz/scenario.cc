#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "harness/run.h"
#include "qparity/core.h"
#include "scenario/toml.h"
#include "tests/fuzz/target.h"

namespace qparity::fuzz {
namespace {

bool NamesAFileOutside(const scenario::Value& value) {
  const auto* text = std::get_if<std::string>(&value.content);
  if (text == nullptr)
    return std::any_of(value.items.begin(), value.items.end(), NamesAFileOutside);
  return text->starts_with('/') || text->starts_with('~') || absl::StrContains(*text, "..");
}

// A model that loads must also run, so a tiny one takes a step on both engines.
absl::Status RunScenario(const std::string& text) {
  const std::filesystem::path path = Scratch().path() / "input.toml";
  QP_ASSIGN_OR_RETURN(const scenario::Value root, scenario::ParseToml(text, path));
  if (NamesAFileOutside(root)) return absl::CancelledError("it names a file that is not ours");
  QP_ASSIGN_OR_RETURN(Scenario scenario, ParseScenario(text, path));
  scenario.eager.threads = scenario.compiled.threads = 1;
  QP_ASSIGN_OR_RETURN(const Experiment experiment, Experiment::Create(std::move(scenario)));
  int64_t batch_size = 32;
  QP_RETURN_IF_ERROR(root.Section("schedule").Read("batch_size", batch_size, 1, kMaxElements));
  if (!IsTiny(experiment.graph, batch_size)) return absl::OkStatus();
  Steps steps = experiment.steps();
  steps.at(steps.count - 1);
  steps.count = 1;
  return Compare(experiment.graph, MakeSides(experiment.recipes), steps, {.probes = false})
      .status();
}

// With generated data in place of a data set.
std::string WithoutFiles(std::string text) {
  const size_t begin = text.find("[data]");
  if (begin == std::string::npos || !absl::StrContains(text, "\"/usr/")) return text;
  const char* shape = absl::StrContains(text, "window") ? "[16]" : "[1, 28, 28]";
  return text.replace(begin, text.find("\n[", begin) - begin,
                      absl::StrCat("[data]\nkind = 'generated'\nexamples = 64\nshape = ", shape));
}

Inputs ScenarioSeeds() {
  Inputs seeds = {TinyScenario(/*deeper=*/true), BytesOf("tests/peers/every_op.toml"),
                  "extends = 'base.toml'\nseed = 1\n[optimizer]\nkind = 'adam'\nbeta1 = 0.5\n"};
  for (const char* folder :
       {"fixtures/scenarios", "fixtures/faults/scenarios", "fixtures/samples"}) {
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().extension() == ".toml") seeds.push_back(WithoutFiles(BytesOf(entry)));
    }
  }
  // Each quantizer with every setting spelt out, so that each can be changed.
  for (const std::string& kind : QuantizerKinds()) {
    const absl::StatusOr<QuantizerPtr> quantizer = MakeQuantizer({kind});
    if (!quantizer.ok()) continue;
    const std::string settings = SettingsText((*quantizer)->SpecFor(Role::kWeight).settings);
    const std::string table =
        absl::StrCat("{ kind = '", kind, "'", settings.empty() ? "" : ", ", settings, " }");
    seeds.push_back(absl::StrReplaceAll(TinyScenario(), {{"\"paddle.abs_max\"", table}}));
  }
  return seeds;
}

const Inputs& ScenarioWords() {
  static const Inputs words = [] {
    Inputs all = {"true",   "false",    "shares",     "tied_to",   "inputs",    "mode",
                  "eval",   "block",    "$size",      "target",    "loss",      "output",
                  "fuse",   "epochs",   "eval_every", "test",      "drop_last", "constant",
                  "unfold", "onednn",   "trainable",  "dilation",  "groups",    "output_padding",
                  "axis",   "[[hook]]", "[weights]",  "[[stage]]", "*",         "[]"};
    for (const Inputs& more : {OpTypes(), QuantizerKinds(), HookKinds()}) {
      all.insert(all.end(), more.begin(), more.end());
    }
    return all;
  }();
  return words;
}

}  // namespace

Target ScenarioTarget() {
  FileOf(TinyScenario(), "base.toml");
  return {RunScenario, ScenarioSeeds, ScenarioWords(),
          [](const std::string& text, std::mt19937& random) {
            return MutateText(text, ScenarioWords(), random);
          }};
}

}  // namespace qparity::fuzz
