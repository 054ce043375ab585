#pragma once  // Public API: VerdictText only.

#include <string>
#include <utility>
#include <vector>

#include "compare/text/terminal.h"
#include "compare/verdict/verdict.h"

namespace qparity {

// Further lines under a verdict: a label and its text.
using LabelledLines = std::vector<std::pair<std::string, std::string>>;

// "DIVERGE at step 12 (eval), layer fc1.input_quant"
std::string Headline(const Verdict& verdict);

// What stands under the headline.
LabelledLines VerdictLines(const Verdict& verdict);

// The verdict as a person reads it. `next` is a command to go on with, if there is one.
std::string VerdictText(const Verdict& verdict, const Terminal& terminal = {},
                        const LabelledLines& more = {}, const std::string& next = "");

}  // namespace qparity
