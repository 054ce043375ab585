#include <limits>

#include "compare/tools/inspect/inspection_text.h"
#include "gmock/gmock.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using InspectTest = DumpTest;

TEST_F(InspectTest, ShowsADumpThatIsBeingWritten) {
  const auto writer = Must(DumpWriter::Create(path_, {}));
  EXPECT_THAT(InspectionText(Must(Inspect(path_, {})), {}, false), HasSubstr("no steps"));
  Must(AppendRecord(*writer, ExampleStep(0)));
  Must(AppendRecord(*writer, ExampleStep(1)));
  EXPECT_THAT(InspectionText(Must(Inspect(path_, {.tensors = "*/scale"})), {}, false),
              AllOf(HasSubstr("unfinished"), HasSubstr("0.5 to 1000.5")));
}

TEST(SparklineTest, ScalesToTheFiniteValues) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  EXPECT_EQ(Sparkline({0, 7, kInfinity, 3}, 10), "▁█!▄");
  EXPECT_EQ(Sparkline({0, 2, 7, 9}, 2), "▁█");
  EXPECT_EQ(Sparkline({-1.7e308, 1.7e308}, 2), "▁█");
  EXPECT_EQ(Sparkline(std::vector(10, 0.1), 3), "▁▁▁");
  EXPECT_EQ(Sparkline({}, 3), "");
}

}  // namespace
}  // namespace qparity::testing
