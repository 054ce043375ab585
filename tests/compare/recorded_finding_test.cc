#include "compare/diff/recorded_finding.h"

#include <gtest/gtest.h>

#include <fstream>

namespace qparity {
namespace {

std::optional<Finding> WithStep(const std::string& step) {
  const std::filesystem::path path = ::testing::TempDir() + "qparity_recorded_finding.json";
  std::ofstream(path) << R"({"first": {"step": )" << step << R"(, "mode": "train", "probe": false,
      "layer": "fc", "tensor": "fc/output", "detail": "missing", "side": null, "cause": null,
      "explanation": null, "phase": "forward"}})";
  std::optional<Finding> finding = RecordedFinding(path, {"a", "b"});
  std::filesystem::remove(path);
  return finding;
}

TEST(RecordedFinding, TakesOnlyAWholeStep) {
  EXPECT_EQ(WithStep("3").value().step, 3);
  EXPECT_FALSE(WithStep("1e39"));
  EXPECT_FALSE(WithStep("2.5"));
}

}  // namespace
}  // namespace qparity
