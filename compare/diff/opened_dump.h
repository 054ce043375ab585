#pragma once

#include <filesystem>
#include <memory>

#include "compare/dump/dump.h"
#include "compare/run/run_header.h"

namespace qparity {

// A property: why the run did not pass, if that was a check whose tensors are not in its dumps.
inline constexpr char kFailedCheckProperty[] = "failed_check";

// A dump with its header read.
struct OpenedDump {
  static absl::StatusOr<OpenedDump> Open(const std::filesystem::path& path);

  // Why the dump cannot stand for its whole run; empty if it can.
  absl::StatusOr<std::string> WhyIncomplete() const;
  // Whether its run had a finding in the last step, and stopped there.
  absl::StatusOr<bool> StopsAtFinding() const;

  std::filesystem::path path;
  std::unique_ptr<DumpReader> reader;
  RunHeader header;
};

// Whether one run wrote both, so that their stored bounds are for each other.
bool FromOneRun(const Both<OpenedDump>& dumps);

// `added` wins over the rules of the second dump, and those over the first's.
Rules MergedRules(const Both<OpenedDump>& dumps, const Rules& added);

}  // namespace qparity
