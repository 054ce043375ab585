#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "compare/tools/calls/listing.h"

// What-ifs on a check's calls. Only the framework can make those again, so the debugger asks
// whoever has opened it.
namespace qparity::debug {

struct CallChange {
  // As `info changes` shows it.
  std::string text;
  Both<bool> sides = {true, true};
  // Some elements of a tensor get `value`. Without one they get the other side's.
  calls::StoredAs tensor;
  std::vector<int64_t> indices;
  // Or else this argument of a call gets it.
  Both<int> calls = {calls::kNone, calls::kNone};
  std::string argument;
  std::optional<double> value;
};

struct ChangedCalls {
  // By their keys in the dumps.
  Both<ExactTensors> tensors;
  // Whether the step's first finding has gone, and that in words.
  bool fixed = false;
  std::string outcome;
};

// Is given a step and all the changes to it so far.
using CallRunner =
    std::function<absl::StatusOr<ChangedCalls>(int64_t, const std::vector<CallChange>&)>;

}  // namespace qparity::debug
