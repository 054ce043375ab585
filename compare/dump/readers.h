#pragma once

#include <memory>
#include <string>

#include "compare/dump/disk_file.h"
#include "compare/dump/dump.h"
#include "compare/dump/h5.h"

// The two readers behind DumpReader::Open. Their later errors begin with `name`.
namespace qparity::dump {

absl::StatusOr<std::unique_ptr<DumpReader>> OpenJournal(std::string name,
                                                        std::unique_ptr<DiskFile> disk,
                                                        h5::Handle file);

// AlreadyExists if the file has a journal.
absl::StatusOr<std::unique_ptr<DumpReader>> OpenPlain(std::string name,
                                                      const std::filesystem::path& path);

// Whether qparity wrote the file, in whatever version.
bool IsDump(DiskFile& disk);

// Puts the likely cause in front of HDF5's words.
absl::Status ExplainRefusal(const absl::Status& status);

// The position of a step in `steps`, or NotFound.
absl::StatusOr<size_t> FindStep(const std::vector<StepContext>& steps, int64_t step);

// "eager.h5: step 3"
std::string StepPlace(absl::string_view name, int64_t step);

absl::Status NoSuchTensor(absl::string_view key);

}  // namespace qparity::dump
