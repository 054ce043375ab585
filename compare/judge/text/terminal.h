#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "qparity/compare.h"

namespace qparity {

// Breaks lines at spaces to fit `width`. The caller has filled the first `indent` columns of the
// first line; later lines are indented to match. A word is never split, so paths stay whole.
std::string Wrap(absl::string_view text, int width, int indent = 0);

// For a command that the user is told to type: quoted if a shell would not take it as one word.
std::string ShellWord(absl::string_view text);

// "lenet [#####.....] 100/200  3s left  loss 0.41", cut to fit `width`.
std::string ProgressLine(absl::string_view label, int64_t done, int64_t total, double seconds,
                         absl::string_view note, int width);

// Progress on standard error: one line, redrawn on a terminal and erased at the end. In a log it
// is a new line every ten seconds.
class ProgressBar {
 public:
  ProgressBar(std::string label, int64_t total, Terminal terminal = Terminal::Errors());
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  void SetTotal(int64_t total) { total_ = total; }
  // Cheap enough to call at every step.
  void Update(int64_t done, absl::string_view note = "");
  // Erases the line, so that something else can be printed.
  void Clear();

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  int64_t total_;
  Terminal terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_drawn_ = start_;
  bool on_screen_ = false;
};

}  // namespace qparity
