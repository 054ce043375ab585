#pragma once

#include <nlohmann/json_fwd.hpp>

#include "compare/tools/calls/listing.h"

namespace qparity::report {

// The calls around the listing's first finding, with their source, as page/5_calls.js reads them.
nlohmann::json CallsJson(const calls::Listing& listing);

}  // namespace qparity::report
