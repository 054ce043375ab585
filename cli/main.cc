#include <malloc.h>

#include <csignal>

#include "cli/commands/commands.h"
#include "cli/commands/verdict_flags.h"
#include "cli/frame/dispatch.h"

namespace {

// Each step frees and makes the same large tensors. By default glibc hands them back to the system,
// and every step faults their pages in again.
void KeepFreedMemory() {
#ifdef __GLIBC__
  constexpr int kMebibyte = 1 << 20;
  mallopt(M_MMAP_THRESHOLD, 32 * kMebibyte);
  mallopt(M_TRIM_THRESHOLD, 256 * kMebibyte);
  // Or each large request would first sweep up the small blocks that were freed since the last.
  mallopt(M_MXFAST, 0);
#endif
}

}  // namespace

int main(int argc, char** argv) {
  KeepFreedMemory();
  // A write beyond the limit on a file's size then fails, as on a full disk, and is cleaned up.
  std::signal(SIGXFSZ, SIG_IGN);
  return qparity::cli::Dispatch(qparity::cli::AllCommands(), {argv + 1, argv + argc},
                                qparity::cli::TellCiOfBadUsage);
}
