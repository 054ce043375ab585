#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "compare/oracles/quantizers/formula_table.h"

// What the formulas of PyTorch and torchao have in common.
namespace qparity::referee::pytorch {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// a * b + c of float32 values, rounded once.
inline double Fma32(double a, double b, double c) {
  return std::fma(static_cast<float>(a), static_cast<float>(b), static_cast<float>(c));
}

// To the nearest integer, ties to even. An integer has no -0.
inline double Integer(double x) { return std::nearbyint(x) + 0.0; }

// A NaN on either side wins.
inline double Min(double a, double b) { return std::isnan(b) ? b : std::min(a, b); }
inline double Max(double a, double b) { return std::isnan(b) ? b : std::max(a, b); }

struct Interval {
  double low = kInf;
  double high = -kInf;

  void Include(double x) { *this = {Min(low, x + 0.0), Max(high, x + 0.0)}; }
  bool Holds(double x) const { return low <= x && x <= high; }
  // NaN goes to the low end.
  double Clip(double x) const { return std::fmin(std::fmax(x, low), high); }
  bool operator==(const Interval&) const = default;
};

// One scale and zero point, and the levels they serve.
struct Grid {
  double scale = 1;
  double zero_point = 0;
  Interval levels;
  // Whether the zero point is added before rounding, not after.
  bool shifts_first = false;

  double Inverse() const { return F32(1 / scale); }
  double Position(double x) const {
    return shifts_first ? Fma32(x, Inverse(), zero_point) : F32(x * Inverse());
  }
  // What is added to a rounded position to give the level.
  double Shift() const { return shifts_first ? 0 : zero_point; }
  double UnclippedLevel(double x) const { return Integer(Position(x)) + Shift(); }
  bool Covers(double x) const { return levels.Holds(UnclippedLevel(x)); }

  void Quantize(double x, int64_t index, Rounding& r) const {
    const double level = levels.Clip(UnclippedLevel(x));
    r.position[index] = Position(x);
    r.lowest[index] = levels.low - Shift();
    r.highest[index] = levels.high - Shift();
    r.level[index] = level - Shift();
    r.spacing[index] = scale;
    r.output.value[index] = F32((level - zero_point) * scale);
  }
};

inline Grid SymmetricGridOver(Interval seen, Interval levels, double eps) {
  const double size = Max(Max(-seen.low, seen.high), 0);
  return {Max(F32(size / ((levels.high - levels.low) / 2)), eps), 0, levels};
}

// The zero point is not yet clipped.
inline Grid AffineGridOver(Interval seen, Interval levels, double eps) {
  seen.Include(0);
  const double scale = Max(F32(F32(seen.high - seen.low) / (levels.high - levels.low)), eps);
  return {scale, levels.low - Integer(F32(seen.low / scale)), levels};
}

// The settings that every torch.* kind has.
struct TorchFormula : QuantizerFormula {
  int64_t bits = 8;
  bool is_signed = false;
  int64_t quant_min = 0;
  int64_t quant_max = 0;
  bool reduce_range = false;
  bool per_channel = false;
  int64_t axis = 0;
  std::string scheme = "affine";

  void Fields(SettingsReader& visit) {
    visit("bits", bits);
    visit("signed", is_signed);
    visit("quant_min", quant_min);
    visit("quant_max", quant_max);
    visit("reduce_range", reduce_range);
    visit("per_channel", per_channel);
    visit("axis", axis);
    visit("scheme", scheme, {"affine", "symmetric", "float_qparams"});
  }

  Interval Levels() const {
    const double count = std::exp2(bits);
    Interval levels = is_signed ? Interval{-count / 2, count / 2 - 1} : Interval{0, count - 1};
    if (quant_max != 0) levels = {static_cast<double>(quant_min), static_cast<double>(quant_max)};
    if (reduce_range) levels = {std::floor(levels.low / 2), std::floor(levels.high / 2)};
    return levels;
  }

  // The channel of each element.
  std::vector<int64_t> Channels(const Array& x) const {
    std::vector<int64_t> channels(x.size());
    if (!per_channel) return channels;
    const int64_t stride = RunLength(x);
    const int64_t count = x.shape[Axis(x)];
    for (int64_t i = 0; i < x.size(); ++i) channels[i] = i / stride % count;
    return channels;
  }

  // How many neighbours belong to one channel.
  int64_t RunLength(const Array& x) const {
    return per_channel ? ElementCount(Shape(x.shape.begin() + Axis(x) + 1, x.shape.end()))
                       : x.size();
  }

  int64_t Axis(const Array& x) const { return axis < 0 ? axis + std::ssize(x.shape) : axis; }
};

}  // namespace qparity::referee::pytorch
