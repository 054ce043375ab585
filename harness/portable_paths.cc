#include "harness/portable_paths.h"

#include <algorithm>
#include <fstream>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "engine/core/write_files.h"
#include "qparity/core.h"
#include "scenario/document.h"

namespace qparity {
namespace {

namespace fs = std::filesystem;

// Beside the dumps, and meant to stay behind: the files that lie far from the run, one a line.
constexpr char kFarFiles[] = ".qparity-paths";

// The file's own name is not followed, as it is often a link into a store.
fs::path Absolute(const fs::path& path) {
  std::error_code ignored;
  return weakly_canonical(absolute(path, ignored).parent_path(), ignored) / path.filename();
}

// Nearest first.
std::vector<fs::path> FoldersAbove(fs::path path) {
  std::vector<fs::path> folders;
  while (path.has_relative_path()) folders.push_back(path = path.parent_path());
  return folders;
}

bool IsIn(const fs::path& folder, const fs::path& file) {
  return std::mismatch(folder.begin(), folder.end(), file.begin(), file.end()).first ==
         folder.end();
}

std::string FarName(const fs::path& file) {
  const uint64_t hash = RandomStream(0, file.string()).Bits(0);
  return absl::StrCat("elsewhere-", absl::Hex(hash >> 32, absl::kZeroPad8), "/",
                      file.filename().string());
}

std::vector<std::string> FarFilesIn(const fs::path& folder) {
  std::vector<std::string> files;
  std::ifstream list(folder / kFarFiles);
  for (std::string line; std::getline(list, line);) files.push_back(line);
  return files;
}

// Empty if the way there would spell out a home or a project's place.
fs::path NearName(const fs::path& file, const fs::path& out) {
  // What the system has installed is the same everywhere.
  if (IsIn("/usr/share", file)) return file.relative_path();
  for (const fs::path& folder : FoldersAbove(Absolute(out / "dump"))) {
    const bool shallow = !folder.parent_path().has_relative_path();
    if (!folder.has_relative_path() || (shallow && folder != Absolute("dump").parent_path())) break;
    if (IsIn(folder, file)) return file.lexically_relative(folder);
  }
  return {};
}

fs::path Find(const fs::path& name, const fs::path& dump) {
  std::vector<fs::path> folders = FoldersAbove(Absolute(dump));
  for (const fs::path& folder : FoldersAbove(Absolute("dump"))) folders.push_back(folder);
  std::error_code ignored;
  for (const fs::path& folder : folders) {
    if (exists(folder / name, ignored)) return folder / name;
    for (const std::string& file : FarFilesIn(folder)) {
      if (FarName(file) == name && fs::exists(file, ignored)) return file;
    }
  }
  return Absolute(exists(name.filename(), ignored) ? name.filename() : name);
}

}  // namespace

absl::Status MakePortable(DumpProperties& properties, const fs::path& out) {
  std::vector<std::string> far = FarFilesIn(out);
  const size_t listed = far.size();
  // A stage's folder needs no list of its own.
  const std::vector<std::string> above = FarFilesIn(out.parent_path());
  const auto rename = [&](const fs::path& given) {
    const fs::path file = Absolute(given);
    if (const fs::path near = NearName(file, out); !near.empty()) return near.string();
    if (!absl::c_linear_search(far, file) && !absl::c_linear_search(above, file)) {
      far.push_back(file.string());
    }
    return FarName(file);
  };
  const fs::path scenario = properties["scenario_path"];
  QP_ASSIGN_OR_RETURN(properties["scenario"],
                      scenario::WithFilesRenamed(properties["scenario"], scenario, rename));
  properties["scenario_path"] = scenario.filename().string();
  if (far.size() == listed) return absl::OkStatus();
  std::error_code ignored;
  create_directories(out, ignored);
  return WriteFiles({{out / kFarFiles, absl::StrJoin(far, "\n") + "\n"}});
}

absl::StatusOr<DumpProperties> LocalProperties(const OpenedDump& dump) {
  DumpProperties properties = dump.reader->properties();
  if (!properties.contains("scenario")) return properties;
  // Where a dump has the scenario's whole path, the scenario's own paths start from there.
  const fs::path scenario = properties["scenario_path"];
  if (scenario.is_absolute()) return properties;
  QP_ASSIGN_OR_RETURN(
      properties["scenario"],
      scenario::WithFilesRenamed(properties["scenario"], scenario, [&](const fs::path& name) {
        return Find(name, dump.path).string();
      }));
  return properties;
}

}  // namespace qparity
