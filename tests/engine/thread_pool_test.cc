#include "engine/core/thread_pool.h"

#include <gmock/gmock.h>

#include <atomic>
#include <latch>
#include <numeric>
#include <stdexcept>

namespace qparity {
namespace {

class ThreadPoolTest : public ::testing::TestWithParam<int> {};

TEST_P(ThreadPoolTest, EachLaneRunsInOrder) {
  std::vector<int> lanes[3];
  ThreadPool pool(GetParam());
  std::vector<std::future<int>> results;
  for (int i = 0; i < 900; ++i) {
    std::vector<int>* lane = &lanes[i % 3];
    results.push_back(pool.Post(lane, [=] { return lane->emplace_back(i / 3); }));
  }
  for (int i = 900; i-- > 0;) EXPECT_EQ(pool.Await(results[i]), i / 3);
  std::vector<int> rising(300);
  std::iota(rising.begin(), rising.end(), 0);
  EXPECT_THAT(lanes, ::testing::Each(rising));
}

TEST_P(ThreadPoolTest, ForEachTakesEachIndexOnceAndOnEveryThread) {
  ThreadPool pool(GetParam());
  std::vector<std::atomic<int>> calls(500);
  std::latch together(GetParam());
  ThreadPool::ForEach(&pool, calls.size(), [&](size_t i) {
    if (static_cast<int>(i) < GetParam()) together.arrive_and_wait();
    ++calls[i];
  });
  for (const std::atomic<int>& count : calls) EXPECT_EQ(count, 1);
}

TEST_P(ThreadPoolTest, AnExceptionReachesTheOwner) {
  ThreadPool pool(GetParam());
  const auto fail = [](size_t i) {
    if (i == 7) throw std::runtime_error("seven");
  };
  EXPECT_THROW(ThreadPool::ForEach(&pool, 20, fail), std::runtime_error);
  std::future<void> result = pool.Post(nullptr, [&] { fail(7); });
  EXPECT_THROW(pool.Await(result), std::runtime_error);
}

INSTANTIATE_TEST_SUITE_P(Threads, ThreadPoolTest, ::testing::Values(1, 2, 5));

}  // namespace
}  // namespace qparity
