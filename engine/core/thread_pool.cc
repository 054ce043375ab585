#include "engine/core/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <system_error>

namespace qparity {

ThreadPool::ThreadPool(int threads) {
  try {
    for (int i = 1; i < threads; ++i) {
      workers_.emplace_back([this] { WorkUntil([this] { return closing_; }); });
    }
  } catch (const std::system_error&) {
    // The system allows no more threads, and fewer give the same results.
  }
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Add(Waiting job, bool urgent) {
  {
    const std::scoped_lock lock(mutex_);
    waiting_.insert(urgent ? waiting_.begin() : waiting_.end(), std::move(job));
  }
  changed_.notify_all();
}

void ThreadPool::WorkUntil(const std::function<bool()>& done) {
  std::unique_lock lock(mutex_);
  while (!done()) {
    const auto next = std::find_if(waiting_.begin(), waiting_.end(), [&](const Waiting& job) {
      return std::find(busy_lanes_.begin(), busy_lanes_.end(), job.lane) == busy_lanes_.end();
    });
    if (next == waiting_.end()) {
      changed_.wait(lock);
      continue;
    }
    Waiting job = std::move(*next);
    waiting_.erase(next);
    if (job.lane != nullptr) busy_lanes_.push_back(job.lane);
    lock.unlock();
    job.run();
    job.run = {};
    lock.lock();
    std::erase(busy_lanes_, job.lane);
    changed_.notify_all();
  }
}

void ThreadPool::ForEach(ThreadPool* pool, size_t count, const std::function<void(size_t)>& body) {
  std::atomic<size_t> next = 0;
  const auto take_some = [&] {
    for (size_t i = next++; i < count; i = next++) body(i);
  };
  if (pool == nullptr || pool->workers_.empty() || count < 2) return take_some();
  std::vector<std::future<void>> shares;
  while (shares.size() < std::min(count, pool->workers_.size() + 1)) {
    std::packaged_task<void()> task(take_some);
    shares.push_back(task.get_future());
    pool->Add({nullptr, std::move(task)}, /*urgent=*/true);
  }
  // All must have ended before one's exception takes this frame away.
  pool->WorkUntil([&] { return std::all_of(shares.begin(), shares.end(), IsReady<void>); });
  for (std::future<void>& share : shares) share.get();
}

}  // namespace qparity
