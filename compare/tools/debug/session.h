#pragma once

#include <istream>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "compare/tools/debug/commands.h"

namespace qparity::debug {

// Takes lines of commands and prints their results. It knows nothing of where the lines come from.
class Session {
 public:
  Session(std::unique_ptr<Timeline> timeline, const Terminal& terminal, std::ostream& out,
          std::ostream& errors);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Lands on the first stop and shows it. Without a step, that is a recorded run's first
  // divergence. Unavailable if the step can be neither read nor replayed.
  absl::Status Open(const std::string& name, std::optional<int64_t> step,
                    const std::optional<std::string>& layer);

  // An error is printed, and ends nothing. With `repeat`, an empty line is the last move again.
  void Execute(const std::string& line, bool repeat = false);
  // Runs a script. A failed command is printed, and the next one runs. These two fail if the
  // script cannot be read, is not plain text, or nests too deep.
  absl::Status Source(const std::string& path);
  absl::Status RunScript(std::istream& lines, const std::string& name);
  bool ended() const { return ended_; }
  // Whether a script, or a command in one, has failed.
  bool script_failed() const { return script_failed_; }

  // What the last word of an unfinished line may become, sorted.
  std::vector<std::string> Complete(const std::string& line) const;
  void Resize(int width) { workspace_.terminal.width = width; }

 private:
  struct Group {
    std::string title;
    std::vector<Command> commands;
  };

  std::vector<Command> OwnCommands();
  absl::StatusOr<const Command*> Find(const std::string& name) const;
  std::vector<std::string> CommandNames() const;
  absl::StatusOr<std::string> Run(const std::string& line);
  // Damage in a tensor shows only once that is read.
  absl::Status ReadError() const;
  void Show(const absl::StatusOr<std::string>& result);
  absl::StatusOr<std::string> Help(const Words& words) const;

  std::unique_ptr<Timeline> timeline_;
  Workspace workspace_;
  std::ostream& out_;
  std::ostream& errors_;
  std::vector<Group> groups_;
  std::string last_move_;
  int open_files_ = 0;
  bool ended_ = false;
  bool script_failed_ = false;
};

}  // namespace qparity::debug
