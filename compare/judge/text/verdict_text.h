#pragma once

#include <string>

#include "qparity/compare.h"

// Parts of a verdict's text that the tools show on their own.
namespace qparity {

// "aten.floor, in kernel cpp_fused_1   model.py:41   y = x.floor()"
std::string CallText(const CallSite& call);

// The side, the cause and the pass.
LabelledLines BlameLines(const Finding& finding);

LabelledLines WorthLines(const Worth& worth);

}  // namespace qparity
