#include <gtest/gtest.h>

#include <numeric>

#include "qparity/eager.h"
#include "qparity/scenario.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using testing::Must;

Scenario Shipped(const std::string& name, const ScenarioOverrides& overrides = {}) {
  return Must(LoadScenario("fixtures/scenarios/" + name + ".toml", overrides));
}

struct LossTap : Tap {
  void Record(absl::string_view key, const View& value) override {
    if (key == "loss/output") losses.push_back(value[0]);
  }
  std::vector<float> losses;
};

class ShippedScenario : public ::testing::TestWithParam<const char*> {};

TEST_P(ShippedScenario, ItsLossFalls) {
  const Scenario scenario = Shipped(GetParam(), {.steps = 100});
  const Graph graph = Must(BuildGraph(scenario.model, scenario.optimizer));
  const auto engine = Must(eager::MakeEngine(graph, scenario.seed, nullptr));
  LossTap tap;
  for (int64_t number = 0; number < 100; ++number) {
    const Step step = scenario.schedule->At(number);
    Must(engine->RunStep(step, step.context.training() ? &tap : nullptr));
  }
  ASSERT_EQ(tap.losses.size(), 93U);
  const double first = std::accumulate(tap.losses.begin(), tap.losses.begin() + 10, 0.0) / 10;
  const double last = std::accumulate(tap.losses.end() - 20, tap.losses.end(), 0.0) / 20;
  EXPECT_LT(last, 0.8 * first);
}

INSTANTIATE_TEST_SUITE_P(Each, ShippedScenario,
                         ::testing::Values("lenet", "resnet20", "mobilenet", "transformer",
                                           "dorefa", "bnn", "recurrent"),
                         [](const auto& each) { return std::string(each.param); });

TEST(LeNet, IsOneEpochWithEvalStepsAndATestStage) {
  const Scenario scenario = Shipped("lenet_reordered");
  EXPECT_NE(scenario.eager.kernels, scenario.compiled.kernels);
  // 60,000 and 10,000 images in batches of 32, and an eval step after every 12.
  EXPECT_EQ(scenario.schedule->test_begin(), 1875 + 156);
  EXPECT_EQ(scenario.schedule->steps(), 1875 + 156 + 313);
  for (int64_t step = 0; step < 14; ++step) {
    EXPECT_EQ(scenario.schedule->At(step).context.training(), step != 12);
  }
  const Tensor images = scenario.schedule->At(0).batch.at("data/input");
  EXPECT_EQ(images.shape(), (Shape{32, 1, 28, 28}));
  EXPECT_EQ(*std::max_element(images.begin(), images.end()), 1);
}

}  // namespace
}  // namespace qparity
