#include "compare/judge/diff/run_folder.h"

#include <algorithm>

#include "compare/judge/diff/diff_opened.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

namespace fs = std::filesystem;

// Nothing tells which of two runs in one folder is meant, and the other may well agree.
absl::Status CheckOnlyRun(const Both<fs::path>& pair, const std::vector<fs::path>& files) {
  if (files.size() < 4) return absl::OkStatus();
  QP_ASSIGN_OR_RETURN(const OpenedDump own, OpenedDump::Open(pair[0]));
  std::vector<std::string> others;
  for (const fs::path& path : files) {
    if (path == pair[0] || path == pair[1]) continue;
    const absl::StatusOr<OpenedDump> dump = OpenedDump::Open(path);
    if (!dump.ok() || dump->header.run_id.empty()) continue;
    if (dump->header.run_id != own.header.run_id) others.push_back(path.filename().string());
  }
  if (others.size() < 2) return absl::OkStatus();
  return BadInput(pair[0].parent_path().string(), " holds two runs: eager.h5 and static.h5, and ",
                  others[0], " and ", others[1], "; move one pair to a folder of its own");
}

}  // namespace

absl::StatusOr<Both<fs::path>> FindDumps(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    return BadInput(folder.string(), " is not a folder; name the one that holds a run's two dumps");
  }
  std::vector<fs::path> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const fs::path& path = entry.path();
    const bool hidden = path.filename().string().starts_with('.');
    if (!hidden && (path.extension() == ".h5" || path.extension() == ".hdf5")) {
      found.push_back(path);
    }
  }
  if (error) return BadInput("cannot read ", folder.string(), " (", error.message(), ")");
  std::sort(found.begin(), found.end());
  const Both<fs::path> ours = {folder / "eager.h5", folder / "static.h5"};
  if (fs::exists(ours[0], error) && fs::exists(ours[1], error)) {
    QP_RETURN_IF_ERROR(CheckOnlyRun(ours, found));
    return ours;
  }
  if (found.size() != 2) {
    return BadInput(folder.string(), " holds ", Counted(std::ssize(found), ".h5 file"),
                    "; name a folder with the two dumps of one run");
  }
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
  QP_ASSIGN_OR_RETURN(run.verdict, DiffOpened(run.dumps, {.rules = rules}));
  return run;
}

bool RunFolder::OneRun() const { return FromOneRun(dumps); }

const Finding* RunFolder::StoredFinding() const {
  const std::string& follower = dumps[kFollower].header.side;
  const bool elsewhere =
      follower != dumps[kLeader].header.side && follower != verdict.sides[kFollower];
  return verdict.first && !elsewhere ? &*verdict.first : nullptr;
}

}  // namespace qparity
