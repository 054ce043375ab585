#include "engine/quant/low_bit_settings.h"

#include <algorithm>
#include <array>

#include "engine/quant/from_options.h"

namespace qparity::low_bit {
namespace {

using kernels::BlockRule;
using kernels::ElementType;

constexpr int64_t kLongestHistory = 1 << 16;
constexpr int64_t kHighestRank = 8;

constexpr std::array kElementTypes = {
    ElementType{3, 0x1p-6F, -448, 448},
    ElementType{3, 0x1p-7F, -240, 240, /*has_negative_zero=*/false},
    ElementType{2, 0x1p-14F, -57344, 57344, /*has_negative_zero=*/true, /*has_infinity=*/true},
    ElementType{2, 0x1p-15F, -57344, 57344, /*has_negative_zero=*/false},
    ElementType{2, 0x1p-2F, -28, 28},
    ElementType{3, 1, -7.5F, 7.5F},
    ElementType{1, 1, -6, 6},
    ElementType::Integers(-8, 7),
    ElementType::Integers(-7, 7),
    ElementType::Integers(0, 15)};

template <typename Enum>
Enum Chosen(const Keywords::List& keywords, const std::string& keyword) {
  return static_cast<Enum>(std::ranges::find(keywords, keyword) - keywords.begin());
}

absl::Status Needs(bool fine, const char* name, const char* what) {
  return fine ? absl::OkStatus() : BadSetting(name, absl::StrCat(name, " ", what));
}

}  // namespace

const Keywords& AllKeywords() {
  static const Keywords keywords;
  return keywords;
}

absl::Status Options::Check() const {
  const BlockRule rule = Rule();
  const bool affine = zero_point != "none";
  const bool plain = !affine && tensor_scale == "none";
  const bool in_float8 = scale.starts_with("e4m3");
  absl::Status status = CheckBetween("block_size", block_size, 1, kMaxElements);
  status.Update(CheckBetween("axis", axis, -kHighestRank, kHighestRank - 1));
  status.Update(CheckBetween("history", history, 0, kLongestHistory));
  status.Update(CheckBetween("min_amax", min_amax, 0, 1));
  status.Update(CheckBetween("min_scale", min_scale, 0, 1));
  if (target != 0) status.Update(CheckBetween("target", target, 1, 0x1p16));
  status.Update(Needs(!affine || (rule.element.is_integer() && !rule.power_of_two() && !in_float8),
                      "zero_point", "needs an integer element and a scale of 16 or 32 bits"));
  status.Update(Needs(!affine || target == 0, "target", "has no effect with a zero_point"));
  status.Update(Needs(tensor_scale == "none" || in_float8, "tensor_scale",
                      R"(needs scale = "e4m3" or "e4m3_up"; set it to "none")"));
  status.Update(Needs(
      arithmetic != "inverse" || (plain && (scale == "float32" || scale == "rceil_log2")),
      "arithmetic", R"("inverse" needs scale = "float32" or "rceil_log2", and no zero_point)"));
  status.Update(Needs(history == 0 || (plain && per == "tensor"), "history",
                      R"(needs per = "tensor", and neither a zero_point nor a tensor_scale)"));
  status.Update(
      Needs(min_scale == 0 || !(rule.power_of_two() || arithmetic == "inverse"), "min_scale",
            "has no effect on a power of two or an inverse; set it to 0, and use min_amax"));
  status.Update(Needs(delayed || history > 0, "delayed", "has no effect without a history"));
  status.Update(Needs(subnormals == "keep" || !rule.element.is_integer(), "subnormals",
                      "has no effect on an integer element"));
  status.Update(Needs(axis == -1 || per == "block" || per == "row", "axis",
                      R"(has an effect only with per = "block" or "row")"));
  return status;
}

BlockRule Options::Rule() const {
  const Keywords& all = AllKeywords();
  const ElementType& type = kElementTypes[Chosen<size_t>(all.elements, element)];
  const float half_range = type.lowest < 0 ? (type.highest - type.lowest) / 2 : type.highest;
  return {.element = type,
          .target = target != 0 ? static_cast<float>(target) : half_range,
          .min_amax = min_amax,
          .min_scale = static_cast<float>(min_scale),
          .scale = Chosen<BlockRule::Scale>(all.scales, scale),
          .tensor_scale = Chosen<BlockRule::TensorScale>(all.tensor_scales, tensor_scale),
          .arithmetic = Chosen<BlockRule::Arithmetic>(all.arithmetics, arithmetic),
          .zero_point = Chosen<BlockRule::ZeroPoint>(all.zero_points, zero_point),
          .rounding = Chosen<BlockRule::Rounding>(all.roundings, rounding),
          .ties = Chosen<BlockRule::Ties>(all.ties, ties),
          .overflow = Chosen<BlockRule::Overflow>(all.overflows, overflow),
          .subnormals = Chosen<BlockRule::Subnormals>(all.subnormals, subnormals),
          .keeps_zeros = zeros == "keep"};
}

}  // namespace qparity::low_bit
