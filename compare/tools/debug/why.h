#pragma once

#include <memory>
#include <optional>
#include <string>

#include "compare/judge/text/terminal.h"
#include "compare/tools/debug/timeline.h"

namespace qparity::debug {

// Follows one element back through the ops that made it, to the first that is to blame. Without
// `index` it takes the tensor's worst element.
absl::StatusOr<std::string> Why(Timeline& timeline, std::shared_ptr<Frame> frame, std::string key,
                                std::optional<int64_t> index, const Terminal& terminal);

}  // namespace qparity::debug
