#pragma once

#include <map>
#include <string>

#include "compare/judge/probe/conventions.h"
#include "qparity/compare.h"

namespace qparity {

// Further top-level fields, each an object of numbers: {"accuracy": {"eager": 0.86}}.
using JsonFigures = std::map<std::string, std::map<std::string, double>>;

// One JSON object on one line. `texts` are further top-level strings.
std::string VerdictJson(const Verdict& verdict, const JsonFigures& figures = {},
                        const std::map<std::string, std::string>& texts = {},
                        const std::vector<Convention>& conventions = {});

// One JSON object of strings, for a case that has no verdict.
std::string TextsJson(const std::map<std::string, std::string>& texts);

}  // namespace qparity
