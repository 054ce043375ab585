#pragma once  // Public API.

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define QP_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status qp_status = (expression); !qp_status.ok()) return qp_status; \
  } while (false)

#define QP_JOIN_INNER(a, b) a##b
#define QP_JOIN(a, b) QP_JOIN_INNER(a, b)
#define QP_ASSIGN_OR_RETURN(target, ...)                                          \
  auto QP_JOIN(qp_or_, __LINE__) = (__VA_ARGS__);                                 \
  if (!QP_JOIN(qp_or_, __LINE__).ok()) return QP_JOIN(qp_or_, __LINE__).status(); \
  target = *std::move(QP_JOIN(qp_or_, __LINE__))

namespace qparity {

// An error in what the user gave us. The message names the place and the mend.
template <typename... Pieces>
absl::Status BadInput(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// Puts "place: " in front of an error's message.
inline absl::Status At(absl::string_view place, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(place, ": ", status.message())};
}

template <typename T>
absl::StatusOr<T> At(absl::string_view place, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return At(place, result.status());
}

}  // namespace qparity
