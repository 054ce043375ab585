#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "scenario/value.h"

namespace qparity::scenario {

// A scenario's top-level table, with its format checked and `extends` resolved.
struct Document {
  Value root;
  // It needs no other scenario file.
  std::string text;
  // The scenario's own file, those that it extends, and those that its tables name.
  std::vector<std::filesystem::path> files;
};

absl::StatusOr<std::string> ReadScenarioText(const std::filesystem::path& path);
absl::StatusOr<Document> ParseDocument(const std::string& text, const std::filesystem::path& path);

// A document's text, with what `rename` gives for each file that its tables name.
absl::StatusOr<std::string> WithFilesRenamed(
    const std::string& text, const std::filesystem::path& path,
    const std::function<std::string(const std::filesystem::path&)>& rename);

}  // namespace qparity::scenario
