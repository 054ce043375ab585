#include "compare/storage/dump/driver.h"

#include <algorithm>
#include <limits>

#include "qparity/core.h"

#if H5_VERSION_GE(1, 13, 2)
#include <H5FDdevelop.h>
#endif

namespace qparity::dump {
namespace {

using h5::Check;
using h5::Handle;
using h5::Own;

constexpr char kName[] = "qparity";
// A reader can catch a structure half written. The pauses double, and add up to milliseconds.
constexpr unsigned kReadAttempts = 23;

// Guarded by the h5::Lock.
std::optional<uint64_t> values_address;

struct Options {
  DiskFile* disk;
};

struct OpenFile : H5FD_t {
  DiskFile* disk = nullptr;
  bool writing = false;
  haddr_t allocated = 0;
};

OpenFile& Of(H5FD_t* file) { return *static_cast<OpenFile*>(file); }
const OpenFile& Of(const H5FD_t* file) { return *static_cast<const OpenFile*>(file); }

// It has no `lock`, so HDF5 does not mark the file as open, and a kill leaves no mark to clear.
H5FD_class_t DriverClass() {
  H5FD_class_t driver = {.fl_map = H5FD_FLMAP_DICHOTOMY};
#if H5_VERSION_GE(1, 13, 2)
  driver.version = H5FD_CLASS_VERSION;
  driver.value = 467;  // from the range that is left to applications
#endif
  driver.name = kName;
  driver.maxaddr = std::numeric_limits<off_t>::max();
  driver.fc_degree = H5F_CLOSE_WEAK;
  driver.fapl_size = sizeof(Options);
  driver.open = [](const char*, unsigned flags, hid_t access, haddr_t) -> H5FD_t* {
    const auto* options = static_cast<const Options*>(H5Pget_driver_info(access));
    if (options == nullptr) return nullptr;
    return new OpenFile{{}, options->disk, (flags & H5F_ACC_RDWR) != 0};
  };
  driver.close = [](H5FD_t* file) {
    delete &Of(file);
    return 0;
  };
  driver.query = [](const H5FD_t*, unsigned long* features) {
    *features = H5FD_FEAT_SUPPORTS_SWMR_IO;
    return 0;
  };
  driver.get_eoa = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t {
    if (Of(file).writing) return Of(file).allocated;
    // The writer may have gone on since the superblock was read.
    return std::max<haddr_t>(Of(file).allocated, Of(file).disk->size());
  };
  driver.set_eoa = [](H5FD_t* file, H5FD_mem_t, haddr_t end) {
    Of(file).allocated = end;
    return 0;
  };
  driver.get_eof = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t { return Of(file).disk->size(); };
  driver.read = [](H5FD_t* file, H5FD_mem_t kind, hid_t, haddr_t at, size_t size, void* into) {
    if (kind == H5FD_MEM_DRAW) values_address = at;
    return Of(file).disk->Read(at, size, static_cast<char*>(into)) ? 0 : -1;
  };
  driver.write = [](H5FD_t* file, H5FD_mem_t kind, hid_t, haddr_t at, size_t size,
                    const void* from) {
    if (kind == H5FD_MEM_DRAW) values_address = at;
    // The superblock states the file's length, and HDF5 refuses a file that is shorter.
    if (at == 0) Of(file).disk->GrowTo(Of(file).allocated);
    Of(file).disk->Write(at, size, static_cast<const char*>(from), kind != H5FD_MEM_DRAW);
    return 0;
  };
  driver.truncate = [](H5FD_t* file, hid_t, hbool_t) {
    if (Of(file).writing) Of(file).disk->GrowTo(Of(file).allocated);
    return 0;
  };
  return driver;
}

absl::StatusOr<Handle> AccessTo(DiskFile& disk) {
  constexpr char kAction[] = "set up HDF5";
  static const H5FD_class_t driver_class = DriverClass();
  static const hid_t driver = H5FDregister(&driver_class);
  const Options options{&disk};
  QP_ASSIGN_OR_RETURN(Handle access, Own(H5Pcreate(H5P_FILE_ACCESS), kAction));
  QP_RETURN_IF_ERROR(Check(H5Pset_driver(access, driver, &options), kAction));
  // Without a chunk cache, values are in the file before anything points at them.
  QP_RETURN_IF_ERROR(Check(H5Pset_cache(access, 0, 0, 0, 0), kAction));
  return access;
}

}  // namespace

absl::StatusOr<Handle> CreateHdf5(DiskFile& disk) {
  constexpr char kAction[] = "create it";
  QP_ASSIGN_OR_RETURN(const Handle access, AccessTo(disk));
  QP_RETURN_IF_ERROR(
      Check(H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110), kAction));
  QP_ASSIGN_OR_RETURN(const Handle creation, Own(H5Pcreate(H5P_FILE_CREATE), kAction));
  QP_RETURN_IF_ERROR(
      Check(H5Pset_file_space_strategy(creation, H5F_FSPACE_STRATEGY_PAGE, false, 1), kAction));
  QP_RETURN_IF_ERROR(Check(H5Pset_file_space_page_size(creation, kPageSize), kAction));
  // A second link moves all links out of the root's header, so that it never leaves the first page.
  QP_RETURN_IF_ERROR(Check(H5Pset_link_phase_change(creation, 1, 1), kAction));
  return Own(H5Fcreate(kName, H5F_ACC_TRUNC | H5F_ACC_SWMR_WRITE, creation, access), kAction);
}

absl::StatusOr<Handle> OpenHdf5(DiskFile& disk) {
  constexpr char kAction[] = "open it";
  QP_ASSIGN_OR_RETURN(const Handle access, AccessTo(disk));
  QP_RETURN_IF_ERROR(Check(H5Pset_metadata_read_attempts(access, kReadAttempts), kAction));
  return Own(H5Fopen(kName, H5F_ACC_RDONLY | H5F_ACC_SWMR_READ, access), kAction);
}

std::optional<uint64_t> TakeValuesAddress() { return std::exchange(values_address, std::nullopt); }

}  // namespace qparity::dump
