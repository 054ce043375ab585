#pragma once

#include <map>
#include <string>

#include "compare/oracles/numbers/array.h"
#include "compare/tools/debug/selection.h"

namespace qparity::debug {

// A .npy file of float32, or of float64 if `wide`.
std::string NpyBytes(const referee::Array& array, const Selection& selection, bool wide);

// Writes all of them, by their paths, or none. It replaces only files that NpyBytes made.
absl::Status WriteNpyFiles(const std::map<std::string, std::string>& files);

}  // namespace qparity::debug
