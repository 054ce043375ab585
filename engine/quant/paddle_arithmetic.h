#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "qparity/core.h"

// The arithmetic that Paddle's quantizers share, in the order of Paddle's CPU kernels.
namespace qparity::paddle {

// How a value is put on a level once the scale is known.
struct Grid {
  int64_t bits = 8;
  // Paddle's round_type 1 and 0.
  std::string rounding = "away";
  std::string arithmetic = "reciprocal";
  // False gives the level itself, as Paddle's quantize-only ops do.
  bool dequantize = true;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("bits", bits);
    visit("rounding", rounding, {"away", "even"});
    visit("arithmetic", arithmetic, {"reciprocal", "divide"});
    visit("dequantize", dequantize);
  }
  absl::Status Check() const;

  void Quantize(float scale, const float* x, float* y, int64_t count) const;
};

// The running mean of each batch's largest |x|, and the values that it starts from.
struct MovingAverage {
  double rate = 0.9;
  double initial_state = 1;
  double initial_accum = 1;
  double initial_scale = 0.001;

  template <typename Visit>
  void Fields(Visit& visit) {
    visit("rate", rate);
    visit("initial_state", initial_state);
    visit("initial_accum", initial_accum);
    visit("initial_scale", initial_scale);
  }
  absl::Status Check() const;

  void Update(const ConstView& x, float& state, float& accum, float& scale) const;
};

// The highest level.
float Levels(int64_t bits);

absl::Status CheckBits(int64_t bits);
// A scale or a sum that a user gives must be finite in float32 and not negative.
absl::Status CheckMagnitude(const char* name, double value);

// The largest |x|. Paddle starts from the first element and keeps it unless a later one compares
// greater, so a NaN is the result when it comes first and is passed over elsewhere.
float AbsMax(const float* x, int64_t count);

}  // namespace qparity::paddle
