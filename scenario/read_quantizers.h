#pragma once

#include <map>
#include <optional>

#include "absl/status/statusor.h"
#include "qparity/rewrite.h"
#include "scenario/value.h"

namespace qparity::scenario {

// The keys input, weight and output of a table. "none" gives a null quantizer.
absl::StatusOr<std::map<Role, QuantizerPtr>> ReadQuantizers(const Value& table);

// The keys layers and ops of a table.
absl::StatusOr<LayerFilter> ReadFilter(const Value& table);

// Applies the scenario's [[quantize]] and [exclude], then `bits` to every quantizer with a width.
absl::StatusOr<PreparedModel> Quantized(Model model, const Value& root,
                                        std::optional<int64_t> bits);

}  // namespace qparity::scenario
