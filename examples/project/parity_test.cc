#include <qparity/gtest.h>

namespace {

using qparity::Agrees;
using qparity::DivergesAt;
using qparity::RunScenario;

TEST(Parity, TheEnginesAgree) { EXPECT_THAT(RunScenario("model.toml"), Agrees()); }

TEST(Parity, TheyAgreeWithFourBits) {
  EXPECT_THAT(RunScenario("model.toml", {.steps = 10, .bits = 4}), Agrees());
}

// Step 5 is the first eval step, in which an observer must stand still.
TEST(Parity, APlantedFaultIsFound) {
  EXPECT_THAT(RunScenario("model.toml", {}, "is-test-ignored"), DivergesAt(5, "conv.input_quant"));
}

}  // namespace
