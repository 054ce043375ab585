#pragma once

#include <filesystem>
#include <memory>

#include "compare/judge/run/run_header.h"
#include "compare/storage/dump/dump.h"
#include "qparity/compare.h"

namespace qparity {

// A property: why the run did not pass, if that was a check whose tensors are not in its dumps.
inline constexpr char kFailedCheckProperty[] = "failed_check";

// A property of a stage whose start state is the work of earlier stages' kernels.
inline constexpr char kComputedStartProperty[] = "computed_start";

// What it means if two runs of such a stage start from different states.
enum class StartState {
  kEqual,    // a fault: the earlier stages gave the same bits
  kDrifted,  // nothing: the earlier stages agreed, but for drift
  kUnknown,  // no verdict
};

// A dump with its header read.
struct OpenedDump {
  static absl::StatusOr<OpenedDump> Open(const std::filesystem::path& path);

  // Why the dump cannot stand for its whole run; empty if it can.
  absl::StatusOr<std::string> WhyIncomplete() const;
  // Whether its run had a finding in the last step, and stopped there.
  absl::StatusOr<bool> StopsAtFinding() const;
  // Whether it ends with its run's verdict, and that verdict. `sides` stand in if it names none.
  bool HasVerdict() const;
  absl::StatusOr<Verdict> StoredVerdict(const Both<std::string>& sides) const;

  std::filesystem::path path;
  std::unique_ptr<DumpReader> reader;
  RunHeader header;
};

// Whether one run wrote both, so that their stored bounds are for each other.
bool FromOneRun(const Both<OpenedDump>& dumps);

// Whether one has dump format 1, and the other a later one. What the first has rounded to float32
// can then be compared only with a value that is rounded too.
bool OneIsRounded(const Both<OpenedDump>& dumps);

// What JudgeStep needs beside a step's records.
absl::StatusOr<Both<ExactTensors>> ReadWide(const Both<OpenedDump>& dumps, int64_t step);

// `added` wins over the rules of the dumps. Of separate runs only the rules that both have count,
// since neither may loosen the check of the other.
Rules MergedRules(const Both<OpenedDump>& dumps, const Rules& added);

}  // namespace qparity
