#pragma once

#include <cstdint>
#include <optional>

// Quantization of blocks that each take a scale from their own values. docs/quantizers.md has the
// formulas.
namespace qparity::kernels {

// The values that an element can take.
struct ElementType {
  // Whole numbers are a float type's subnormals, spaced 1 apart.
  static constexpr int kWhole = 23;
  static constexpr ElementType Integers(float lowest, float highest) {
    return {kWhole, 0x1p23F, lowest, highest, false};
  }
  bool is_integer() const { return mantissa_bits == kWhole; }

  int mantissa_bits = 0;
  float min_normal = 1;
  float lowest = 0;
  float highest = 0;
  bool has_negative_zero = true;
  bool has_infinity = false;
};

struct BlockRule {
  // Those up to kNearest give a power of two.
  enum class Scale {
    kFloor,
    kCeil,
    kEven,
    kRceil,
    kRceilLog2,
    kNearest,
    kE4m3,
    kE4m3Up,
    kBfloat16,
    kFloat16,
    kFloat32,
  };
  enum class TensorScale { kNone, kJoint, kFirst, kLast };
  enum class Arithmetic { kDivide, kReciprocal, kInverse };
  enum class ZeroPoint { kNone, kInteger, kFloat, kTinygemm };
  enum class Rounding { kNearest, kTruncate, kStochastic };
  enum class Ties { kEven, kAway, kTowardZero, kUp, kDown };
  enum class Overflow { kSaturate, kNan, kUnclamped };
  enum class Subnormals { kKeep, kFlush, kFlushFirst, kUnlimited };

  bool power_of_two() const { return scale <= Scale::kNearest; }

  ElementType element;
  // What a block's largest magnitude is scaled to.
  float target = 1;
  double min_amax = 0;
  float min_scale = 0;
  Scale scale = Scale::kFloat32;
  TensorScale tensor_scale = TensorScale::kNone;
  Arithmetic arithmetic = Arithmetic::kDivide;
  ZeroPoint zero_point = ZeroPoint::kNone;
  Rounding rounding = Rounding::kNearest;
  Ties ties = Ties::kEven;
  Overflow overflow = Overflow::kSaturate;
  Subnormals subnormals = Subnormals::kKeep;
  // Otherwise a scale of 0 makes 0 / 0.
  bool keeps_zeros = true;
};

// `count` elements, in neighbouring blocks of `size`.
struct Blocks {
  const float* x = nullptr;
  int64_t count = 0;
  int64_t size = 1;
  // In place of the blocks' own.
  std::optional<float> amax;
  // For stochastic rounding: a draw from [0, 1) for each element.
  const float* draws = nullptr;
};

// NaN if any element is.
float LargestMagnitude(const float* x, int64_t count);

void QuantizeBlocks(const BlockRule& rule, const Blocks& blocks, float* y);
// 1 where the scaled value lies within the element type's range, and 0 elsewhere.
void MarkUnclipped(const BlockRule& rule, const Blocks& blocks, float* marks);

}  // namespace qparity::kernels
