#pragma once

#include <string>
#include <vector>

#include "compare/storage/dump/h5.h"

// Lists what a group or a dataset of plain HDF5 holds. Callers hold the h5::Lock.
namespace qparity::dump {

inline constexpr int kMaxGroupDepth = 64;
// Counts every way to an object, as a few links can make very many.
inline constexpr size_t kMaxObjectsPerStep = 100'000;

struct Members {
  std::vector<std::string> names;
  // The group keeps no order of writing, so they are sorted, with numbers by their value.
  bool sorted = false;
};
absl::StatusOr<Members> MembersOf(hid_t group);

// Sorted likewise.
absl::StatusOr<std::vector<std::string>> AttributesOf(hid_t object);

}  // namespace qparity::dump
