#include "compare/judge/run/run_header.h"

#include <gmock/gmock.h>

#include "tests/support/status.h"

namespace qparity {
namespace {

TEST(RunHeader, TakesOnlyAWholeNumberOfSteps) {
  EXPECT_EQ(testing::Must(ReadHeader({{"run", R"({"planned_steps": 3})"}})).planned_steps, 3);
  for (const char* text : {R"({"planned_steps": 1e39})", R"({"planned_steps": 2.5})"}) {
    EXPECT_THAT(testing::ErrorOf(ReadHeader({{"run", text}})),
                ::testing::HasSubstr("whole number"));
  }
}

}  // namespace
}  // namespace qparity
