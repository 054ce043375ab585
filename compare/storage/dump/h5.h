#pragma once

#include <hdf5.h>

#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

// HDF5's C interface, made safe to use. Only compare/storage/dump includes this.
namespace qparity::h5 {

// Must be held around every call into HDF5, which may be built without thread safety. It also
// keeps HDF5 from printing errors. Locks may nest.
class Lock {
 public:
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

 private:
  std::lock_guard<std::recursive_mutex> guard_;
  H5E_auto2_t printer_ = nullptr;
  void* printer_data_ = nullptr;
};

// For a child that was forked under a Lock: it could never take that again.
void RenewLockAfterFork();

// Owns an identifier of any kind.
class Handle {
 public:
  Handle() = default;
  explicit Handle(hid_t id) : id_(id) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle();

  operator hid_t() const { return id_; }

 private:
  hid_t id_ = H5I_INVALID_HID;
};

// "cannot <action> (<HDF5's reason>)", for the call that has just failed.
absl::Status Failure(absl::string_view action);

inline absl::Status Check(int64_t result, absl::string_view action) {
  return result < 0 ? Failure(action) : absl::OkStatus();
}

inline absl::StatusOr<Handle> Own(hid_t id, absl::string_view action) {
  if (id < 0) return Failure(action);
  return Handle(id);
}

// Opens a member of a group, unless the way to it leads through another file.
absl::StatusOr<Handle> OpenMember(hid_t group, const char* name);

// Refuses a dataset whose values lie elsewhere. Ask before anything else, as even the shape of a
// virtual dataset makes HDF5 open its sources.
absl::Status CheckSelfContained(hid_t dataset);

}  // namespace qparity::h5
