#include "compare/judge/run/out_folder.h"

#include <algorithm>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "compare/storage/dump/copy.h"
#include "compare/storage/dump/dump.h"
#include "qparity/core.h"

namespace qparity {
namespace {

namespace fs = std::filesystem;

std::string StepsName(const DumpReader& dump) {
  if (dump.steps().empty()) return "";
  return absl::StrCat(kEarlierStepsPrefix, dump.steps().front().step, "-",
                      dump.steps().back().step);
}

// A name alone proves nothing, so a dump in it must say the same.
bool IsPartOfRun(const fs::path& folder, const Both<std::string>& sides) {
  const std::string name = folder.filename().string();
  if (name == kRepeatFolder) return true;
  if (!absl::ascii_isdigit(name[0]) && !name.starts_with(kEarlierStepsPrefix)) return false;
  return std::any_of(sides.begin(), sides.end(), [&](const std::string& side) {
    const auto dump = DumpReader::Open(DumpIn(folder, side));
    if (!dump.ok() || (*dump)->plain()) return false;
    const auto stage = (*dump)->properties().find("stage");
    return name == StepsName(**dump) ||
           (stage != (*dump)->properties().end() && stage->second == name);
  });
}

std::vector<fs::path> OwnSubfolders(const fs::path& folder, const Both<std::string>& sides) {
  std::vector<fs::path> found;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const bool is_folder = fs::is_directory(entry.symlink_status(ignored));
    if (is_folder && IsPartOfRun(entry.path(), sides)) found.push_back(entry.path());
  }
  return found;
}

void RemoveReport(const fs::path& folder) {
  constexpr std::streamsize kStart = 512;
  const fs::path report = folder / "report.html";
  std::error_code ignored;
  if (!fs::is_regular_file(report, ignored)) return;
  std::string start(kStart, '\0');
  std::ifstream(report, std::ios::binary).read(start.data(), kStart);
  if (absl::StrContains(start, kReportMark)) fs::remove(report, ignored);
}

void RemovePart(const fs::path& folder, const Both<std::string>& sides) {
  if (!CheckDumpPaths(folder, sides).ok()) return;
  RemoveStaleFiles(folder, sides, [](const std::string& /*name*/) { return false; });
  std::error_code ignored;
  for (const std::string& side : sides) fs::remove(DumpIn(folder, side), ignored);
  fs::remove(folder, ignored);
}

}  // namespace

fs::path DumpIn(const fs::path& folder, const std::string& side) { return folder / (side + ".h5"); }

absl::Status CheckDumpPaths(const fs::path& folder, const Both<std::string>& sides) {
  for (const std::string& side : sides) {
    QP_RETURN_IF_ERROR(DumpWriter::CheckTarget(DumpIn(folder, side)));
  }
  return absl::OkStatus();
}

absl::Status KeepEarlierSteps(const fs::path& folder, const Both<std::string>& sides,
                              int64_t step) {
  const auto dump = DumpReader::Open(DumpIn(folder, sides[kLeader]));
  if (!dump.ok() || (*dump)->steps().empty() || (*dump)->steps().front().step >= step) {
    return absl::OkStatus();
  }
  const fs::path kept = folder / StepsName(**dump);
  QP_RETURN_IF_ERROR(CheckDumpPaths(kept, sides));
  std::error_code error;
  fs::create_directory(kept, error);
  for (const std::string& side : sides) {
    if (error || !fs::exists(DumpIn(folder, side), error)) continue;
    fs::rename(DumpIn(folder, side), DumpIn(kept, side), error);
  }
  if (!error) return absl::OkStatus();
  return BadInput(kept.string(), ": the dumps of the earlier steps cannot be moved there (",
                  error.message(), "); name another folder for this run");
}

std::vector<fs::path> PartsOfRun(const fs::path& folder, const Both<std::string>& sides) {
  std::vector<fs::path> parts = OwnSubfolders(folder, sides);
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::vector<fs::path> inner = OwnSubfolders(parts[i], sides);
    parts.insert(parts.end(), inner.begin(), inner.end());
  }
  return parts;
}

void RemoveStaleFiles(const fs::path& folder, const Both<std::string>& sides,
                      const std::function<bool(const std::string&)>& keep) {
  RemoveReport(folder);
  for (const fs::path& part : OwnSubfolders(folder, sides)) {
    if (!keep(part.filename().string())) RemovePart(part, sides);
  }
}

absl::Status SettleRepeat(const fs::path& folder, const Both<std::string>& sides, bool keep) {
  const fs::path repeat = folder / kRepeatFolder;
  absl::Status copied;
  for (const std::string& side : sides) {
    if (keep && copied.ok()) copied = CopyDump(DumpIn(repeat, side), DumpIn(folder, side));
  }
  RemovePart(repeat, sides);
  return copied;
}

}  // namespace qparity
