#pragma once  // Public API.

#include "absl/status/statusor.h"
#include "compare/run/compare.h"
#include "engine/int8/int8_engine.h"

namespace qparity {

inline constexpr char kInt8Side[] = "int8";
inline constexpr char kFakeQuantizedSide[] = "fake-quantized";

// Compares two engines of `graph` that hold the same trained state, layer by layer. Every step runs
// in eval mode. At each quantizer the int8 side goes on from the other's levels, so each integer
// layer has equal inputs on both sides. A value that takes the neighbouring level counts in
// `near_ties`; anything more is a finding. It is inconclusive if no layer ran in integers.
absl::StatusOr<Verdict> CompareInt8(const Graph& graph, Engine& fake_quantized, Int8Engine& int8,
                                    const Steps& steps);

}  // namespace qparity
