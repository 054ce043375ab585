#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "compare/judge/diff/opened_dump.h"

// A dump travels, so its scenario names files without telling where they were, and a replay has to
// find them again. docs/formats.md gives the rules.
namespace qparity {

// Takes the absolute paths out of Experiment::Properties, for dumps in the folder `out`.
absl::Status MakePortable(DumpProperties& properties, const std::filesystem::path& out);

// The dump's properties, with the scenario's files where this machine has them. It looks in the
// dump's folder and those above it, then in the working folder and those above it, and last for the
// bare name in the working folder. If `scenario_path` is absolute, paths start from its folder.
absl::StatusOr<DumpProperties> LocalProperties(const OpenedDump& dump);

}  // namespace qparity
