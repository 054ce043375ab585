#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/quantizer.h"

namespace qparity {

// The values that one call of a quantizer can give: level q stands for (q - zero_point) * scale.
struct LevelGrid {
  // One of each for every channel.
  std::vector<float> scale;
  std::vector<float> zero_point;
  int64_t lowest = 0;
  int64_t highest = 0;
  // The axis of the channels. Without one, several channels are runs of `inner` neighbours.
  std::optional<int64_t> axis;
  // How many neighbouring elements share a channel.
  int64_t inner = 1;
  // Whether the quantizer takes each value to the nearest level, on a grid that its state alone
  // decides. If not, the grid only describes the output of this call.
  bool fixed = true;

  int64_t channels() const { return std::ssize(scale); }
  int64_t ChannelOf(int64_t element) const { return element / inner % channels(); }
  bool HasWholeZeroPoints() const;

  // The level of each element of the quantizer's output. Fails on a value that is not finite.
  absl::StatusOr<std::vector<int32_t>> LevelsOf(const ConstView& output) const;
};

// `call` has the buffers as Observe left them. Empty if the quantizer lets its input through.
// Fails, saying why, if its output lies on no grid that is known here.
absl::StatusOr<std::optional<LevelGrid>> GridOf(const Quantizer& quantizer,
                                                const QuantizerCall& call);

}  // namespace qparity
