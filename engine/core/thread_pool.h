#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace qparity {

// Runs jobs on a fixed number of threads. The owner's thread is one of them: it takes jobs
// whenever it waits, so a pool of one starts no thread and runs the same code.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  // Waits for the jobs that have begun, and drops the others.
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Jobs of one `lane`, which is the address of what they use, run one at a time and in order.
  template <typename Job>
  auto Post(const void* lane, Job job) {
    std::packaged_task<decltype(job())()> task(std::move(job));
    auto result = task.get_future();
    Add({lane, std::packaged_task<void()>(std::move(task))}, /*urgent=*/false);
    return result;
  }

  template <typename T>
  T Await(std::future<T>& result) {
    WorkUntil([&] { return IsReady(result); });
    return result.get();
  }

  // Calls body(i) for each i below `count`, in no fixed order. `pool` may be null.
  static void ForEach(ThreadPool* pool, size_t count, const std::function<void(size_t)>& body);

 private:
  struct Waiting {
    // Null if it may run beside any other.
    const void* lane;
    std::packaged_task<void()> run;
  };

  template <typename T>
  static bool IsReady(const std::future<T>& result) {
    return result.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  void Add(Waiting job, bool urgent);
  void WorkUntil(const std::function<bool()>& done);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Waiting> waiting_;
  std::vector<const void*> busy_lanes_;
  bool closing_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace qparity
