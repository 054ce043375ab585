#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "scenario/data/input_file.h"

namespace qparity {

// Opens the .npy file of one array in a .npz archive, stored or compressed. With an empty `name`
// the archive must hold only one. Errors do not name the archive.
absl::StatusOr<InputFile> OpenInNpz(const std::filesystem::path& path, const std::string& name);

}  // namespace qparity
