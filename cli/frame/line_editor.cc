#include "cli/frame/line_editor.h"

#include <histedit.h>

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "compare/judge/text/terminal.h"
#include "engine/core/write_files.h"

namespace qparity::cli {
namespace {

constexpr int kLinesKept = 1000;

// Empty if there is nowhere to keep it.
std::string HistoryPath() {
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  std::filesystem::path folder;
  if (state != nullptr && *state != 0) {
    folder = state;
  } else if (home != nullptr && *home != 0) {
    folder = std::filesystem::path(home) / ".local" / "state";
  } else {
    return "";
  }
  std::error_code error;
  std::filesystem::create_directories(folder / "qparity", error);
  return error ? "" : (folder / "qparity" / "debug_history").string();
}

}  // namespace

class LineEditor::Impl {
 public:
  Impl(std::string prompt, Completer completer)
      : prompt_(std::move(prompt)), completer_(std::move(completer)) {
    HistEvent event;
    history(history_.get(), &event, H_SETSIZE, kLinesKept);
    history(history_.get(), &event, H_SETUNIQUE, 1);
    if (!path_.empty()) history(history_.get(), &event, H_LOAD, path_.c_str());
    EditLine* editor = editor_.get();
    el_set(editor, EL_CLIENTDATA, this);
    el_set(editor, EL_PROMPT, &Prompt);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_SIGNAL, 1);
    el_set(editor, EL_HIST, history, history_.get());
    // el_set would make copies of the two texts, and never free them.
    el_wset(editor, EL_ADDFN, L"complete", L"Complete a word", &Complete);
    el_set(editor, EL_BIND, "^I", "complete", nullptr);
    el_set(editor, EL_BIND, "^R", "em-inc-search-prev", nullptr);
    el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
    el_set(editor, EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
    el_source(editor, nullptr);
  }

  std::optional<std::string> Read() {
    while (true) {
      int count = 0;
      errno = 0;
      const char* typed = el_gets(editor_.get(), &count);
      if (typed != nullptr)
        return Remembered(std::string(absl::StripTrailingAsciiWhitespace(typed)));
      const bool interrupted = count < 0 && errno == EINTR;
      std::cout << std::endl;
      if (!interrupted) return std::nullopt;
      el_reset(editor_.get());
    }
  }

 private:
  static Impl& Of(EditLine* editor) {
    void* self = nullptr;
    el_get(editor, EL_CLIENTDATA, &self);
    return *static_cast<Impl*>(self);
  }

  static const char* Prompt(EditLine* editor) { return Of(editor).prompt_.c_str(); }

  static unsigned char Complete(EditLine* editor, int /*key*/) {
    const LineInfo* info = el_line(editor);
    const std::string line(info->buffer, info->cursor);
    const std::vector<std::string> matches = Of(editor).completer_(line);
    if (matches.empty()) return CC_REFRESH_BEEP;
    const size_t typed = line.size() - (line.find_last_of(' ') + 1);
    const std::string& first = matches.front();
    const std::string& last = matches.back();
    std::string shared(first.begin(),
                       std::mismatch(first.begin(), first.end(), last.begin(), last.end()).first);
    if (shared.size() > typed) {
      el_insertstr(editor, shared.c_str() + typed);
      // A layer may go on as a key, and a key with a subscript.
      if (matches.size() == 1 && typed == line.size()) el_insertstr(editor, " ");
      return CC_REFRESH;
    }
    if (matches.size() == 1) return el_insertstr(editor, " ") == 0 ? CC_REFRESH : CC_ERROR;
    std::cout << "\n" << Wrap(absl::StrJoin(matches, "  "), Terminal::Output().width) << std::endl;
    return CC_REDISPLAY;
  }

  std::string Remembered(std::string line) {
    if (line.empty()) return line;
    HistEvent event;
    history(history_.get(), &event, H_ENTER, line.c_str());
    const auto save = [&](const std::filesystem::path& to) {
      const bool saved = history(history_.get(), &event, H_SAVE, to.c_str()) >= 0;
      return saved ? absl::OkStatus() : absl::UnavailableError("the history was not saved");
    };
    // A session goes on without its history, as in a home that cannot be written to.
    if (!path_.empty()) WriteFileWith(path_, save).IgnoreError();
    return line;
  }

  std::string prompt_;
  Completer completer_;
  std::string path_ = HistoryPath();
  std::unique_ptr<History, decltype(&history_end)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor_{el_init("qparity", stdin, stdout, stderr),
                                                       el_end};
};

LineEditor::LineEditor(std::string prompt, Completer completer) {
  // libedit decodes what is typed by the locale.
  std::setlocale(LC_CTYPE, "");
  impl_ = std::make_unique<Impl>(std::move(prompt), std::move(completer));
}

LineEditor::~LineEditor() = default;

std::optional<std::string> LineEditor::Read() { return impl_->Read(); }

}  // namespace qparity::cli
