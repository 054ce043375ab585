#pragma once

#include "cli/frame/command.h"

namespace qparity::cli {

inline Parameter Bfloat16Flag() {
  return {.name = "--bfloat16",
          .help = "These datasets of 16-bit integers or opaque bytes hold bfloat16",
          .takes = Takes::kText,
          .placeholder = "PATTERN",
          .repeated = true};
}

}  // namespace qparity::cli
