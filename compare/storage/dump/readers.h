#pragma once

#include <memory>
#include <string>

#include "compare/storage/dump/disk_file.h"
#include "compare/storage/dump/dump.h"
#include "compare/storage/dump/h5.h"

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

// For a file that only the HDF5 that wrote it can read. h5repack would need the same library and
// the same plugins, which whoever has h5py seldom has.
inline constexpr char kHowToConvert[] =
    "convert it with the h5py that wrote it: python -c \"import h5py,sys;"
    "c=lambda a,b:[b.attrs.update(a.attrs),[c(v,b.create_group(k) if hasattr(v,'keys') else "
    "b.create_dataset(k,dtype=v.dtype,data=v[()])) for k,v in getattr(a,'items',list)()]];"
    "c(h5py.File(sys.argv[1]),h5py.File(sys.argv[2],'x'))\" OLD.h5 NEW.h5";

// Says how to convert the file if HDF5's words speak of a version. Passes on any other status.
absl::Status ExplainVersion(const absl::Status& status);

// Puts the likely cause in front of HDF5's words.
absl::Status ExplainRefusal(const absl::Status& status);

// The position of a step in `steps`, or NotFound.
absl::StatusOr<size_t> FindStep(const std::vector<StepContext>& steps, int64_t step);

// "eager.h5: step 3"
std::string StepPlace(absl::string_view name, int64_t step);

absl::Status NoSuchTensor(absl::string_view key);

}  // namespace qparity::dump
