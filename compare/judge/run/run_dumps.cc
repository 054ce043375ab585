#include "compare/judge/run/run_dumps.h"

#include "compare/judge/run/out_folder.h"
#include "compare/judge/run/run_header.h"
#include "compare/judge/run/stored_verdict.h"
#include "qparity/core.h"

namespace qparity {

absl::StatusOr<RunDumps> RunDumps::Open(const EnginePair& engines, const Both<std::string>& sides,
                                        int64_t planned_steps, const CompareOptions& options) {
  std::error_code error;
  std::filesystem::create_directories(options.out, error);
  if (error) {
    return BadInput(options.out.string(), ": cannot make this folder (", error.message(),
                    "); name another");
  }
  QP_RETURN_IF_ERROR(CheckDumpPaths(options.out, sides));
  if (options.resume)
    QP_RETURN_IF_ERROR(KeepEarlierSteps(options.out, sides, options.resume->step));
  const std::string run_id = NewRunId();
  const Both<ElisionsByMode> elided = engines.Elided();
  RunDumps dumps;
  for (const int side : {kFollower, kLeader}) {
    const RunHeader header{
        sides[side],  run_id,       options.lockstep, planned_steps, engines.graphs()[side],
        elided[side], options.rules};
    QP_ASSIGN_OR_RETURN(dumps.writers_[side],
                        DumpWriter::Create(DumpIn(options.out, header.side),
                                           WriteHeader(header, options.properties)));
  }
  RemoveStaleFiles(options.out, sides, [&](const std::string& folder) {
    return options.resume && folder.starts_with(kEarlierStepsPrefix);
  });
  return dumps;
}

absl::Status RunDumps::Write(const PairJudge& judge, const Both<StepRecord>& records,
                             Capture capture, const Both<StepRecord>* probe, bool stops) {
  for (const int side : {kFollower, kLeader}) {
    QP_RETURN_IF_ERROR(WriteStep(*writers_[side], judge.auditor(side), records[side], capture,
                                 probe != nullptr ? &(*probe)[side] : nullptr, stops));
  }
  return absl::OkStatus();
}

absl::Status RunDumps::Close(const Verdict& verdict, DumpProperties last) {
  last.emplace(kVerdictProperty, StoredVerdictText(verdict));
  for (const auto& writer : writers_) writer->AddProperties(last);
  // Another run takes the follower's dump first, so its lock guards the folder, and goes last.
  for (const int side : {kLeader, kFollower}) QP_RETURN_IF_ERROR(writers_[side]->Close());
  return absl::OkStatus();
}

}  // namespace qparity
