#pragma once

#include <stdexcept>
#include <string>

#include "absl/status/statusor.h"

namespace qparity::python {

// Python sees it as qparity.Error.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Require(const absl::Status& status) {
  if (!status.ok()) throw Error(std::string(status.message()));
}

template <typename T>
T Take(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

}  // namespace qparity::python
