#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "scenario/data/array.h"

namespace qparity {

// Reads an IDX or .npy file, gzipped or not, or an array of a .npz archive. The contents tell
// which, not the name. "data.npz:x" is the array x in data.npz.
absl::StatusOr<Array> ReadArrayFile(const std::filesystem::path& path);

// The file that ReadArrayFile opens for `path`.
std::filesystem::path WithoutArrayName(const std::filesystem::path& path);

}  // namespace qparity
