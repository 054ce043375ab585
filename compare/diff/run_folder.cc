#include "compare/diff/run_folder.h"

#include <algorithm>

#include "compare/diff/by_graph.h"
#include "compare/diff/diff_opened.h"
#include "compare/diff/recorded_finding.h"
#include "compare/probe/probe_graph.h"
#include "compare/run/capture.h"
#include "engine/core/status.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

namespace fs = std::filesystem;

// A run stores the step of its finding whole: the only such step, or else its last.
absl::StatusOr<std::vector<int64_t>> StepsWithEvidence(const OpenedDump& dump) {
  std::vector<int64_t> whole;
  for (const StepContext& context : dump.reader->steps()) {
    QP_ASSIGN_OR_RETURN(const auto stored, dump.reader->List(context.step));
    const auto is_batch = [](const auto& each) { return LayerOf(each.key) == kDataLayer; };
    if (std::any_of(stored.begin(), stored.end(), is_batch)) whole.push_back(context.step);
  }
  if (whole.size() > 2) whole.erase(whole.begin() + 1, whole.end() - 1);
  return whole;
}

absl::StatusOr<std::optional<Finding>> AuditStep(const RunFolder& run, int64_t step) {
  Both<StepRecord> records;
  Both<StepRecord> probes;
  for (const int side : {kFollower, kLeader}) {
    QP_ASSIGN_OR_RETURN(records[side], run.dumps[side].reader->Read(step));
    probes[side] = ExtractProbe(records[side]);
  }
  const bool probed = !probes[kLeader].tensors.empty();
  Both<Graph> graphs = {*run.dumps[0].header.graph, *run.dumps[1].header.graph};
  Both<ElisionsByMode> elided = {run.dumps[0].header.elided, run.dumps[1].header.elided};
  if (probed) {
    graphs = {ProbeGraph(graphs[0]), ProbeGraph(graphs[1])};
    elided = {};
  }
  const Tribunal tribunal(graphs, elided, run.rules);
  const std::vector<Entry> entries =
      probed ? ProbeEntries(graphs[kLeader], probes[kLeader].context.mode)
             : tribunal.examiner(kLeader).Entries(records[kLeader].context);
  Verdict own{.sides = run.verdict.sides};
  std::optional<Finding> finding = tribunal.Audit(kLeader, entries, probed ? probes : records, own);
  if (finding) finding->probe = probed;
  return finding;
}

absl::Status FindSharedFault(RunFolder& run) {
  QP_ASSIGN_OR_RETURN(const std::vector<int64_t> steps, StepsWithEvidence(run.dumps[kLeader]));
  for (const int64_t step : steps) {
    // A resumed run does not start with step 0.
    const int64_t earlier = step - run.dumps[kLeader].reader->steps().front().step;
    if (earlier >= run.verdict.steps) break;
    QP_ASSIGN_OR_RETURN(run.verdict.first, AuditStep(run, step));
    if (!run.verdict.first) continue;
    run.verdict.steps = earlier + 1;
    run.verdict.Conclude();
    break;
  }
  return absl::OkStatus();
}

// A check from Python leaves its verdict beside the dumps. It knew the side and the cause, and saw
// faults that the tensors do not show.
void AdoptRecordedFinding(RunFolder& run, const Rules& added) {
  std::optional<Finding> finding = RecordedFinding(run.path / "verdict.json", run.verdict.sides);
  // A check stops at its finding, so any other step is another run's.
  if (!finding || finding->step + 1 != run.verdict.steps) return;
  const bool confirmed = run.verdict.first && run.verdict.first->tensor == finding->tensor;
  // Rules that the check did not have may excuse what it found.
  if (!confirmed && !(added.tolerances.empty() && added.accepted.empty())) return;
  run.verdict.first = std::move(finding);
  run.verdict.Conclude();
}

}  // namespace

absl::StatusOr<Both<fs::path>> FindDumps(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    return BadInput(folder.string(), " is not a folder; name the one that holds a run's two dumps");
  }
  const Both<fs::path> ours = {folder / "eager.h5", folder / "static.h5"};
  if (fs::exists(ours[0], error) && fs::exists(ours[1], error)) return ours;
  std::vector<fs::path> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const fs::path& path = entry.path();
    const bool hidden = path.filename().string().starts_with('.');
    if (!hidden && (path.extension() == ".h5" || path.extension() == ".hdf5")) {
      found.push_back(path);
    }
  }
  if (error) return BadInput("cannot read ", folder.string(), " (", error.message(), ")");
  if (found.size() != 2) {
    return BadInput(folder.string(), " holds ", Counted(std::ssize(found), ".h5 file"),
                    "; name a folder with the two dumps of one run");
  }
  std::sort(found.begin(), found.end());
  if (found[1].stem() == "reference") std::swap(found[0], found[1]);
  return Both<fs::path>{found[0], found[1]};
}

absl::StatusOr<RunFolder> RunFolder::Open(const fs::path& folder, const Rules& rules) {
  QP_ASSIGN_OR_RETURN(const Both<fs::path> paths, FindDumps(folder));
  RunFolder run{folder};
  for (const int side : {kFollower, kLeader}) {
    QP_ASSIGN_OR_RETURN(run.dumps[side], OpenedDump::Open(paths[side]));
  }
  run.rules = MergedRules(run.dumps, rules);
  QP_ASSIGN_OR_RETURN(run.verdict, DiffOpened(run.dumps, {.rules = run.rules}));
  if (!run.OneRun()) return run;
  if (ShareGraph(run.dumps)) {
    if (!run.verdict.first) QP_RETURN_IF_ERROR(FindSharedFault(run));
  } else {
    AdoptRecordedFinding(run, rules);
  }
  return run;
}

bool RunFolder::OneRun() const { return FromOneRun(dumps); }

}  // namespace qparity
