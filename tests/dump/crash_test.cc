#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <ctime>
#include <iostream>
#include <random>

#include "absl/strings/ascii.h"
#include "gmock/gmock.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace {

// What befalls the process at its `write`-th write from now.
struct Mishap {
  int write = 0;
  bool kills = false;
  // Whether the write still lands, up to its first page boundary.
  bool tears = false;
} mishap;
std::atomic<int> writes = 0;
std::atomic<int> tearable_structures = 0;

// HDF5 begins each of its structures with four capitals, such as "OHDR" or "EADB".
bool IsStructure(const void* bytes, size_t size) {
  const auto* letters = static_cast<const char*>(bytes);
  return size >= 4 && std::all_of(letters, letters + 4, absl::ascii_isupper);
}

}  // namespace

// Stands in for the C library's, which is how every byte of a dump reaches the disk.
extern "C" ssize_t pwritev(int descriptor, const iovec* pieces, int count, off_t offset) {
  std::string bytes;
  for (int i = 0; i < count; ++i)
    bytes.append(static_cast<char*>(pieces[i].iov_base), pieces[i].iov_len);
  const auto put = [&](size_t size) {
    return syscall(SYS_pwrite64, descriptor, bytes.data(), std::min(size, bytes.size()), offset);
  };
  const size_t first_page = 4096 - offset % 4096;
  if (first_page < bytes.size() && IsStructure(bytes.data(), bytes.size())) ++tearable_structures;
  if (++writes != mishap.write) return put(bytes.size());
  if (mishap.tears) put(first_page);
  if (mishap.kills) raise(SIGKILL);
  errno = ENOSPC;
  return -1;
}

namespace qparity::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Clock = std::chrono::steady_clock;

// Runs a function in a child process, which reports progress a byte at a time.
class Child {
 public:
  explicit Child(const std::function<void(Child&)>& run) {
    std::fflush(nullptr);
    if (pipe(pipe_) != 0 || (id_ = fork()) < 0) throw std::runtime_error("cannot fork");
    if (id_ == 0) {
      try {
        run(*this);
      } catch (const std::exception&) {
        _exit(1);
      }
      _exit(0);
    }
    close(pipe_[1]);
  }
  ~Child() { close(pipe_[0]); }

  // In the child. The system does the killing: on a busy machine the parent would come too late.
  void DieAfter(size_t reports, int microseconds) {
    last_report_ = reports;
    delay_.it_value.tv_nsec = 1 + 1000L * microseconds;
  }
  void Report() {
    EXPECT_EQ(write(pipe_[1], ".", 1), 1);
    if (++reports_ != last_report_) return;
    sigevent event = {};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGKILL;
    timer_t timer = {};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) == 0)
      timer_settime(timer, 0, &delay_, nullptr);
  }
  void AwaitReports(size_t count) {
    for (char byte = 0; reports_ < count && read(pipe_[0], &byte, 1) == 1;) ++reports_;
  }
  // The wait status.
  int Join() {
    AwaitReports(SIZE_MAX);
    int status = 0;
    waitpid(id_, &status, 0);
    return status;
  }
  size_t reports() const { return reports_; }

 private:
  int pipe_[2] = {};
  pid_t id_ = 0;
  size_t reports_ = 0;
  size_t last_report_ = 0;
  itimerspec delay_ = {};
};

class CrashTest : public DumpTest {
 protected:
  ~CrashTest() override { mishap = {}; }

  // Reports the creation, each step and the close.
  void Record(Child& child, int steps, int64_t bulk) {
    const auto writer = Must(DumpWriter::Create(path_, ExampleProperties(),
                                                typed_ ? DumpTypes::kAny : DumpTypes::kFloat32));
    child.Report();
    for (int i = 0; i < steps; ++i) {
      Must(AppendRecord(*writer, ExampleStep(i, bulk), typed_));
      child.Report();
    }
    Must(writer->Close());
    child.Report();
  }

  void ExpectKept(size_t reports, size_t steps, int64_t bulk) {
    if (reports == 0 && !std::filesystem::exists(path_)) return;
    const auto reader = Must(DumpReader::Open(path_));
    EXPECT_GE(reader->steps().size() + 1, std::min(reports, steps + 1));
    EXPECT_LE(reader->steps().size(), reports);
    if (reports <= steps) {
      EXPECT_FALSE(reader->finished());
    }
    Must(CheckExample(*reader, bulk, typed_));
  }

  bool typed_ = false;
};

class TypedOrNot : public CrashTest, public ::testing::WithParamInterface<bool> {
 protected:
  TypedOrNot() { typed_ = GetParam(); }
};
INSTANTIATE_TEST_SUITE_P(Crash, TypedOrNot, ::testing::Bool());

TEST_F(CrashTest, AKillAtARandomMomentLosesNoStep) {
  constexpr int kSteps = 30;
  std::mt19937 random(1);
  const int wanted = Tries("QPARITY_KILLS", 36);
  int kills = 0;
  int while_closing = 0;
  for (int i = 0; kills < wanted; ++i) {
    ASSERT_LT(i, 100 * wanted) << "the writer always ends before the kill";
    const int64_t bulk = 1 + random() % 20'000;
    const size_t reports = i % 3 == 0 ? kSteps + 1 : 1 + random() % kSteps;
    const int microseconds = static_cast<int>(random() % 1000);
    Child child([&](Child& self) {
      self.DieAfter(reports, microseconds);
      Record(self, kSteps, bulk);
    });
    const int status = child.Join();
    ExpectKept(child.reports(), kSteps, bulk);
    // A kill that comes after the close shows nothing.
    if (child.reports() == kSteps + 2) continue;
    ASSERT_TRUE(WIFSIGNALED(status));
    ++kills;
    while_closing += child.reports() == kSteps + 1 ? 1 : 0;
  }
  std::cout << kills << " kills, " << while_closing << " of them while closing\n";
}

TEST_P(TypedOrNot, AKillDuringAnyWriteLosesNoStep) {
  constexpr int kSteps = 5;
  // The values outgrow their first part, and then a chunk of the second.
  constexpr int64_t kBulk = 17'000;
  int while_closing = 0;
  for (int write = 1;; ++write) {
    SCOPED_TRACE(write);
    std::filesystem::remove(path_);
    Child child([&](Child& self) {
      mishap = {.write = writes + write, .kills = true, .tears = true};
      Record(self, kSteps, kBulk);
    });
    const int status = child.Join();
    ExpectKept(child.reports(), kSteps, kBulk);
    if (!WIFSIGNALED(status)) break;
    while_closing += child.reports() == kSteps + 1 ? 1 : 0;
  }
  EXPECT_GT(while_closing, 10);
  RecordProperty("while_closing", while_closing);
}

TEST_F(CrashTest, AFullDiskAtAnyWriteIsAnErrorAndTheProcessGoesOn) {
  ::testing::internal::CaptureStderr();
  int failures = 0;
  for (;; ++failures) {
    SCOPED_TRACE(failures);
    std::filesystem::remove(path_);
    mishap = {.write = writes + 1 + failures, .tears = failures % 2 == 0};
    const auto writer = DumpWriter::Create(path_, ExampleProperties());
    absl::Status status = writer.status();
    size_t accepted = 0;
    while (status.ok() && accepted < 3) {
      status = AppendRecord(**writer, ExampleStep(accepted));
      accepted += status.ok() ? 1 : 0;
    }
    if (status.ok()) status = (*writer)->Close();
    if (status.ok()) break;
    EXPECT_THAT(ErrorOf(status), AllOf(HasSubstr("run.h5"), HasSubstr("No space left")));
    if (!writer.ok()) {
      EXPECT_TRUE(std::filesystem::is_empty(folder_));
      continue;
    }
    EXPECT_EQ((*writer)->Append({.step = 99}, {}), status);
    ExpectKept(accepted + 1, 3, 300);
  }
  EXPECT_GT(failures, 50);
  EXPECT_LT(writes, mishap.write);
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
}

TEST_F(CrashTest, AFileSizeLimitEndsTheDumpAndNotTheProcess) {
  for (const rlim_t limit : {70'000, 123'456, 400'000}) {
    Child child([&](Child& self) {
      const rlimit limits = {limit, limit};
      setrlimit(RLIMIT_FSIZE, &limits);
      try {
        Record(self, 1000, 2000);
      } catch (const std::runtime_error& error) {
        // With the handlers that run at exit.
        std::exit(std::string(error.what()).find("File too large") == std::string::npos ? 1 : 2);
      }
    });
    const int status = child.Join();
    EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 2) << status;
    EXPECT_GT(child.reports(), 1);
    ExpectKept(child.reports(), 1000, 2000);
  }
}

// Only a run's own writes count: those of the views land where nothing points yet.
TEST_F(CrashTest, NoStructureCanBeTornInADumpOfManyChunks) {
  constexpr int64_t kBulk = 300'000;
  const auto writer = Must(DumpWriter::Create(path_, ExampleProperties()));
  tearable_structures = 0;
  for (int i = 0; i < 44; ++i) Must(AppendRecord(*writer, ExampleStep(i, kBulk)));
  EXPECT_EQ(tearable_structures, 0);
  EXPECT_GT(std::filesystem::file_size(path_), 9000 * 4096);
  Must(writer->Close());
  Must(CheckExample(*Must(DumpReader::Open(path_)), kBulk));
}

TEST_P(TypedOrNot, ADumpCanBeReadWhileAnotherProcessWritesAndClosesIt) {
  constexpr int kSteps = 400;
  Child child([&](Child& self) { Record(self, kSteps, 300); });
  child.AwaitReports(1);
  const auto deadline = Clock::now() + std::chrono::minutes(1);
  size_t seen = 0;
  for (bool finished = false; !finished && Clock::now() < deadline;) {
    const auto reader = Must(DumpReader::Open(path_));
    EXPECT_GE(reader->steps().size(), seen);
    seen = reader->steps().size();
    Must(CheckExample(*reader, 300, typed_));
    finished = reader->finished();
  }
  EXPECT_EQ(child.Join(), 0);
  EXPECT_EQ(seen, kSteps);
}

TEST_F(CrashTest, AForkedChildCannotTouchItsParentsDump) {
  auto writer = Must(DumpWriter::Create(path_, ExampleProperties()));
  Must(AppendRecord(*writer, ExampleStep(0)));
  const std::string before = FileBytes(path_);
  EXPECT_EQ(Child([&](Child&) { writer.reset(); }).Join(), 0);
  EXPECT_TRUE(FileBytes(path_) == before);
  EXPECT_THAT(ErrorOf(DumpWriter::Create(path_, {})), HasSubstr("another run"));
}

}  // namespace
}  // namespace qparity::testing
