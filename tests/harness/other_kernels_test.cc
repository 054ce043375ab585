// Dumps of a build whose default kernels summed in another order than this one's.
#include <gmock/gmock.h>

#include "compare/judge/diff/audit.h"
#include "harness/baseline.h"
#include "harness/replayer.h"
#include "harness/run.h"
#include "qparity/gtest.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::HasSubstr;

class OtherKernels : public ::testing::Test {
 protected:
  RunResult RunInto(const std::filesystem::path& out, const char* kernels, bool capture_all) const {
    Experiment experiment = Must(Experiment::Create(
        Must(LoadScenario("fixtures/faults/scenarios/small.toml", {.steps = 12}))));
    for (Recipe& recipe : experiment.recipes) recipe.settings.kernels = kernels;
    return Must(RunExperiment(experiment, {.out = out, .capture_all = capture_all}));
  }

  ScratchFolder folder_;
  std::filesystem::path old_ = folder_.path() / "old";
};

TEST_F(OtherKernels, TheDumpsOpenWholeAndAReplaySaysThatItsBitsDiffer) {
  RunInto(old_, "unfold", /*capture_all=*/false);
  EXPECT_THAT(Diff(old_ / "eager.h5", old_ / "static.h5"), Agrees());

  const OpenedDump dump = Must(OpenedDump::Open(old_ / "static.h5"));
  EXPECT_EQ(dump.reader->steps().size(), 12);
  const std::unique_ptr<Replayer> replayer = Must(Replayer::Create({&dump}));
  const Verdict audited = Must(
      Audit(dump, {.replay = [&](int64_t step) { return Must(replayer->At(step))[kLeader]; }}));
  EXPECT_EQ(audited.outcome, Outcome::kInconclusive);
  EXPECT_THAT(audited.reason, HasSubstr("a replay here gives other bits"));
}

TEST_F(OtherKernels, AsABaselineTheyRaiseNoAlarm) {
  for (const bool capture_all : {false, true}) {
    RunInto(old_, "unfold", capture_all);
    RunResult run = RunInto(folder_.path() / "new", "auto", capture_all);
    Must(Must(Baseline::Open(old_, folder_.path() / "new")).Check(run));
    EXPECT_EQ(run.verdict.outcome, capture_all ? Outcome::kAgree : Outcome::kInconclusive);
  }
}

}  // namespace
}  // namespace qparity::testing
