#include "harness/baseline.h"

#include <algorithm>

#include "compare/judge/diff/audit.h"
#include "compare/judge/diff/diff_opened.h"
#include "compare/judge/run/capture.h"
#include "compare/judge/run/out_folder.h"
#include "compare/judge/run/stored_verdict.h"
#include "compare/storage/dump/copy.h"
#include "qparity/core.h"
#include "scenario/toml.h"

namespace qparity {
namespace {

namespace fs = std::filesystem;

// The scenario's tables of these names, without comments and layout.
std::string TablesOf(const OpenedDump& dump, const std::vector<std::string>& names) {
  absl::StatusOr<scenario::Value> root =
      scenario::ParseToml(TextOf(dump.reader->properties(), "scenario"), "");
  if (!root.ok()) return "";
  std::erase_if(root->items, [&](const scenario::Value& table) {
    return std::find(names.begin(), names.end(), table.key) == names.end();
  });
  return scenario::TomlText(*root);
}

bool OtherKernels(const Both<OpenedDump>& dumps) {
  const std::vector<std::string> engines = {kEagerSide, kStaticSide};
  return TablesOf(dumps[0], engines) != TablesOf(dumps[1], engines) ||
         TextOf(dumps[0].reader->properties(), "machine") !=
             TextOf(dumps[1].reader->properties(), "machine");
}

// For dumps that agree, and so hold the same steps.
absl::StatusOr<bool> EndApart(const Both<OpenedDump>& dumps) {
  const int64_t last = dumps[0].reader->steps().back().step;
  QP_ASSIGN_OR_RETURN(const StepRecord saved, dumps[0].reader->Read(last));
  QP_ASSIGN_OR_RETURN(const StepRecord fresh, dumps[1].reader->Read(last));
  return !Reproduces(fresh, saved);
}

// The dumps end with the engines' agreement, which would pass for the whole run's.
absl::Status StoreVerdict(const Verdict& verdict, const fs::path& folder) {
  for (const std::string& side : EngineNames()) {
    QP_RETURN_IF_ERROR(
        AmendDump(DumpIn(folder, side), {{kVerdictProperty, StoredVerdictText(verdict)}}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Baseline> Baseline::Open(const fs::path& path, const fs::path& out) {
  std::error_code ignored;
  Baseline baseline;
  baseline.saved_ = is_directory(path, ignored) ? DumpIn(path, kStaticSide) : path;
  baseline.out_ = out;
  QP_ASSIGN_OR_RETURN(const OpenedDump dump, OpenedDump::Open(baseline.saved_));
  baseline.properties_ = dump.reader->properties();
  baseline.side_ = dump.header.side == kEagerSide ? kEagerSide : kStaticSide;
  if (dump.header.graph && !dump.reader->steps().empty()) {
    QP_ASSIGN_OR_RETURN(const StepRecord first, dump.reader->Read(dump.reader->steps()[0].step));
    baseline.captured_ = IsCaptured(first, *dump.header.graph);
  }
  return baseline;
}

absl::Status Baseline::CheckSpared(const Scenario& scenario) const {
  std::vector<fs::path> written = PartsOfRun(out_, EngineNames());
  written.push_back(out_);
  for (const Stage& stage : scenario.stages) written.push_back(out_ / stage.name);
  std::vector<fs::path> read = {saved_};
  for (const Stage& stage : scenario.stages) read.push_back(SavedStage(stage.name));
  std::error_code ignored;
  for (const fs::path& folder : written) {
    for (const std::string& side : EngineNames()) {
      for (const fs::path& path : read) {
        if (!equivalent(path, DumpIn(folder, side), ignored)) continue;
        return BadInput(path.string(),
                        ": this run would overwrite its own baseline; give --out another folder");
      }
    }
  }
  return absl::OkStatus();
}

fs::path Baseline::SavedStage(const std::string& name) const {
  if (!properties_.contains("stage") || saved_.filename() != side_ + ".h5") return {};
  const fs::path folder = saved_.parent_path();
  return DumpIn((IsOfOneStage() ? (folder / "..").lexically_normal() : folder) / name, side_);
}

bool Baseline::IsOfOneStage() const {
  std::error_code ignored;
  return weakly_canonical(saved_, ignored).parent_path().filename() == TextOf(properties_, "stage");
}

std::vector<Baseline::Pair> Baseline::Pairs(const RunResult& run) const {
  const auto own = std::find_if(run.stages.begin(), run.stages.end(), [&](const StageResult& each) {
    return each.name == TextOf(properties_, "stage");
  });
  // A whole run's baseline must not pass for a run that has further stages.
  if (own == run.stages.end() || (own + 1 != run.stages.end() && !IsOfOneStage())) {
    return {{"", {saved_, DumpIn(out_, side_)}}};
  }
  std::vector<Pair> pairs;
  std::error_code ignored;
  for (auto stage = run.stages.begin(); stage != own; ++stage) {
    const fs::path saved = SavedStage(stage->name);
    if (exists(saved, ignored)) pairs.push_back({stage->name, {saved, DumpIn(stage->out, side_)}});
  }
  pairs.push_back({own->name, {saved_, DumpIn(own->out, side_)}});
  return pairs;
}

absl::Status Baseline::Check(RunResult& run) const {
  Verdict& verdict = run.verdict;
  if (verdict.outcome != Outcome::kAgree) return absl::OkStatus();
  bool drifted = false;
  int64_t stages_agreed = 0;
  for (const auto& [stage, paths] : Pairs(run)) {
    Both<OpenedDump> dumps;
    for (const int side : {0, 1}) {
      QP_ASSIGN_OR_RETURN(dumps[side], OpenedDump::Open(paths[side]));
    }
    // Only the scenario can tell that two runs calibrate or convert alike.
    const bool alike = TablesOf(dumps[0], {"stage"}) == TablesOf(dumps[1], {"stage"});
    StartState start = StartState::kEqual;
    if (drifted || OtherKernels(dumps)) start = alike ? StartState::kDrifted : StartState::kUnknown;
    if (!stage.starts_with(absl::StrCat(++stages_agreed, "-"))) start = StartState::kUnknown;

    const Rules rules = std::exchange(dumps[1].header.rules, {});
    QP_ASSIGN_OR_RETURN(Verdict against, DiffOpened(dumps, {.rules = rules}, start));
    if (against.outcome != Outcome::kAgree) {
      verdict = std::move(against);
      verdict.Note(
          absl::StrCat("the two engines agree; this verdict is on the baseline against the new run",
                       stage.empty() ? "" : ", in stage " + stage));
      absl::Status stored = StoreVerdict(verdict, out_);
      if (!stage.empty()) stored.Update(StoreVerdict(verdict, paths[1].parent_path()));
      if (!stored.ok()) {
        verdict.Note(absl::StrCat("the dumps lack this verdict: ", stored.message()));
      }
      return absl::OkStatus();
    }
    for (const std::string& note : against.notes) verdict.Note(note);
    verdict.AddRuleUses(against);
    if (stage.empty() || drifted) continue;
    QP_ASSIGN_OR_RETURN(drifted, EndApart(dumps));
  }
  verdict.Note(absl::StrCat("the run also agrees with the baseline ", saved_.string()));
  return absl::OkStatus();
}

}  // namespace qparity
