#include <gmock/gmock.h>

#include <numeric>

#include "absl/strings/str_join.h"
#include "qparity/scenario.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using testing::Must;

// Training example i holds the number i; the three test examples hold 100 to 102.
std::shared_ptr<const Schedule> ScheduleOf(const std::string& keys, int examples = 5,
                                           const ScenarioOverrides& overrides = {}) {
  std::vector<int> numbers(examples);
  std::iota(numbers.begin(), numbers.end(), 0);
  const std::string list = absl::StrJoin(numbers, ",");
  const std::string text = absl::StrCat(
      "model = { layers = [{ op = 'identity' }], loss = 'mean_squared_error' }\n[data]\ninput = [",
      list, "]\ntarget = [", list, "]\ntest_input = [100, 101, 102]\ntest_target = [100, 101, 102]",
      "\n[schedule]\n", keys);
  return Must(ParseScenario(text, "s.toml", overrides)).schedule;
}

// Eval steps are in brackets.
std::string Batches(const Schedule& schedule) {
  std::vector<std::string> batches;
  for (int64_t number = 0; number < schedule.steps(); ++number) {
    const Step step = schedule.At(number);
    EXPECT_EQ(step.context.step, number);
    const Tensor& input = step.batch.at("data/input");
    EXPECT_TRUE(Identical(input.view(), step.batch.at("data/target").view()));
    const std::string batch = absl::StrJoin(input, ",");
    batches.push_back(step.context.training() ? batch : "(" + batch + ")");
  }
  return absl::StrJoin(batches, " ");
}

const std::string kInOrder = "batch_size = 2\nshuffle = false\n";

TEST(Schedule, EndsAnEpochWithASmallerBatch) {
  EXPECT_EQ(Batches(*ScheduleOf(kInOrder + "epochs = 2")), "0,1 2,3 4 0,1 2,3 4");
  EXPECT_EQ(Batches(*ScheduleOf(kInOrder + "epochs = 2\ndrop_last = true")), "0,1 2,3 0,1 2,3");
}

TEST(Schedule, EvalStepsUseUpNoTrainingBatch) {
  EXPECT_EQ(Batches(*ScheduleOf(kInOrder + "epochs = 2\neval_every = 2")),
            "0,1 2,3 (100,101) 4 0,1 (102) 2,3 4");
  EXPECT_EQ(Batches(*ScheduleOf(kInOrder + "epochs = 1\neval_at = [3, 0, 9]")),
            "(100,101) 0,1 2,3 (102) 4");
}

TEST(Schedule, TheTestStageSeesEveryTestExampleOnce) {
  const auto schedule = ScheduleOf(kInOrder + "steps = 2\neval_every = 1\ntest = true");
  EXPECT_EQ(Batches(*schedule), "0,1 (100,101) (100,101) (102)");
  EXPECT_EQ(schedule->test_begin(), 2);
}

TEST(Schedule, AGivenStepCountGoesRoundTheDataAndSkipsTheTest) {
  const auto schedule = ScheduleOf(kInOrder + "epochs = 1\ntest = true", 5, {.steps = 4});
  EXPECT_EQ(Batches(*schedule), "0,1 2,3 4 0,1");
  EXPECT_EQ(schedule->test_begin(), 4);
}

TEST(Schedule, EachEpochIsAPermutationOfItsOwn) {
  const auto epoch = [](int examples, uint64_t seed, int64_t number) {
    const Step step = ScheduleOf("batch_size = 1000", examples, {.seed = seed})->At(number);
    const Tensor& input = step.batch.at("data/input");
    return std::vector<float>(input.begin(), input.end());
  };
  for (const int examples : {1, 2, 3, 15, 16, 17, 64, 257}) {
    std::vector<float> rows = epoch(examples, 0, 1);
    std::sort(rows.begin(), rows.end());
    std::vector<float> every(examples);
    std::iota(every.begin(), every.end(), 0);
    EXPECT_EQ(rows, every);
  }
  EXPECT_EQ(epoch(50, 0, 0), epoch(50, 0, 0));
  EXPECT_NE(epoch(50, 0, 0), epoch(50, 0, 1));
  EXPECT_NE(epoch(50, 0, 0), epoch(50, 1, 0));
}

}  // namespace
}  // namespace qparity
