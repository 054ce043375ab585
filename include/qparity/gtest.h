#pragma once

#include <gmock/gmock.h>

#include <ostream>
#include <string>

#include "qparity/qparity.h"

// GoogleTest matchers for a Verdict or a RunResult, bare or in a StatusOr:
//
//   EXPECT_THAT(RunScenario("lenet.toml", {.steps = 20}), Agrees());
//
// A failure prints what the command prints. An error or an inconclusive run matches none of them.
namespace qparity {
namespace matcher_detail {

inline const Verdict* VerdictIn(const Verdict& verdict) { return &verdict; }
inline const Verdict* VerdictIn(const RunResult& run) { return &run.verdict; }
template <typename T>
const Verdict* VerdictIn(const absl::StatusOr<T>& result) {
  return result.ok() ? VerdictIn(*result) : nullptr;
}

}  // namespace matcher_detail

inline void PrintTo(const Verdict& verdict, std::ostream* out) {
  *out << "\n" << VerdictText(verdict);
}
inline void PrintTo(const RunResult& run, std::ostream* out) { PrintTo(run.verdict, out); }
inline void PrintTo(const absl::StatusOr<Verdict>& result, std::ostream* out) {
  if (result.ok()) return PrintTo(*result, out);
  *out << "no verdict: " << result.status().message();
}
inline void PrintTo(const absl::StatusOr<RunResult>& result, std::ostream* out) {
  PrintTo(result.ok() ? absl::StatusOr<Verdict>(result->verdict) : result.status(), out);
}

MATCHER(Agrees, negation ? "the sides do not agree" : "the sides agree") {
  const Verdict* verdict = matcher_detail::VerdictIn(arg);
  return verdict != nullptr && verdict->outcome == Outcome::kAgree;
}

MATCHER_P2(DivergesAt, step, layer,
           absl::StrCat("the first divergence is ", negation ? "not " : "", "at step ", step,
                        ", layer ", layer)) {
  const Verdict* verdict = matcher_detail::VerdictIn(arg);
  return verdict != nullptr && verdict->first && verdict->first->step == step &&
         verdict->first->layer == layer;
}

}  // namespace qparity
