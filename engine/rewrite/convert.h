#pragma once  // Public API.

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "engine/rewrite/prepare.h"

namespace qparity {

// Makes a quantized model with its state into one for inference. Fused batch norms are folded,
// quantizers are frozen, those that only observe are dropped, and weights are put on their levels.
// Hooks stay, and so does a quantizer that no fixed scale can replace. `step` is the number of the
// step that would come next, which decides whether a quantizer with a schedule is on.
absl::StatusOr<PreparedModel> Convert(Model model, int64_t step = 0);

// Replaces each weight that only a frozen quantizer reads by what that quantizer makes of it.
absl::StatusOr<Model> QuantizeParameters(Model model);

// A quantizer that never observes. Its state is `scale` and `zero_point`: one of each, or one for
// each index along `axis`.
absl::StatusOr<QuantizerPtr> FrozenQuantizer(int64_t lowest, int64_t highest,
                                             std::optional<int64_t> axis = std::nullopt);
bool IsFrozen(const Quantizer& quantizer);

}  // namespace qparity
