#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace qparity::dump {

// A child process that makes calls into HDF5 for us. A damaged file without checksums can crash the
// library, corrupt its heap or send it into a loop, and there that is only an error.
class Worker {
 public:
  struct Message {
    std::vector<std::string> texts;
    std::vector<int64_t> numbers;
    std::vector<double> values;
  };
  using Serve = std::function<absl::StatusOr<Message>(const Message&)>;

  // `serve` runs in the child, on its own copy of our memory.
  static absl::StatusOr<std::unique_ptr<Worker>> Start(const Serve& serve);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Once the child has died, every call says how.
  absl::StatusOr<Message> Ask(const Message& question);

  // For `serve`: from now on the child may take this much CPU time, and this much more memory than
  // it started with. Outside a child it does nothing.
  static void Limit(double seconds, double bytes);

 private:
  Worker(pid_t child, int socket);
  absl::Status Reap();

  pid_t child_;
  pid_t owner_;
  int socket_;
  absl::Status death_;
};

}  // namespace qparity::dump
