#pragma once

#include <string>
#include <vector>

#include "compare/tools/debug/frame.h"

// How a user names a tensor.
namespace qparity::debug {

// Every key that Look accepts.
std::vector<std::string> Keys(const Frame& frame);

// The key that a user means by `name`, standing at stop `here`: a key, a layer for its output, or
// a name within the current layer. A parameter is the one that the step reads until it is updated.
absl::StatusOr<std::string> Resolve(const Frame& frame, int here, const std::string& name);

}  // namespace qparity::debug
