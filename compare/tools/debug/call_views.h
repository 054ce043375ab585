#pragma once

#include <string>

#include "compare/tools/debug/frame.h"

// How the debugger shows the calls of a check from Python. Each needs a frame with a listing.
namespace qparity::debug {

// Each side's op and source line.
std::string CallsText(const Frame& frame, const Stop& stop, const Terminal& terminal);

// The op and the line to blame, last.
std::string BlamedCallsText(const Finding& finding, const Terminal& terminal);

// For `list`. `what` is "source", "program", "kernel", "all", a call's number, or empty for all
// that the stop has.
absl::StatusOr<std::string> CodeText(const Frame& frame, const Stop& stop, const std::string& what,
                                     const Terminal& terminal);

// For `why`: the stored trail of a finding, which ends at the op and the line to blame.
std::string TrailText(const Frame& frame, int finding, const Terminal& terminal);

}  // namespace qparity::debug
