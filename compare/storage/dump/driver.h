#pragma once

#include <optional>

#include "compare/storage/dump/disk_file.h"
#include "compare/storage/dump/h5.h"

// Runs HDF5 on a DiskFile, which must outlive the handle. The bytes are those of HDF5's default
// driver. Unlike that one, it lets a reader and a writer in one process keep caches of their own.
namespace qparity::dump {

// In the 1.10 format, with ordered writes (SWMR) and no small structure across a page's end.
absl::StatusOr<h5::Handle> CreateHdf5(DiskFile& disk);

// Also opens a file whose writer is running or was killed.
absl::StatusOr<h5::Handle> OpenHdf5(DiskFile& disk);

// Where in its file HDF5 last read or wrote a dataset's values, if it has since the call before.
// Hold one h5::Lock over both calls.
std::optional<uint64_t> TakeValuesAddress();

}  // namespace qparity::dump
