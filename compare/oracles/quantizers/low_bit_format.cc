#include "compare/oracles/quantizers/low_bit_format.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "compare/oracles/quantizers/formula_table.h"

namespace qparity::referee {
namespace {

constexpr std::array kElementGrids = {ElementGrid{"e4m3", 4, 3, -6, -448, 448},
                                      ElementGrid{"e5m2", 5, 2, -14, -57344, 57344},
                                      ElementGrid{"e2m1", 2, 1, 0, -6, 6},
                                      ElementGrid{"int4", 0, 0, 0, -8, 7},
                                      ElementGrid{"int4_narrow", 0, 0, 0, -7, 7},
                                      ElementGrid{"uint4", 0, 0, 0, 0, 15},
                                      ElementGrid{"e3m2", 3, 2, -2, -28, 28},
                                      ElementGrid{"e2m3", 2, 3, 0, -7.5, 7.5},
                                      ElementGrid{"e4m3fnuz", 4, 3, -7, -240, 240},
                                      ElementGrid{"e5m2fnuz", 5, 2, -15, -57344, 57344}};
constexpr const ElementGrid& kE4m3Grid = kElementGrids[0];
constexpr const ElementGrid& kE5m2Grid = kElementGrids[1];
constexpr ElementGrid kBfloat16Grid{"", 8, 7, -126, 0, 0x1.fep127};
constexpr ElementGrid kFloat16Grid{"", 5, 10, -14, 0, 65504};
constexpr int kLargestExponent = 127;

// NaN stays.
double NoLess(double x, double least) { return x < least ? least : x; }
double NoMore(double x, double most) { return x > most ? most : x; }

double NearestOn(const ElementGrid& grid, double x) {
  if (!std::isfinite(x)) return x;
  const double step = grid.StepAt(std::abs(x));
  const double near = std::nearbyint(x / step) * step;
  return std::abs(near) > grid.highest ? near * INFINITY : near;
}

double CeilLog2(double x) {
  const double floor = std::logb(x);
  return x == std::exp2(floor) ? floor : floor + 1;
}

}  // namespace

double ElementGrid::StepAt(double magnitude) const {
  if (is_integer()) return 1;
  const int exponent = magnitude > 0 ? std::ilogb(magnitude) : least_exponent;
  return std::ldexp(1.0, std::max(exponent, least_exponent) - mantissa_bits);
}

double ElementGrid::LevelOf(double value) const {
  if (is_integer() || !std::isfinite(value)) return value;
  const double step = StepAt(std::abs(value));
  const int binades = std::ilogb(step) + mantissa_bits - least_exponent;
  return std::copysign(std::abs(value) / step + (binades << mantissa_bits), value);
}

double ElementGrid::ValueOf(double level) const {
  if (is_integer()) return level;
  const int binades = std::max((static_cast<int>(std::abs(level)) >> mantissa_bits) - 1, 0);
  const double steps = std::abs(level) - (binades << mantissa_bits);
  return std::copysign(std::ldexp(steps, least_exponent + binades - mantissa_bits), level);
}

Blocking::Blocking(const Shape& shape, const std::string& per, int64_t size, int64_t axis) {
  const int64_t rank = std::ssize(shape);
  if (axis < 0) axis += rank;
  if (per == "tensor" || axis < 0 || axis >= rank || ElementCount(shape) == 0) {
    rows_ = height_ = std::max<int64_t>(ElementCount(shape), 1);
  } else if (per == "tile" && rank > 1) {
    rows_ = shape[rank - 2];
    columns_ = shape[rank - 1];
    height_ = std::min(size, rows_);
    width_ = std::min(size, columns_);
  } else {
    rows_ = shape[axis];
    for (int64_t later = axis + 1; later < rank; ++later) columns_ *= shape[later];
    height_ = per == "row" ? rows_ : std::min(size, rows_);
  }
}

int64_t Blocking::StartOf(int64_t index) const {
  return index - index / columns_ % rows_ % height_ * columns_ - index % columns_ % width_;
}

double AmaxOf(const Extremes& values) {
  return values.has_nan ? NAN : std::max({-values.least, values.greatest, 0.0}) + 0.0;
}

const std::vector<std::string>& LowBitFormat::Keywords(const std::string& setting) {
  static const auto table = [] {
    std::map<std::string, std::vector<std::string>> keywords = {
        {"per", {"block", "row", "tile", "tensor"}},
        {"scale",
         {"float32", "bfloat16", "float16", "e4m3", "e4m3_up", "floor", "rceil", "rceil_log2",
          "ceil", "even", "nearest"}},
        {"tensor_scale", {"none", "joint", "first", "last"}},
        {"arithmetic", {"divide", "reciprocal", "inverse"}},
        {"zero_point", {"none", "integer", "float", "tinygemm"}},
        {"rounding", {"nearest", "truncate", "stochastic"}},
        {"ties", {"even", "away", "toward_zero", "up", "down"}},
        {"overflow", {"saturate", "nan", "unclamped"}},
        {"subnormals", {"keep", "flush", "flush_first", "unlimited"}},
        {"zeros", {"keep", "nan"}},
        {"gradient", {"straight_through", "masked"}}};
    for (const ElementGrid& grid : kElementGrids) keywords["element"].emplace_back(grid.name);
    return keywords;
  }();
  return table.at(setting);
}

absl::StatusOr<LowBitFormat> LowBitFormat::From(const Settings& settings) {
  SettingsReader read(settings);
  const auto choice = [&](const char* name) {
    const std::vector<std::string>& keywords = Keywords(name);
    std::string keyword = keywords[0];
    if (settings.contains(name)) read(name, keyword, keywords);
    return static_cast<int>(std::ranges::find(keywords, keyword) - keywords.begin());
  };
  LowBitFormat f;
  f.grid_ = &kElementGrids[choice("element")];
  f.per_ = Keywords("per")[choice("per")];
  f.scale_ = Scale{choice("scale")};
  f.order_ = Order{choice("tensor_scale")};
  f.arithmetic_ = Arithmetic{choice("arithmetic")};
  f.zero_point_ = ZeroPoint{choice("zero_point")};
  f.rounding_ = Rounding{choice("rounding")};
  f.ties_ = Ties{choice("ties")};
  f.overflow_ = Overflow{choice("overflow")};
  f.subnormals_ = Subnormals{choice("subnormals")};
  f.keeps_zeros_ = choice("zeros") == 0;
  f.masks_gradient_ = choice("gradient") == 1;
  read("block_size", f.block_size_);
  read("axis", f.axis_);
  read("target", f.target_);
  read("min_amax", f.min_amax_);
  read("min_scale", f.min_scale_);
  read("history", f.history_);
  read("delayed", f.delayed_);
  QP_RETURN_IF_ERROR(read.Finish());
  if (f.block_size_ < 1) return BadSetting("block_size", "block_size must be at least 1");

  const ElementGrid& grid = f.grid();
  if (f.scale_ != Scale::kE4m3 && f.scale_ != Scale::kE4m3Up) f.order_ = Order::kNone;
  if (!grid.is_integer() || f.scale_ > Scale::kFloat16) f.zero_point_ = ZeroPoint::kNone;
  if (grid.is_integer()) f.subnormals_ = Subnormals::kKeep;
  const bool invertible = f.scale_ == Scale::kFloat32 || f.scale_ == Scale::kRceilLog2;
  if (f.arithmetic_ == Arithmetic::kInverse && (!invertible || f.has_zero_point())) {
    f.arithmetic_ = Arithmetic::kDivide;
  }
  const double range = grid.highest - grid.lowest;
  if (f.target_ == 0) f.target_ = grid.lowest < 0 ? range / 2 : range;
  f.target_ = f.has_zero_point() ? range : F32(f.target_);
  return f;
}

double LowBitFormat::Stored(double scale) const {
  if (scale_ == Scale::kFloat32) return scale;
  if (scale_ == Scale::kBfloat16) return NearestOn(kBfloat16Grid, scale);
  if (scale_ == Scale::kFloat16) return NearestOn(kFloat16Grid, scale);
  scale = NoMore(scale, kE4m3Grid.highest);
  if (scale_ == Scale::kE4m3 || std::isnan(scale)) return NearestOn(kE4m3Grid, scale);
  return kE4m3Grid.ValueOf(std::ceil(kE4m3Grid.LevelOf(scale)));
}

double LowBitFormat::Exponent(double amax) const {
  const double ratio = F32(amax / target_);
  if (scale_ == Scale::kRceil) return CeilLog2(ratio);
  if (scale_ == Scale::kRceilLog2) return std::ceil(F32(std::log2(ratio)));
  if (scale_ == Scale::kNearest) return std::round(std::log2(ratio));
  // The others read the exponent from the bits, where that of an infinity is 128.
  amax = std::min(amax, 0x1p128);
  double exponent = scale_ == Scale::kCeil ? CeilLog2(amax) : std::logb(amax);
  if (scale_ == Scale::kEven && !grid().is_integer()) {
    exponent = std::logb(amax + std::ldexp(std::exp2(exponent), -grid().mantissa_bits - 1));
  }
  return exponent - std::logb(target_);
}

void LowBitFormat::SetPowerOfTwo(double amax, BlockScale& scale) const {
  const double exponent = NoMore(NoLess(Exponent(amax), -kLargestExponent), kLargestExponent);
  scale.scale = scale.divisor = amax == 0 && !keeps_zeros_ ? NAN : std::exp2(exponent);
  if (exponent != -kLargestExponent) return;
  // As torchao has it.
  scale.divisor = scales_by_ratio() ? 1 : 0x1p-126;
}

void LowBitFormat::SetInverse(double amax, BlockScale& scale) const {
  scale.inverted = true;
  scale.scale = F32(target_ / NoLess(amax, min_amax_));
  if (has_power_of_two_scale())
    scale.scale = F32(std::exp2(std::floor(F32(std::log2(scale.scale)))));
  if (keeps_zeros_ && std::isinf(scale.scale)) scale.scale = 1;
}

void LowBitFormat::SetZeroPoint(double least, double exact, BlockScale& scale) const {
  scale.lowest = 0;
  if (zero_point_ == ZeroPoint::kInteger) {
    const double level = std::nearbyint(F32(NoMore(least, 0) / exact));
    if (!std::isnan(level)) scale.lowest = std::max(level, -target_);
  } else {
    scale.middle = (target_ + 1) / 2;
    scale.offset = least;
    scale.zero = F32(least + F32(scale.scale * scale.middle));
  }
  if (zero_point_ == ZeroPoint::kTinygemm) {
    scale.zero = Stored(F32(least + F32(exact * scale.middle)));
    scale.offset = Stored(F32(scale.zero - F32(scale.scale * scale.middle)));
  }
  scale.highest = scale.lowest + target_;
}

BlockScale LowBitFormat::ScaleOf(const Extremes& block, double tensor_amax) const {
  BlockScale scale{.lowest = grid().lowest, .highest = grid().highest};
  double span = AmaxOf(block);
  if (arithmetic_ == Arithmetic::kInverse) {
    SetInverse(span, scale);
    return scale;
  }
  if (has_zero_point() && !block.has_nan) {
    span = F32(zero_point_ == ZeroPoint::kInteger
                   ? std::max(block.greatest, 0.0) - std::min(block.least, 0.0)
                   : block.greatest - block.least);
  }
  span = NoLess(span, F32(min_amax_));
  if (has_power_of_two_scale()) {
    SetPowerOfTwo(span, scale);
    return scale;
  }
  if (has_tensor_scale()) {
    scale.of_tensor = F32(tensor_amax / F32(kE4m3Grid.highest * target_));
    if (scale.of_tensor == 0 && keeps_zeros_) scale.of_tensor = 1;
  }
  const double exact = NoLess(F32(F32(span / target_) / scale.of_tensor), F32(min_scale_));
  scale.scale = Stored(exact);
  if (has_zero_point()) SetZeroPoint(block.least + 0.0, exact, scale);
  if (order_ == Order::kJoint) {
    scale.scale = F32(scale.scale * scale.of_tensor);
    scale.of_tensor = 1;
  }
  scale.divisor = scale.scale == 0 && keeps_zeros_ ? 1 : scale.scale;
  return scale;
}

double LowBitFormat::Scaled(double x, const BlockScale& scale) const {
  if (scale.inverted) return F32(x * scale.scale);
  if (has_zero_point()) x = F32(x - scale.offset);
  if (order_ == Order::kFirst) x = F32(x / scale.of_tensor);
  if (arithmetic_ == Arithmetic::kReciprocal) {
    const double reciprocal = F32(1 / scale.divisor);
    x = F32(x * (scale_ <= Scale::kFloat16 ? Stored(reciprocal) : reciprocal));
  } else {
    x = F32(x / scale.divisor);
  }
  return order_ == Order::kLast ? F32(x / scale.of_tensor) : x;
}

double LowBitFormat::Rounded(double scaled, double draw) const {
  const double size = std::abs(scaled);
  double step = grid().StepAt(size);
  if (subnormals_ == Subnormals::kUnlimited) {
    step = std::ldexp(1.0, std::ilogb(std::max(size, 0x1p-126)) - grid().mantissa_bits);
  }
  const double steps = size / step;
  const double below = std::floor(steps);
  double chosen = std::nearbyint(steps);
  if (rounding_ != Rounding::kNearest) {
    chosen = is_stochastic() && steps - below > draw ? below + 1 : below;
  } else if (steps - below == 0.5 && ties_ != Ties::kEven) {
    const Ties outwards = scaled > 0 ? Ties::kUp : Ties::kDown;
    chosen = ties_ == Ties::kAway || ties_ == outwards ? below + 1 : below;
  }
  const bool flushes = subnormals_ == Subnormals::kFlush || subnormals_ == Subnormals::kFlushFirst;
  const double tested = subnormals_ == Subnormals::kFlush ? chosen * step : size;
  return std::copysign(flushes && tested < grid().least_normal() ? 0 : chosen * step, scaled);
}

double LowBitFormat::Code(double scaled, const BlockScale& scale, double draw) const {
  double code = std::isfinite(scaled) ? Rounded(scaled, draw) : scaled;
  if (overflow_ == Overflow::kSaturate) {
    code = NoMore(NoLess(code, scale.lowest), scale.highest);
  } else if (overflow_ == Overflow::kNan && (code < scale.lowest || code > scale.highest)) {
    code = grid_ == &kE5m2Grid ? code * INFINITY : NAN;
  }
  const bool one_zero = grid().is_integer() || std::string_view(grid().name).ends_with("uz");
  return code == 0 && one_zero ? 0 : F32(code);
}

double LowBitFormat::Dequantized(double code, const BlockScale& scale) const {
  if (scale.inverted) return F32(code / scale.scale);
  if (has_zero_point()) return F32(F32(F32(code - scale.middle) * scale.scale) + scale.zero);
  if (order_ == Order::kLast) return F32(F32(code * scale.of_tensor) * scale.scale);
  return F32(F32(code * scale.scale) * scale.of_tensor);
}

}  // namespace qparity::referee
