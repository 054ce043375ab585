#include "compare/judge/run/stored_verdict.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "compare/judge/text/verdict_json.h"
#include "qparity/compare.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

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

TEST(StoredVerdict, KeepsCallsLaterFindingsAndWorth) {
  Verdict verdict{.sides = {"reference", "candidate"}, .steps = 1, .compared = 30};
  verdict.first = Finding{.kind = Finding::Kind::kAudit,
                          .layer = "mlp",
                          .tensor = "mlp/aten.tanh",
                          .index = 5,
                          .element = {5},
                          .values = {0, 0.625},
                          .bound = 0.125,
                          .expected = 0.25,
                          .differing = 1,
                          .size = 8,
                          .side = "candidate",
                          .side_reason = "float64 says so",
                          .pass = "lowering",
                          .pass_reason = "it is wrong alone too",
                          .call = {"aten.tanh", "model.py:41", "y = torch.tanh(h)", "fused_3"},
                          .judged_alone = 1};
  verdict.later = {{.layer = "head",
                    .tensor = "head/output",
                    .index = 3,
                    .element = {3},
                    .values = {1, 2},
                    .differing = 4,
                    .size = 4,
                    .call = {"aten.floor", "model.py:7", "x.floor()"},
                    .other_call = {"aten.round", "model.py:9", "x.round()"}},
                   {.kind = Finding::Kind::kMissing,
                    .layer = "fc",
                    .tensor = "fc/output",
                    .detail = "it raised"}};
  verdict.worth = {.examined_steps = 1,
                   .calls = {{"formula", 7}, {"none", 1}},
                   .without_oracle = {"mine.op"},
                   .median_error = 0x1p-20,
                   .smallest_error = 0x1p-10,
                   .layer = "norm",
                   .op = "aten.rsqrt",
                   .compiled_ops = 40,
                   .eager_ops = 3};
  verdict.Conclude();

  const Verdict read = Must(ReadStoredVerdict(StoredVerdictText(verdict), {}));
  EXPECT_EQ(VerdictText(read), VerdictText(verdict));
  EXPECT_EQ(VerdictJson(read), VerdictJson(verdict));
  const Finding first = read.first.value_or(Finding());
  EXPECT_EQ(first.judged_alone, 1);
  EXPECT_EQ(first.values[1], 0.625);
  EXPECT_EQ(first.call.code, "y = torch.tanh(h)");
  EXPECT_EQ(first.call.kernel, "fused_3");
  EXPECT_EQ(first.pass_reason, "it is wrong alone too");
  EXPECT_EQ(read.worth.value_or(Worth()).eager_ops, 3);
  ASSERT_EQ(read.later.size(), 2);
  EXPECT_EQ(read.later[0].index, 3);
  EXPECT_EQ(read.later[0].judged_alone, std::nullopt);
  EXPECT_EQ(read.later[0].other_call.source, "model.py:9");
  EXPECT_EQ(read.worth.value_or(Worth()).calls.at("formula"), 7);
}

TEST(StoredVerdict, KeepsEveryLayerAndShowsTheFurthest) {
  Verdict verdict{.sides = {"reference", "candidate"}, .steps = 1, .compared = 30};
  verdict.first = Finding{.kind = Finding::Kind::kMissing, .layer = "head", .detail = "it raised"};
  for (int index = 0; index < 30; ++index) {
    verdict.layers.push_back({"fc" + std::to_string(index), 0.25, true, 100.0 - index});
  }
  verdict.layers.push_back({.layer = "head", .sqnr_db = INFINITY});
  verdict.outputs = {.largest = 0.5, .sqnr_db = -INFINITY, .same_class = 3, .predictions = 4};
  verdict.Conclude();

  const Verdict read = Must(ReadStoredVerdict(StoredVerdictText(verdict), {}));
  EXPECT_EQ(VerdictJson(read), VerdictJson(verdict));
  EXPECT_EQ(read.layers.size(), 31);
  const std::string text = VerdictText(read);
  EXPECT_THAT(text, HasSubstr("  fc7           25%    93.0 dB\n"));
  EXPECT_THAT(text, Not(HasSubstr("fc6 ")));
  EXPECT_THAT(text, HasSubstr("  head            -      equal\n  and 7 more"));
  EXPECT_THAT(text, HasSubstr("(SQNR -inf dB)"));
}

}  // namespace
}  // namespace qparity::testing
