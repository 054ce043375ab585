#include <string>

#include "compare/judge/run/run_header.h"
#include "gmock/gmock.h"
#include "qparity/compare.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

class LateFollowerTest : public DumpTest {
 protected:
  // The verdict on a leader's steps 0 to 3, and a follower's from 2 to `last`.
  Verdict VerdictOn(int last, const DumpProperties& more, const std::string& run_id = "run") {
    Write({.side = "a", .run_id = "run"}, {}, 0, 3);
    Write({.side = "b", .run_id = run_id}, more, 2, last);
    return Must(Diff(folder_ / "a", folder_ / "b"));
  }

  void Write(const RunHeader& header, const DumpProperties& more, int first, int last) {
    const auto writer = Must(DumpWriter::Create(folder_ / header.side, WriteHeader(header, more)));
    for (int step = first; step <= last; ++step) {
      const Tensor weight = Tensor::Scalar(static_cast<float>(step));
      Must(writer->Append({.step = step}, {{"fc/weight", weight.view()}}));
    }
    Must(writer->Close());
  }
};

TEST_F(LateFollowerTest, CoversTheLeadersLaterStepsAndSaysSo) {
  const Verdict verdict = VerdictOn(3, {{"begins_late", "yes"}});
  EXPECT_EQ(verdict.outcome, Outcome::kAgree);
  EXPECT_THAT(verdict.notes, ::testing::Contains(::testing::HasSubstr("steps 2 to 3")));
}

TEST_F(LateFollowerTest, AnyOtherMissingStepIsInconclusive) {
  EXPECT_EQ(VerdictOn(2, {{"begins_late", "yes"}}).outcome, Outcome::kInconclusive);
  EXPECT_EQ(VerdictOn(3, {}).outcome, Outcome::kInconclusive);
  EXPECT_EQ(VerdictOn(3, {{"begins_late", "yes"}}, "other").outcome, Outcome::kInconclusive);
}

}  // namespace
}  // namespace qparity::testing
