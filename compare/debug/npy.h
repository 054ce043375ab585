#pragma once

#include <filesystem>

#include "compare/debug/selection.h"
#include "compare/referee/array.h"

namespace qparity::debug {

// Writes float32, or float64 if `wide`. It replaces a file that it wrote before, and no other.
absl::Status WriteNpy(const std::filesystem::path& path, const referee::Array& array,
                      const Selection& selection, bool wide);

}  // namespace qparity::debug
