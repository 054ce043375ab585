#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "scenario/value.h"

namespace qparity::scenario {

// `path` is only what the values say they came from.
absl::StatusOr<Value> ParseToml(const std::string& text, const std::filesystem::path& path);

// A whole file, which ParseToml reads back as the same table, but for the order of keys.
std::string TomlText(const Value& table);

}  // namespace qparity::scenario
