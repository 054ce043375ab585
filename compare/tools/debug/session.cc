#include "compare/tools/debug/session.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "compare/tools/debug/names.h"
#include "compare/tools/debug/views.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using Text = absl::StatusOr<std::string>;

constexpr int kMostOpenFiles = 16;
constexpr char kByteOrderMark[] = "\xEF\xBB\xBF";

// At spaces, except within quotes and brackets. A word that starts with # ends the line.
absl::StatusOr<Words> Split(absl::string_view line) {
  Words words;
  bool in_word = false;
  bool in_brackets = false;
  char quote = 0;
  for (const char letter : line) {
    if (quote == 0 && !in_brackets && absl::ascii_isspace(letter)) {
      in_word = false;
      continue;
    }
    if (!in_word && letter == '#') break;
    if (!std::exchange(in_word, true)) words.emplace_back();
    const bool opens = quote == 0 && words.back().empty() && (letter == '"' || letter == '\'');
    if (opens || (quote != 0 && letter == quote)) {
      quote = opens ? letter : 0;
      continue;
    }
    if (quote == 0 && (letter == '[' || letter == ']')) in_brackets = letter == '[';
    words.back() += letter;
  }
  if (quote != 0) return BadInput("a quote is not closed");
  return words;
}

absl::Status CheckPlainText(absl::string_view line) {
  if (absl::StrContains(line, '\0') || absl::StartsWith(line, "\xFF\xFE") ||
      absl::StartsWith(line, "\xFE\xFF")) {
    return BadInput("this is UTF-16 or a binary file; save the commands as UTF-8");
  }
  if (absl::StrContains(absl::StripAsciiWhitespace(line), '\r')) {
    return BadInput("a line ends with CR alone; save the commands with LF or CRLF line endings");
  }
  return absl::OkStatus();
}

std::string Usage(const Command& command) {
  return command.arguments.empty() ? command.name : command.name + " " + command.arguments;
}

// A line with its explanation beside it, or under it on a narrow terminal.
std::string Explained(const Terminal& terminal, const std::string& line, int width,
                      const std::string& explanation) {
  constexpr int kLeastRoom = 30;
  if (terminal.width - width < kLeastRoom) {
    return absl::StrCat("  ", line, "\n", Paragraph(terminal, explanation, 6));
  }
  return absl::StrFormat("  %-*s  %s\n", width, line, Wrap(explanation, terminal.width, width + 4));
}

std::string CommandHelp(const Command& command, const Terminal& terminal) {
  std::string text = terminal.Paint(Style::kBold, Usage(command));
  if (!command.aliases.empty())
    absl::StrAppend(&text, "   (also ", absl::StrJoin(command.aliases, ", "), ")");
  absl::StrAppend(&text, "\n",
                  Paragraph(terminal, absl::StrCat(command.summary, ". ", command.details)), "\n");
  int width = 0;
  for (const auto& example : command.examples) width = std::max(width, DisplayWidth(example.first));
  for (const auto& [line, purpose] : command.examples)
    text += Explained(terminal, line, width, purpose);
  return text;
}

std::set<std::string> NamesFor(const Workspace& workspace, Command::Names kind,
                               const std::string& start) {
  const Words layers = workspace.cursor.model().Layers();
  std::set<std::string> names(layers.begin(), layers.end());
  if (kind != Command::Names::kTensors) return names;
  const std::string& here = workspace.cursor.stop().entry.layer;
  const Frame& frame = workspace.frame();
  Words keys = Keys(frame);
  for (const std::string& layer : {here, std::string(LayerOf(start))}) {
    if (frame.graph() == nullptr) break;
    for (const auto& each : AttributesOf(*frame.graph(), layer).value_or(Settings())) {
      keys.push_back(Key(layer, each.first));
    }
  }
  for (const std::string& key : keys) {
    if (absl::StrContains(key, '@') != absl::StrContains(start, '@')) continue;
    // Whole keys would bury the layers, so they are offered once a layer has been typed.
    if (absl::StrContains(start, '/') || start == LayerOf(key)) names.insert(key);
    if (LayerOf(key) == here) names.emplace(NameOf(key));
  }
  return names;
}

}  // namespace

Session::Session(std::unique_ptr<Timeline> timeline, const Terminal& terminal, std::ostream& out,
                 std::ostream& errors)
    : timeline_(std::move(timeline)), workspace_{*timeline_, terminal}, out_(out), errors_(errors) {
  groups_ = {{"Move", MoveCommands()},      {"Stop", BreakCommands()},
             {"Look", LookCommands()},      {"Survey", SurveyCommands()},
             {"What if", ChangeCommands()}, {"Session", OwnCommands()}};
}

absl::Status Session::Open(const std::string& name, std::optional<int64_t> step,
                           const std::optional<std::string>& layer) {
  Recording* recording = timeline_->recording();
  std::string remark;
  if (!step && recording != nullptr) {
    QP_ASSIGN_OR_RETURN(step, recording->DivergingStep());
    if (!step) remark = " " + recording->verdict_text();
  }
  QP_RETURN_IF_ERROR(
      workspace_.cursor.GoTo(step.value_or(timeline_->first_step()), layer.value_or(kEveryLayer)));
  const Frame& frame = workspace_.frame();
  const Terminal& terminal = workspace_.terminal;
  if (recording == nullptr && !step && !layer) {
    workspace_.cursor.Rewind();
    remark = " `continue` runs to the first divergence.";
  }
  if (frame.graph() == nullptr && frame.listing() == nullptr) {
    absl::StrAppend(
        &remark, " The dumps hold no calls of this step, so the stops are its tensors as written.");
  }
  const std::string here = Here(workspace_);
  QP_RETURN_IF_ERROR(ReadError());
  out_ << Paragraph(terminal,
                    absl::StrCat(
                        name, ": ", frame.sides()[0], " and ", frame.sides()[1],
                        timeline_->lockstep() ? "" : " running free", ", ",
                        Counted(timeline_->last_step() - timeline_->first_step() + 1, "step"), ".",
                        remark, terminal.interactive ? " Type `help` for the commands." : ""),
                    0)
       << "\n"
       << here << std::flush;
  return absl::OkStatus();
}

void Session::Execute(const std::string& line, bool repeat) {
  interrupted = false;
  const bool blank = absl::StripAsciiWhitespace(line).empty();
  Show(Run(blank && repeat ? std::string(last_move_) : line));
}

void Session::Show(const Text& text) {
  if (text.ok()) {
    out_ << *text << std::flush;
    return;
  }
  const Terminal& terminal = workspace_.terminal;
  errors_ << Terminal::Errors().Paint(Style::kBad, "error:") << " "
          << Wrap(Printable(text.status().message()), terminal.width, 7) << "\n"
          << std::flush;
}

Text Session::Run(const std::string& line) {
  last_move_.clear();
  QP_ASSIGN_OR_RETURN(Words words, Split(absl::StripPrefix(line, kByteOrderMark)));
  if (words.empty()) return "";
  QP_ASSIGN_OR_RETURN(const Command* command, Find(words[0]));
  words.erase(words.begin());
  if (words.size() > command->most_words) return BadInput("write ", Usage(*command));
  if (command->repeats) last_move_ = line;
  Text text = command->run(workspace_, words);
  QP_RETURN_IF_ERROR(ReadError());
  return text;
}

absl::Status Session::ReadError() const {
  StoredStep* stored = workspace_.frame().stored();
  return stored == nullptr ? absl::OkStatus() : stored->TakeError();
}

absl::Status Session::Source(const std::string& path) {
  if (open_files_ == kMostOpenFiles) {
    return absl::AbortedError(absl::StrCat(path, " reads itself, or files nest over ",
                                           kMostOpenFiles, " deep; remove one `source`"));
  }
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored))
    return BadInput(path, " is a folder; name a file");
  std::ifstream file(path);
  if (!file) return BadInput("cannot read ", path, " (", std::strerror(errno), ")");
  ++open_files_;
  absl::Status status = RunScript(file, path);
  --open_files_;
  return status;
}

absl::Status Session::RunScript(std::istream& lines, const std::string& name) {
  std::string line;
  for (int64_t number = 1; !ended_ && !interrupted && std::getline(lines, line); ++number) {
    const std::string place = absl::StrCat(name, ":", number);
    QP_RETURN_IF_ERROR(At(place, CheckPlainText(line)));
    const Text text = Run(line);
    // Were the open files to go on, each further `source` in them would go all the way down again.
    if (absl::IsAborted(text.status()) && open_files_ > 0) return text.status();
    if (!text.ok()) script_failed_ = true;
    Show(At(place, text));
  }
  return lines.bad() ? BadInput("cannot read ", name, " to its end") : absl::OkStatus();
}

std::vector<std::string> Session::CommandNames() const {
  Words names;
  for (const Group& group : groups_) {
    for (const Command& command : group.commands) names.push_back(command.name);
  }
  return names;
}

absl::StatusOr<const Command*> Session::Find(const std::string& name) const {
  const Command* begun = nullptr;
  Words candidates;
  for (const Group& group : groups_) {
    for (const Command& command : group.commands) {
      const Words& aliases = command.aliases;
      if (command.name == name || std::count(aliases.begin(), aliases.end(), name) > 0)
        return &command;
      if (!absl::StartsWith(command.name, name)) continue;
      begun = &command;
      candidates.push_back(command.name);
    }
  }
  if (candidates.size() == 1) return begun;
  if (!candidates.empty())
    return BadInput("\"", name, "\" could be ", absl::StrJoin(candidates, ", "));
  const std::string fix = Suggestion(name, CommandNames());
  return BadInput("unknown command \"", name, "\"; ",
                  fix.ends_with('?') ? fix : "`help` lists them");
}

Text Session::Help(const Words& words) const {
  const Terminal& terminal = workspace_.terminal;
  if (!words.empty()) {
    QP_ASSIGN_OR_RETURN(const Command* command, Find(words[0]));
    return CommandHelp(*command, terminal);
  }
  int width = 0;
  for (const std::string& name : CommandNames()) width = std::max(width, DisplayWidth(name));
  std::string text;
  for (const Group& group : groups_) {
    absl::StrAppend(&text, terminal.Paint(Style::kBold, group.title), "\n");
    for (const Command& command : group.commands) {
      text += Explained(terminal, command.name, width, command.summary);
    }
  }
  return text + "\n" +
         Paragraph(terminal,
                   "`help COMMAND` shows examples. A command may be shortened, Tab "
                   "completes, and an empty line repeats the last move.",
                   0);
}

std::vector<std::string> Session::Complete(const std::string& line) const {
  Words words = Split(line).value_or(Words());
  if (words.empty() || absl::ascii_isspace(line.back())) words.emplace_back();
  const std::string& start = words.back();
  const Command* command = words.size() == 1 ? nullptr : Find(words[0]).value_or(nullptr);
  std::set<std::string> names;
  if (words.size() == 1 || (command != nullptr && command->names == Command::Names::kCommands)) {
    for (const std::string& name : CommandNames()) names.insert(name);
  } else if (command != nullptr) {
    if (command->names != Command::Names::kNone)
      names = NamesFor(workspace_, command->names, start);
    names.insert(command->keywords.begin(), command->keywords.end());
    if (words.size() == 2 && absl::StrContains(command->arguments, "SIDE")) {
      names.insert(workspace_.frame().sides().begin(), workspace_.frame().sides().end());
    }
  }
  Words matches;
  for (const std::string& name : names) {
    if (absl::StartsWith(name, start) && Printable(name) == name) matches.push_back(name);
  }
  return matches;
}

std::vector<Command> Session::OwnCommands() {
  return {
      {.name = "source",
       .arguments = "FILE",
       .most_words = 1,
       .summary = "Run the commands in a file",
       .examples = {{"source checks.txt", "One command a line; # starts a comment"}},
       .run = [this](Workspace& /*workspace*/, const Words& words) -> Text {
         if (words.empty()) return BadInput("write source FILE");
         absl::Status status = Source(words[0]);
         if (status.ok()) return "";
         script_failed_ = true;
         return status;
       }},
      {.name = "echo",
       .arguments = "[TEXT]",
       .most_words = kManyWords,
       .summary = "Print a line of text",
       .examples = {{"echo after the update:", "Label a script's output"}},
       .run = [](Workspace& /*workspace*/, const Words& words) -> Text {
         return Printable(absl::StrJoin(words, " ")) + "\n";
       }},
      {.name = "help",
       .aliases = {"h", "?"},
       .arguments = "[COMMAND]",
       .most_words = 1,
       .summary = "List the commands, or explain one",
       .examples = {{"help watch", "The conditions, with examples"}},
       .names = Command::Names::kCommands,
       .run = [this](Workspace& /*workspace*/, const Words& words) { return Help(words); }},
      {.name = "quit",
       .aliases = {"q", "exit"},
       .summary = "Leave the debugger",
       .examples = {{"quit", "As does Ctrl-D, or the end of the input"}},
       .run = [this](Workspace& /*workspace*/, const Words& /*words*/) -> Text {
         ended_ = true;
         return "";
       }},
  };
}

}  // namespace qparity::debug
