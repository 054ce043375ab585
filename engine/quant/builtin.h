#pragma once

#include <map>
#include <string>

#include "qparity/quantizer.h"

namespace qparity {

using QuantizerTable = std::map<std::string, QuantizerFactory>;

// Every quantizer that ships with qparity, by kind.
QuantizerTable BuiltinQuantizers();

}  // namespace qparity
