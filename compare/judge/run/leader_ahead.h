#pragma once

#include <deque>
#include <future>

#include "compare/judge/pair/engine_pair.h"
#include "engine/core/thread_pool.h"
#include "qparity/compare.h"

namespace qparity {

// The leader's steps, in order. Nothing that the follower does reaches the leader, so it may run
// while earlier steps are still being followed and judged.
class LeaderAhead {
 public:
  struct Led {
    Step step;
    StepRecord record;
  };

  // `engines` and `steps` must outlive the pool. Without `runs_ahead`, a step runs when asked for.
  LeaderAhead(EnginePair& engines, const Steps& steps, int64_t first, ThreadPool& pool,
              bool runs_ahead)
      : engines_(engines), steps_(steps), pool_(pool), runs_ahead_(runs_ahead), next_(first) {}

  absl::StatusOr<Led> Next();

 private:
  void Start(size_t count);

  EnginePair& engines_;
  const Steps& steps_;
  ThreadPool& pool_;
  const bool runs_ahead_;
  // The first step that has not been started.
  int64_t next_;
  size_t largest_record_ = 1;
  std::deque<std::future<absl::StatusOr<Led>>> started_;
};

}  // namespace qparity
