// Written by qparity reduce.
// DIVERGE at step 0 (eval), layer fc1.input_quant, in fc1.input_quant/state.
// Wrong side: static.
// Cause: observer-updated-in-eval.

#include <qparity/gtest.h>

namespace qparity {

TEST(Reduced, CaseAgrees) {
  // A relative path starts from the folder that the test runs in.
  EXPECT_THAT(RunScenario("case.toml"), Agrees());
}

}  // namespace qparity
