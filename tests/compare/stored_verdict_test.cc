#include "compare/judge/run/stored_verdict.h"

#include <gtest/gtest.h>

#include "qparity/compare.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

absl::StatusOr<Verdict> WithStep(const std::string& step) {
  return ReadStoredVerdict(
      R"({"steps": 4, "compared": 9, "elided": 0, "reason": null, "notes": [], "first": {"step": )" +
          step + R"(, "mode": "train", "probe": false, "layer": "fc", "tensor": "fc/output",
          "detail": "missing", "side": null, "cause": null, "explanation": null,
          "phase": "forward"}})",
      {"a", "b"});
}

TEST(StoredVerdict, TakesOnlyAWholeStep) {
  EXPECT_EQ(Must(WithStep("3")).first.value().step, 3);
  EXPECT_FALSE(WithStep("1e39").ok());
  EXPECT_FALSE(WithStep("2.5").ok());
}

TEST(StoredVerdict, ReadsAsItWasWritten) {
  Verdict verdict{.sides = {"int8", "fake"}, .steps = 9, .steps_after = 2, .compared = 30};
  verdict.first = Finding{.kind = Finding::Kind::kAudit,
                          .step = 6,
                          .mode = Mode::kEval,
                          .layer = "fc",
                          .tensor = "fc/output",
                          .element = {1, 2},
                          .values = {0.5, INFINITY},
                          .bound = 0.25,
                          .expected = 3,
                          .differing = 2,
                          .size = 8,
                          .side = "fake",
                          .side_reason = "the referee says so",
                          .cause = "stale-scale",
                          .explanation = "it is old",
                          .pass = "fusion"};
  verdict.rules = {{"accept a (b)", true, {{{"moving-rate", "a/scale"}, 1}}, {"a[moving-rate]"}}};
  verdict.Conclude();
  EXPECT_EQ(VerdictText(Must(ReadStoredVerdict(StoredVerdictText(verdict), {}))),
            VerdictText(verdict));
}

}  // namespace
}  // namespace qparity::testing
