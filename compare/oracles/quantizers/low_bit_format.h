#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "compare/oracles/numbers/extremes.h"
#include "qparity/core.h"

// The conventions of float8, MX, NVFP4 and int4, for one block and one element at a time.
namespace qparity::referee {

// The values of an element type. Their levels count up from 0, and down for negative ones.
struct ElementGrid {
  const char* name;
  // 0 for integers.
  int exponent_bits;
  int mantissa_bits;
  int least_exponent;
  double lowest;
  double highest;

  bool is_integer() const { return exponent_bits == 0; }
  double least_normal() const { return is_integer() ? 0 : std::exp2(least_exponent); }
  // Between the two values around this magnitude, as if the type had no largest.
  double StepAt(double magnitude) const;
  // With a fraction for a number between two values.
  double LevelOf(double value) const;
  double ValueOf(double level) const;
};

// Which elements share a scale.
class Blocking {
 public:
  Blocking(const Shape& shape, const std::string& per, int64_t size, int64_t axis);

  // The first element of its block.
  int64_t StartOf(int64_t index) const;
  template <typename Visit>
  void ForEachIn(int64_t start, Visit visit) const {
    const int64_t height = std::min(height_, rows_ - start / columns_ % rows_);
    const int64_t width = std::min(width_, columns_ - start % columns_);
    for (int64_t row = 0; row < height; ++row) {
      for (int64_t column = 0; column < width; ++column) visit(start + row * columns_ + column);
    }
  }

  bool operator==(const Blocking&) const = default;

 private:
  int64_t rows_ = 1;
  int64_t columns_ = 1;
  int64_t height_ = 1;
  int64_t width_ = 1;
};

// NaN if the values hold one.
double AmaxOf(const Extremes& values);

struct BlockScale {
  // What a code is multiplied by on its way back.
  double whole() const { return inverted ? 1 / scale : scale * of_tensor; }

  double scale = 1;
  // What x is divided by, if not by the scale.
  double divisor = 1;
  double of_tensor = 1;
  // x is multiplied by `scale`, and the code divided by it.
  bool inverted = false;
  // With a zero point: x starts from `offset`, and the code `middle` stands for `zero`.
  double offset = 0;
  double middle = 0;
  double zero = 0;
  // The ends of the codes.
  double lowest = 0;
  double highest = 0;
};

// docs/quantizers.md lists the settings. One that the others leave without effect is passed over.
class LowBitFormat {
 public:
  // Settings that are left out are those of float8 with a float32 scale for each 32 elements.
  static absl::StatusOr<LowBitFormat> From(const Settings& settings);
  // The values of a setting that is a keyword, the default first.
  static const std::vector<std::string>& Keywords(const std::string& setting);

  const ElementGrid& grid() const { return *grid_; }
  Blocking BlocksOf(const Shape& shape) const { return {shape, per_, block_size_, axis_}; }
  bool has_one_block() const { return per_ == "tensor"; }
  bool has_zero_point() const { return zero_point_ != ZeroPoint::kNone; }
  bool has_power_of_two_scale() const { return scale_ >= Scale::kFloor; }
  // Whether a power of two is taken from amax / target, and not from the exponent of amax.
  bool scales_by_ratio() const {
    return scale_ == Scale::kRceil || scale_ == Scale::kRceilLog2 || scale_ == Scale::kNearest;
  }
  bool has_tensor_scale() const { return order_ != Order::kNone; }
  bool is_stochastic() const { return rounding_ == Rounding::kStochastic; }
  // What a block's largest magnitude, or with a zero point its range, is scaled to.
  double target() const { return target_; }
  int64_t history() const { return history_; }
  bool delayed() const { return delayed_; }
  bool masks_gradient() const { return masks_gradient_; }

  BlockScale ScaleOf(const Extremes& block, double tensor_amax) const;
  double Scaled(double x, const BlockScale& scale) const;
  // Stochastic rounding raises a magnitude whose fraction exceeds `draw`.
  double Code(double scaled, const BlockScale& scale, double draw) const;
  double Dequantized(double code, const BlockScale& scale) const;

 private:
  // Each in the order of its keywords.
  enum class Scale {
    kFloat32,
    kBfloat16,
    kFloat16,
    kE4m3,
    kE4m3Up,
    kFloor,
    kRceil,
    kRceilLog2,
    kCeil,
    kEven,
    kNearest,
  };
  enum class Order { kNone, kJoint, kFirst, kLast };
  enum class Arithmetic { kDivide, kReciprocal, kInverse };
  enum class ZeroPoint { kNone, kInteger, kFloat, kTinygemm };
  enum class Rounding { kNearest, kTruncate, kStochastic };
  enum class Ties { kEven, kAway, kTowardZero, kUp, kDown };
  enum class Overflow { kSaturate, kNan, kUnclamped };
  enum class Subnormals { kKeep, kFlush, kFlushFirst, kUnlimited };

  double Stored(double scale) const;
  double Exponent(double amax) const;
  void SetPowerOfTwo(double amax, BlockScale& scale) const;
  void SetInverse(double amax, BlockScale& scale) const;
  void SetZeroPoint(double least, double exact, BlockScale& scale) const;
  double Rounded(double scaled, double draw) const;

  const ElementGrid* grid_ = nullptr;
  std::string per_;
  int64_t block_size_ = 32;
  int64_t axis_ = -1;
  Scale scale_{};
  double target_ = 0;
  double min_amax_ = 0;
  double min_scale_ = 0;
  Order order_{};
  Arithmetic arithmetic_{};
  ZeroPoint zero_point_{};
  Rounding rounding_{};
  Ties ties_{};
  Overflow overflow_{};
  Subnormals subnormals_{};
  bool keeps_zeros_ = true;
  int64_t history_ = 0;
  bool delayed_ = true;
  bool masks_gradient_ = false;
};

}  // namespace qparity::referee
