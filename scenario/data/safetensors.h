#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "scenario/data/array.h"

namespace qparity {

// Every tensor of a safetensors file that has elements, by its name in the file. A bfloat16 one
// comes as float32. Errors name the file.
absl::StatusOr<std::map<std::string, Array>> ReadSafetensors(const std::filesystem::path& path);

}  // namespace qparity
