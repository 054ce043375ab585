#pragma once

#include <memory>
#include <type_traits>

#include "engine/quant/builtin.h"
#include "qparity/core.h"

namespace qparity {

// The factory of a quantizer that is constructed from its `Options`: a struct with Fields, as
// qparity/core.h describes, and `absl::Status Check() const`.
template <typename Kind>
absl::StatusOr<QuantizerPtr> FromOptions(const Settings& settings) {
  typename Kind::Options options;
  QP_RETURN_IF_ERROR(ReadFields(settings, options));
  QP_RETURN_IF_ERROR(options.Check());
  return QuantizerPtr(std::make_shared<Kind>(options));
}

template <typename Number>
absl::Status CheckBetween(const char* name, Number value, std::type_identity_t<Number> lowest,
                          std::type_identity_t<Number> highest) {
  if (value >= lowest && value <= highest) return absl::OkStatus();
  return BadSetting(name,
                    absl::StrCat(name, " must be from ", lowest, " to ", highest, ", not ", value));
}

}  // namespace qparity
