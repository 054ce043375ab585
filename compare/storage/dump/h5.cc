#include "compare/storage/dump/h5.h"

#include <string>

#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::h5 {
namespace {

std::recursive_mutex*& Mutex() {
  // Never destroyed, so that a dump can be closed while the process exits.
  static auto* mutex = [] {
    // HDF5's own clean-up at exit crashes on a file that it once failed to close.
    H5dont_atexit();
    return new std::recursive_mutex;
  }();
  return mutex;
}

herr_t KeepInnermost(unsigned /*depth*/, const H5E_error2_t* error, void* reason) {
  if (error->desc != nullptr) *static_cast<std::string*>(reason) = error->desc;
  return 0;
}

herr_t RefuseExternalLink(const char* /*parent_file*/, const char* /*parent_group*/,
                          const char* /*file*/, const char* /*object*/, unsigned* /*flags*/,
                          hid_t /*access*/, void* met) {
  *static_cast<bool*>(met) = true;
  return -1;
}

}  // namespace

Lock::Lock() : guard_(*Mutex()) {
  H5Eget_auto2(H5E_DEFAULT, &printer_, &printer_data_);
  if (printer_ != nullptr) H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

Lock::~Lock() {
  if (printer_ != nullptr) H5Eset_auto2(H5E_DEFAULT, printer_, printer_data_);
}

void RenewLockAfterFork() { Mutex() = new std::recursive_mutex; }

Handle::~Handle() {
  if (id_ < 0) return;
  const Lock lock;
  H5Idec_ref(id_);
}

absl::Status Failure(absl::string_view action) {
  std::string reason = "no reason given";
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, KeepInnermost, &reason);
  return absl::DataLossError(absl::StrCat("cannot ", action, " (HDF5: ", Printable(reason), ")"));
}

absl::StatusOr<Handle> OpenMember(hid_t group, const char* name) {
  bool external = false;
  QP_ASSIGN_OR_RETURN(const Handle access, Own(H5Pcreate(H5P_LINK_ACCESS), "open it"));
  QP_RETURN_IF_ERROR(Check(H5Pset_elink_cb(access, RefuseExternalLink, &external), "open it"));
  absl::StatusOr<Handle> member = Own(H5Oopen(group, name, access), "open it");
  if (external) {
    return BadInput("it is a link to another file, which is never followed; store the data itself");
  }
  return member;
}

absl::Status CheckSelfContained(hid_t dataset) {
  QP_ASSIGN_OR_RETURN(const Handle creation, Own(H5Dget_create_plist(dataset), "read its layout"));
  if (H5Pget_layout(creation) == H5D_VIRTUAL) {
    return BadInput("it is a virtual dataset, whose sources are never read; store the data itself");
  }
  if (H5Pget_external_count(creation) != 0) {
    return BadInput("its values are in another file, which is never read; store the data itself");
  }
  return absl::OkStatus();
}

}  // namespace qparity::h5
