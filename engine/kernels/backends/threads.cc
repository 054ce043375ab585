#include "engine/kernels/backends/threads.h"

#include <dlfcn.h>

#include <algorithm>

#include "qparity/kernels.h"

namespace qparity {
namespace {

thread_local int kernel_threads = 1;

// Looked up, not linked: it must be the runtime that oneDNN loaded, which need not be our
// compiler's. Both are null if oneDNN was built without OpenMP.
struct OpenMp {
  int (*get)() = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
  void (*set)(int) = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
};

// Returns the count that it replaced.
int ExchangeThreads(int threads) {
  static const OpenMp runtime;
  if (runtime.get == nullptr || runtime.set == nullptr) return threads;
  const int before = runtime.get();
  if (before != threads) runtime.set(threads);
  return before;
}

}  // namespace

void SetKernelThreads(int threads) { kernel_threads = std::max(threads, 1); }

namespace kernels {

ThreadLimit::ThreadLimit() : threads_(kernel_threads), before_(ExchangeThreads(threads_)) {}

ThreadLimit::~ThreadLimit() { ExchangeThreads(before_); }

}  // namespace kernels
}  // namespace qparity
