#include "compare/storage/dump/worker.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <optional>
#include <system_error>

#include "compare/storage/dump/format.h"
#include "qparity/core.h"

namespace qparity::dump {
namespace {

using Message = Worker::Message;

constexpr int kOutOfMemory = 3;

// Set in a child.
struct AtStart {
  rlimit memory_limit = {};
  // 0 if unknown.
  double memory = 0;
};
std::optional<AtStart> start;

// Calls send or recv until all the elements have passed.
template <typename Call, typename Elements>
bool Pass(Call call, int socket, Elements& elements) {
  const size_t size = elements.size() * sizeof(elements[0]);
  auto* bytes = static_cast<char*>(PieceOf(elements.data(), size).iov_base);
  for (size_t done = 0; done < size;) {
    const ssize_t passed = call(socket, bytes + done, size - done, MSG_NOSIGNAL);
    if (passed == 0 || (passed < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(passed, 0);
  }
  return true;
}

// The status code, then the sizes of the texts, the numbers and the values.
using Header = std::array<uint64_t, 4>;

bool Send(int socket, const Message& message, absl::StatusCode code = absl::StatusCode::kOk) {
  std::string texts;
  for (const std::string& text : message.texts) AppendText(text, texts);
  const Header header = {static_cast<uint64_t>(code), texts.size(), message.numbers.size(),
                         message.values.size()};
  return Pass(send, socket, header) && Pass(send, socket, texts) &&
         Pass(send, socket, message.numbers) && Pass(send, socket, message.values);
}

// Empty if the other end is gone.
std::optional<absl::StatusOr<Message>> Receive(int socket) {
  Header header = {};
  if (!Pass(recv, socket, header)) return std::nullopt;
  std::string texts(header[1], '\0');
  Message message{{}, std::vector<int64_t>(header[2]), std::vector<double>(header[3])};
  if (!Pass(recv, socket, texts) || !Pass(recv, socket, message.numbers) ||
      !Pass(recv, socket, message.values)) {
    return std::nullopt;
  }
  QP_ASSIGN_OR_RETURN(message.texts, SplitTexts(texts));
  if (header[0] == 0) return absl::StatusOr<Message>(std::move(message));
  return absl::Status(static_cast<absl::StatusCode>(header[0]), message.texts.at(0));
}

// Leaves the child nothing of its parent's that could print, linger or catch a crash. Gives the
// socket's new number.
int Detach(int socket) {
  constexpr int kSocket = 3;
  dup2(socket, kSocket);
  const int nowhere = open("/dev/null", O_RDWR);
  for (int stream = 0; stream < kSocket; ++stream) dup2(nowhere, stream);
#ifdef SYS_close_range
  syscall(SYS_close_range, kSocket + 1, ~0U, 0);
#endif
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTERM, SIGPROF}) {
    std::signal(number, SIG_DFL);
  }
  // Ctrl-C is the parent's to answer.
  std::signal(SIGINT, SIG_IGN);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  const rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  h5::RenewLockAfterFork();

  start.emplace();
  getrlimit(RLIMIT_AS, &start->memory_limit);
  std::ifstream("/proc/self/statm") >> start->memory;
  start->memory *= static_cast<double>(sysconf(_SC_PAGESIZE));
  return kSocket;
}

[[noreturn]] void RunChild(int socket, const Worker::Serve& serve) {
  try {
    socket = Detach(socket);
    while (const std::optional<absl::StatusOr<Message>> question = Receive(socket)) {
      const absl::StatusOr<Message> answer = serve(question->value());
      const absl::Status& status = answer.status();
      if (!(answer.ok() ? Send(socket, *answer)
                        : Send(socket, {{std::string(status.message())}}, status.code()))) {
        break;
      }
    }
  } catch (const std::bad_alloc&) {
    _exit(kOutOfMemory);
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> Worker::Start(const Serve& serve) {
  const auto failure = [](int error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a process to read it: ",
                                                     std::generic_category().message(error)));
  };
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) return failure(errno);
  // So that no other thread is half way through HDF5.
  const h5::Lock lock;
  const pid_t child = fork();
  const int error = errno;
  close(ends[child == 0 ? 0 : 1]);
  if (child == 0) RunChild(ends[1], serve);
  if (child > 0) return std::unique_ptr<Worker>(new Worker(child, ends[0]));
  close(ends[0]);
  return failure(error);
}

Worker::Worker(pid_t child, int socket) : child_(child), owner_(getpid()), socket_(socket) {}

Worker::~Worker() {
  if (getpid() == owner_ && death_.ok()) Reap().IgnoreError();
  close(socket_);
}

absl::StatusOr<Message> Worker::Ask(const Message& question) {
  if (getpid() != owner_) {
    return absl::FailedPreconditionError("another process opened it; open it again in this one");
  }
  QP_RETURN_IF_ERROR(death_);
  try {
    if (Send(socket_, question)) {
      if (auto answer = Receive(socket_)) return *std::move(answer);
    }
    death_ = Reap();
  } catch (const std::bad_alloc&) {
    Reap().IgnoreError();
    death_ = absl::ResourceExhaustedError("it does not fit in memory; split it");
  }
  return death_;
}

void Worker::Limit(double seconds, double bytes) {
  if (!start) return;
  const auto microseconds = static_cast<int64_t>(std::min(seconds, 1e8) * 1e6);
  const itimerval timer = {.it_value = {microseconds / 1'000'000, microseconds % 1'000'000}};
  setitimer(ITIMER_PROF, &timer, nullptr);
  if (start->memory == 0) return;
  rlimit limit = start->memory_limit;
  limit.rlim_cur =
      std::min(limit.rlim_cur, static_cast<rlim_t>(std::min(start->memory + bytes, 0x1p62)));
  setrlimit(RLIMIT_AS, &limit);
}

absl::Status Worker::Reap() {
  shutdown(socket_, SHUT_RDWR);
  int how = 0;
  while (waitpid(child_, &how, 0) < 0 && errno == EINTR) continue;
  const int signal = WIFSIGNALED(how) ? WTERMSIG(how) : 0;
  if (signal == SIGKILL || (WIFEXITED(how) && WEXITSTATUS(how) == kOutOfMemory)) {
    return absl::ResourceExhaustedError("it is damaged, or does not fit in memory");
  }
  return absl::DataLossError(absl::StrCat("it is damaged: the HDF5 library ",
                                          signal == SIGPROF ? "got stuck" : "crashed",
                                          " on it; copy or write it again"));
}

}  // namespace qparity::dump
