#pragma once

#include <array>
#include <string>

#include "qparity/compare.h"

// Parts of a verdict's text that the tools show on their own.
namespace qparity {

// "aten.floor, in kernel cpp_fused_1   model.py:41   y = x.floor()"
std::string CallText(const CallSite& call);

// The side, the cause and the pass.
LabelledLines BlameLines(const Finding& finding);

LabelledLines WorthLines(const Worth& worth);

// A row of the table of layers: the name, the share of levels that differ, and the SQNR.
using LayerCells = std::array<std::string, 3>;
LayerCells CellsOf(const LayerGap& gap);

}  // namespace qparity
