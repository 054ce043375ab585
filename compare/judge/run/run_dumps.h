#pragma once

#include <memory>
#include <string>

#include "compare/judge/pair/engine_pair.h"
#include "compare/judge/run/capture.h"
#include "qparity/compare.h"

namespace qparity {

// The two dumps of a live run, in the folder `options.out`.
class RunDumps {
 public:
  static absl::StatusOr<RunDumps> Open(const EnginePair& engines, const Both<std::string>& sides,
                                       int64_t planned_steps, const CompareOptions& options);

  // As WriteStep, for each side.
  absl::Status Write(const PairJudge& judge, const Both<StepRecord>& records, Capture capture,
                     const Both<StepRecord>* probe, bool stops);
  // The dumps end with `last`, and with the verdict unless `last` has one.
  absl::Status Close(const Verdict& verdict, DumpProperties last);

 private:
  Both<std::unique_ptr<DumpWriter>> writers_;
};

}  // namespace qparity
