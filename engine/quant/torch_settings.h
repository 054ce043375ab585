#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "qparity/core.h"

// The groups of settings that PyTorch's quantizers have in common.
namespace qparity::pytorch {

struct Levels {
  int64_t bits = 8;
  bool is_signed = false;
  // Both 0 stands for the whole range of `bits`.
  int64_t quant_min = 0;
  int64_t quant_max = 0;
  bool reduce_range = false;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("bits", bits);
    visit("signed", is_signed);
    visit("quant_min", quant_min);
    visit("quant_max", quant_max);
    visit("reduce_range", reduce_range);
  }

  absl::Status Check(bool symmetric) const;

  bool custom() const { return quant_min != 0 || quant_max != 0; }
  // The levels in use, after `reduce_range`.
  int64_t lowest() const;
  int64_t highest() const;
};

// Which elements share a scale.
struct Granularity {
  bool per_channel = false;
  int64_t axis = 0;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("per_channel", per_channel);
    visit("axis", axis);
  }

  absl::Status Check() const;

  // The shape of a scale: empty, or one element for each channel.
  absl::StatusOr<Shape> ScaleShape(const Shape& input) const;

  // An input seen as [outer, channels, inner].
  struct Layout {
    int64_t outer = 1;
    int64_t channels = 1;
    int64_t inner = 1;

    // Where the `row`th run of a channel's elements starts.
    int64_t Start(int64_t row, int64_t channel) const { return (row * channels + channel) * inner; }
  };
  Layout LayoutOf(const Shape& input) const;

  // Calls body(channel, start, count) for each run of neighbours that share a scale.
  template <typename Body>
  void ForEachRun(const Shape& input, Body body) const {
    const Layout layout = LayoutOf(input);
    for (int64_t row = 0; row < layout.outer; ++row) {
      for (int64_t channel = 0; channel < layout.channels; ++channel) {
        body(channel, layout.Start(row, channel), layout.inner);
      }
    }
  }
};

// The steps at which a training loop would call enable_observer, disable_fake_quant and the like.
struct Switches {
  static constexpr int64_t kNever = -1;

  int64_t observer_start = 0;
  int64_t observer_stop = kNever;
  int64_t fake_quant_start = 0;
  int64_t fake_quant_stop = kNever;
  bool observe_in_eval = true;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("observer_start", observer_start);
    visit("observer_stop", observer_stop);
    visit("fake_quant_start", fake_quant_start);
    visit("fake_quant_stop", fake_quant_stop);
    visit("observe_in_eval", observe_in_eval);
  }

  absl::Status Check() const;

  bool ObserverOn(int64_t step) const { return Within(step, observer_start, observer_stop); }
  bool FakeQuantOn(int64_t step) const { return Within(step, fake_quant_start, fake_quant_stop); }
  bool Observes(const StepContext& context) const {
    return ObserverOn(context.step) && (observe_in_eval || context.training());
  }

 private:
  static bool Within(int64_t step, int64_t start, int64_t stop) {
    return step >= start && (stop == kNever || step < stop);
  }
};

// Refuses a value that is not a positive, normal float32.
absl::Status CheckPositive(const char* name, double value);

}  // namespace qparity::pytorch
