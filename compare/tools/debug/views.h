#pragma once

#include <string>
#include <vector>

#include "compare/judge/text/terminal.h"
#include "compare/tools/debug/layout.h"
#include "compare/tools/debug/selection.h"
#include "compare/tools/debug/values.h"

// How the debugger shows a stop or a tensor.
namespace qparity::debug {

// As the float32 nearest to it.
std::string ValueText(double value);
// "[3, 7]"; empty for a scalar.
std::string ElementText(const Shape& shape, int64_t index);
// "eager 2   static 3   referee 3"
std::string ElementLine(const Frame& frame, const Values& values, int64_t index);

// "step 12 (eval), fc1.input_quant, update"
std::string PlaceText(const Frame& frame, const Stop& stop, const Terminal& terminal);
// A stop at a glance: the place, both sides next to the referee, and what is wrong there.
std::string StopText(Frame& frame, int stop, const Terminal& terminal);
// Whose fault a finding is, and why.
std::string BlameText(const Finding& finding, const Terminal& terminal);

// The tensor's name, its shape, and whether the sides agree on it.
std::string TitleText(Frame& frame, const Values& values, const Terminal& terminal);
// A row for each element. Beyond `most` rows it leaves out the middle.
std::string ElementsText(const Frame& frame, const Values& values,
                         const std::vector<int64_t>& indices, int64_t most,
                         const Terminal& terminal);
std::string StatisticsText(const Frame& frame, const Values& values, const Selection& selection,
                           const Terminal& terminal);

// With the levels of the quantizer that the tensor goes into or comes out of, if there is one.
absl::StatusOr<std::string> HistogramText(Frame& frame, const Values& values,
                                          const Selection& selection, const Terminal& terminal);

}  // namespace qparity::debug
