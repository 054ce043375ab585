#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "compare/storage/dump/dump.h"

namespace qparity {

// The copy appears all at once, and replaces only what DumpWriter::Create would.
absl::Status CopyDump(const std::filesystem::path& from, const std::filesystem::path& to);

// Gives a finished dump of our engines' further properties, or other texts for them, by writing it
// anew.
absl::Status AmendDump(const std::filesystem::path& path, const DumpProperties& changes);

}  // namespace qparity
