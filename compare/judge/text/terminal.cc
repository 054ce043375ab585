#include "compare/judge/text/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

constexpr char kEraseToEnd[] = "\x1b[K";

absl::string_view Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Terminal Detect(int descriptor) {
  Terminal terminal;
  terminal.interactive = isatty(descriptor) != 0 && Environment("TERM") != "dumb";
  terminal.color = terminal.interactive && Environment("NO_COLOR").empty();
  winsize window{};
  int columns = 0;
  if (ioctl(descriptor, TIOCGWINSZ, &window) == 0 && window.ws_col > 0) {
    terminal.width = window.ws_col;
  } else if (absl::SimpleAtoi(Environment("COLUMNS"), &columns) && columns > 0) {
    terminal.width = columns;
  }
  return terminal;
}

int EscapeCode(Style style) {
  switch (style) {
    case Style::kBold:
      return 1;
    case Style::kDim:
      return 2;
    case Style::kGood:
      return 32;
    case Style::kBad:
      return 31;
    case Style::kWarning:
      return 33;
    case Style::kAccent:
      return 36;
  }
  return 0;
}

std::string DurationText(double seconds) {
  const int64_t whole = std::llround(std::ceil(std::min(seconds, 1e9)));
  if (whole < 60) return absl::StrCat(whole, "s");
  if (whole < 3600) return absl::StrFormat("%dm%02ds", whole / 60, whole % 60);
  return absl::StrFormat("%dh%02dm", whole / 3600, whole / 60 % 60);
}

}  // namespace

Terminal Terminal::Output() { return Detect(STDOUT_FILENO); }
Terminal Terminal::Errors() { return Detect(STDERR_FILENO); }

std::string Terminal::Paint(Style style, absl::string_view text) const {
  if (!color) return std::string(text);
  return absl::StrCat("\x1b[", EscapeCode(style), "m", text, "\x1b[0m");
}

std::string Wrap(absl::string_view text, int width, int indent) {
  const std::string new_line = "\n" + std::string(indent, ' ');
  std::string wrapped;
  bool first_line = true;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    if (!std::exchange(first_line, false)) wrapped += line.empty() ? "\n" : new_line;
    int column = indent;
    int spaces = -1;
    for (const absl::string_view word : absl::StrSplit(line, ' ')) {
      ++spaces;
      if (word.empty()) continue;
      if (column > indent && column + spaces + DisplayWidth(word) > width) {
        wrapped += new_line;
        column = indent;
        spaces = 0;
      }
      absl::StrAppend(&wrapped, std::string(spaces, ' '), word);
      column += spaces + DisplayWidth(word);
      spaces = 0;
    }
  }
  return wrapped;
}

std::string ShellWord(absl::string_view text) {
  const bool plain = !text.empty() && std::all_of(text.begin(), text.end(), [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains("_-./:,+=@", letter);
  });
  if (plain) return std::string(text);
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

std::string ProgressLine(absl::string_view label, int64_t done, int64_t total, double seconds,
                         absl::string_view note, int width) {
  const double share =
      total > 0 ? std::clamp(static_cast<double>(done) / static_cast<double>(total), 0.0, 1.0) : 1;
  const int cells = std::clamp(width / 4, 5, 30);
  const int filled = static_cast<int>(share * cells);
  std::string line = absl::StrCat(label, " [", std::string(filled, '#'),
                                  std::string(cells - filled, '.'), "] ", done, "/", total);
  if (share > 0 && share < 1) {
    absl::StrAppend(&line, "  ", DurationText(seconds * (1 - share) / share), " left");
  }
  if (!note.empty()) absl::StrAppend(&line, "  ", note);
  // A line that reaches the last column wraps, and could not be redrawn.
  return std::string(CutToWidth(line, width - 1));
}

ProgressBar::ProgressBar(std::string label, int64_t total, Terminal terminal)
    : label_(std::move(label)), total_(total), terminal_(terminal) {}

void ProgressBar::Update(int64_t done, absl::string_view note) {
  const Clock::time_point now = Clock::now();
  const std::chrono::milliseconds pause(terminal_.interactive ? 100 : 10'000);
  const bool blank = terminal_.interactive && !on_screen_;
  if (!blank && now - last_drawn_ < pause) return;
  last_drawn_ = now;
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const std::string line = ProgressLine(label_, done, total_, seconds, note, terminal_.width);
  on_screen_ = terminal_.interactive;
  std::cerr << (on_screen_ ? absl::StrCat("\r", line, kEraseToEnd) : line + "\n");
}

void ProgressBar::Clear() {
  if (std::exchange(on_screen_, false)) std::cerr << "\r" << kEraseToEnd;
}

}  // namespace qparity
