#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compare/tools/debug/frame.h"

namespace qparity::debug {

// A breakpoint, or with a condition a watchpoint. Every part that is given must hold.
struct Trigger {
  enum class Condition {
    kEntered,
    kDiverges,
    kWrong,
    kDiffers,
    kChanges,
    kNan,
    kInfinity,
    kClipped,
    kAbove,
    kBelow,
  };

  // As the user wrote it.
  std::string text;
  Condition condition = Condition::kEntered;
  // For kClipped, a share between 0 and 1.
  double limit = 0;
  // Each a layer, a key, a tensor's name or a pattern.
  std::vector<std::string> subjects;
  std::optional<Stage> stage;
  std::optional<int64_t> step;
  std::optional<Mode> mode;

  bool watches() const { return condition != Condition::kEntered; }
  // What it saw, which may be empty, if it fires. `audit` lets kDiverges ask the referee.
  std::optional<std::string> Fires(Frame& frame, int stop, bool audit) const;
};

// By number. Number 0 is there from the start, and stops at every divergence.
using Triggers = std::map<int, Trigger>;
Triggers DefaultTriggers();

// `model` is a step of the model, whose names the words are checked against.
absl::StatusOr<Trigger> ParseTrigger(const std::vector<std::string>& words, bool watch,
                                     const Frame& model);
// The words that ParseTrigger knows, other than names.
std::vector<std::string> TriggerWords(bool watch);

// Fails, with the nearest name, unless `layer` covers some stop of the frame.
absl::Status CheckLayer(const Frame& model, const std::string& layer);

}  // namespace qparity::debug
