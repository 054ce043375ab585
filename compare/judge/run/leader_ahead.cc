#include "compare/judge/run/leader_ahead.h"

#include <algorithm>

#include "qparity/core.h"

namespace qparity {
namespace {

// Enough to even out the steps' costs, and few enough to stay in the cache.
constexpr size_t kMostStepsAhead = 2;
constexpr size_t kMostBytesAhead = size_t{1} << 30;

size_t Bytes(const StepRecord& record) {
  size_t bytes = 0;
  for (const auto& each : record.tensors) bytes += each.second.size() * sizeof(float);
  return bytes;
}

absl::StatusOr<LeaderAhead::Led> Lead(EnginePair& engines, const Steps& steps, int64_t index) {
  Step step = steps.at(index);
  if (step.context.step != index) return BadInput("step ", index, " must carry that number");
  QP_ASSIGN_OR_RETURN(StepRecord record, engines.Lead(step));
  return LeaderAhead::Led{std::move(step), std::move(record)};
}

}  // namespace

absl::StatusOr<LeaderAhead::Led> LeaderAhead::Next() {
  Start(1);
  QP_ASSIGN_OR_RETURN(Led led, pool_.Await(started_.front()));
  started_.pop_front();
  largest_record_ = std::max(largest_record_, Bytes(led.record));
  if (runs_ahead_) Start(std::min(kMostStepsAhead, kMostBytesAhead / largest_record_));
  return led;
}

void LeaderAhead::Start(size_t count) {
  for (; started_.size() < count && next_ < steps_.count; ++next_) {
    started_.push_back(pool_.Post(&engines_, [&engines = engines_, &steps = steps_, index = next_] {
      return Lead(engines, steps, index);
    }));
  }
}

}  // namespace qparity
