#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "qparity/model.h"

// Which files in a run's folder are ours, and what a new run does with them.
namespace qparity {

// In the first lines of every report, and of no file that a user wrote.
inline constexpr char kReportMark[] = R"(<meta name="generator" content="qparity">)";
// "steps-0-599" holds the dumps of a run that another has gone on from.
inline constexpr char kEarlierStepsPrefix[] = "steps-";
// Where a run writes while it is repeated.
inline constexpr char kRepeatFolder[] = ".qparity-repeat";

std::filesystem::path DumpIn(const std::filesystem::path& folder, const std::string& side);

// Fails, and changes nothing, unless both sides' dumps may be written.
absl::Status CheckDumpPaths(const std::filesystem::path& folder, const Both<std::string>& sides);

// Moves dumps that start before `step` to a folder that is named after their steps.
absl::Status KeepEarlierSteps(const std::filesystem::path& folder, const Both<std::string>& sides,
                              int64_t step);

// The folders that earlier runs made in this one, for their stages and earlier steps, at any depth.
std::vector<std::filesystem::path> PartsOfRun(const std::filesystem::path& folder,
                                              const Both<std::string>& sides);

// Removes the report, and the dumps and reports in PartsOfRun but for the subfolders that `keep`
// picks by name. Any other file stays, and so does its folder.
void RemoveStaleFiles(const std::filesystem::path& folder, const Both<std::string>& sides,
                      const std::function<bool(const std::string&)>& keep);

// Does away with kRepeatFolder. With `keep`, its dumps replace the folder's own.
absl::Status SettleRepeat(const std::filesystem::path& folder, const Both<std::string>& sides,
                          bool keep);

}  // namespace qparity
