#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace qparity {

// Throws for anything else. nlohmann's own conversion casts any number, even 2.5 or 1e39.
template <typename Json>
int64_t WholeFromJson(const Json& json) {
  if (json.is_number_integer()) return json.template get<int64_t>();
  throw std::invalid_argument(std::string("a whole number is needed in place of this ") +
                              json.type_name());
}

}  // namespace qparity
