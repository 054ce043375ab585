#include <cmath>
#include <string>
#include <vector>

#include "compare/judge/run/run_header.h"
#include "gmock/gmock.h"
#include "qparity/compare.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

// Dumps without a graph, as Python writes them.
class GoneNanTest : public DumpTest {
 protected:
  // The verdict on two equal dumps whose second step has these values.
  Verdict VerdictOn(bool one_run, float loss, const std::vector<float>& weight) {
    for (const std::string side : {"a", "b"}) {
      const DumpProperties properties =
          WriteHeader({.side = side, .run_id = one_run ? "run" : side});
      const auto writer = Must(DumpWriter::Create(folder_ / side, properties));
      for (const int step : {0, 1}) {
        const Tensor weights({2}, {step == 0 ? 1 : weight[0], step == 0 ? 2 : weight[1]});
        const Tensor losses = Tensor::Scalar(step == 0 ? 3 : loss);
        const Tensor count = Tensor::Scalar(static_cast<float>(step));
        Must(writer->Append({.step = step}, {{"fc/weight", weights.view()},
                                             {"(loss)/output", losses.view()},
                                             {"bn/count", count.view(), 0}}));
      }
      Must(writer->Close());
    }
    return Must(Diff(folder_ / "a", folder_ / "b"));
  }
};

TEST_F(GoneNanTest, EarlierStepsAndCountersMakeNoPass) {
  for (const bool one_run : {false, true}) {
    const Verdict verdict = VerdictOn(one_run, NAN, {1, 2});
    EXPECT_EQ(verdict.outcome, Outcome::kInconclusive);
    EXPECT_THAT(verdict.reason, ::testing::HasSubstr("step 1, (loss)/output"));
    EXPECT_EQ(VerdictOn(one_run, 3, {NAN, NAN}).outcome, Outcome::kInconclusive);
    EXPECT_EQ(VerdictOn(one_run, 3, {1, NAN}).outcome, Outcome::kAgree);
  }
}

}  // namespace
}  // namespace qparity::testing
