#pragma once

#include <string>
#include <vector>

#include "compare/judge/text/terminal.h"
#include "compare/tools/inspect/inspection.h"

namespace qparity {

// The tree of layers and tensors, or the history if the query found one tensor. A long history
// loses its middle unless `all_rows` is set.
std::string InspectionText(const Inspection& inspection, const Terminal& terminal, bool all_rows);

// A line for each row, in columns. What does not fit the width goes on in an indented line.
std::vector<std::string> Aligned(const std::vector<std::vector<std::string>>& rows, int width);

// "▁▂▄█", at most `width` columns, each the mean of its values. `!` marks NaN and infinity.
std::string Sparkline(const std::vector<double>& values, int width);

}  // namespace qparity
