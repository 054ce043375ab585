#include "compare/judge/formats/traits.h"

#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "compare/judge/verdict/cause_ids.h"

namespace qparity::formats {
namespace {

using referee::LowBitFormat;

constexpr int64_t kLeastBlock = 4;
constexpr int64_t kMostBlock = 1024;

const std::string& Word(const Settings& format, const char* name) {
  return std::get<std::string>(format.at(name));
}
int64_t Whole(const Settings& format, const char* name) {
  return std::get<int64_t>(format.at(name));
}

std::vector<Settings> KeywordsOf(const char* name) {
  std::vector<Settings> options;
  for (const std::string& each : LowBitFormat::Keywords(name)) options.push_back({{name, each}});
  return options;
}

std::vector<Settings> NumbersOf(const char* name, std::initializer_list<double> numbers) {
  std::vector<Settings> options;
  for (const double each : numbers) options.push_back({{name, each}});
  return options;
}

std::vector<Settings> BlockOptions(const Shape& shape) {
  std::vector<Settings> options;
  std::vector<referee::Blocking> known;
  const auto add = [&](const char* per, int64_t size, int64_t axis) {
    const referee::Blocking blocks(shape, per, size, axis);
    if (std::ranges::find(known, blocks) != known.end()) return;
    known.push_back(blocks);
    options.push_back({{"per", std::string(per)}, {"block_size", size}, {"axis", axis}});
  };
  add("tensor", 32, -1);
  const int64_t rank = std::ssize(shape);
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    const int64_t named = axis == rank - 1 ? -1 : axis;
    add("row", 32, named);
    for (int64_t size = std::min(kMostBlock, shape[axis]); size >= kLeastBlock; --size) {
      const bool usual = (size & (size - 1)) == 0;
      if (usual || (size % kLeastBlock == 0 && shape[axis] % size == 0)) add("block", size, named);
    }
  }
  for (const int64_t size : {128, 256, 64, 32, 16, 8}) add("tile", size, -1);
  return options;
}

std::string BlocksText(const Settings& format) {
  const std::string& per = Word(format, "per");
  const int64_t size = Whole(format, "block_size");
  const int64_t axis = Whole(format, "axis");
  if (per == "tensor") return "the whole tensor";
  if (per == "tile") return absl::StrCat("tiles of ", size, " by ", size);
  return absl::StrCat(per == "row" ? "whole rows" : absl::StrCat("blocks of ", size),
                      axis == -1 ? "" : absl::StrCat(" along axis ", axis));
}

// By setting and keyword.
std::string Phrase(const Settings& format, const char* name) {
  static const std::map<std::string, std::string> phrases = {
      {"scale float32", "keeps its scale in float32"},
      {"scale bfloat16", "rounds its scale to bfloat16"},
      {"scale float16", "rounds its scale to float16"},
      {"scale e4m3", "rounds its scale to the nearest e4m3"},
      {"scale e4m3_up", "rounds its scale up to an e4m3"},
      {"scale floor", "takes its scale from amax rounded down to a power of two (floor)"},
      {"scale ceil", "takes its scale from amax rounded up to a power of two (ceil)"},
      {"scale even", "takes its scale from the exponent of amax rounded like an element (even)"},
      {"scale rceil", "rounds its scale up to a power of two (rceil)"},
      {"scale rceil_log2",
       "rounds its scale up through a rounded log2 (rceil), which misses one just above a power "
       "of two"},
      {"scale nearest", "rounds its scale to the nearest power of two"},
      {"tensor_scale none", "has no scale for the tensor"},
      {"tensor_scale joint", "divides by the product of the tensor's scale and the block's"},
      {"tensor_scale first", "divides by the tensor's scale and then by the block's"},
      {"tensor_scale last", "divides by the block's scale and then by the tensor's"},
      {"arithmetic divide", "divides by the scale"},
      {"arithmetic reciprocal", "multiplies by the scale's reciprocal"},
      {"arithmetic inverse", "keeps the scale's inverse"},
      {"zero_point none", "has no zero point"},
      {"zero_point integer", "has an integer zero point"},
      {"zero_point float", "has a float zero point"},
      {"zero_point tinygemm", "has a float zero point, from which it derives the minimum"},
      {"rounding nearest", "rounds to the nearest value"},
      {"rounding truncate", "rounds every value toward zero"},
      {"rounding stochastic", "rounds stochastically"},
      {"ties even", "rounds ties to even"},
      {"ties away", "rounds ties away from zero"},
      {"ties toward_zero", "rounds ties toward zero"},
      {"ties up", "rounds ties up"},
      {"ties down", "rounds ties down"},
      {"overflow saturate", "saturates what overflows"},
      {"overflow nan", "turns what overflows into NaN or infinity"},
      {"overflow unclamped", "rounds beyond the element type's largest value"},
      {"subnormals keep", "keeps subnormals"},
      {"subnormals flush", "flushes subnormal results to zero"},
      {"subnormals flush_first", "flushes subnormals to zero before it rounds"},
      {"subnormals unlimited", "has no smallest exponent, and so no subnormals"},
      {"zeros keep", "leaves a block of zeros as it is"},
      {"zeros nan", "turns a block of zeros into NaN"}};
  return phrases.at(absl::StrCat(name, " ", Word(format, name)));
}

bool AreIntegers(const Settings& one, const Settings& other) {
  return Parsed(one).grid().is_integer() && Parsed(other).grid().is_integer();
}

const char* CauseOfElement(const Settings& one, const Settings& other) {
  return AreIntegers(one, other) ? cause::kLevelRange : cause::kElementType;
}

const char* CauseOfBlocks(const Settings& one, const Settings& other) {
  return Whole(one, "axis") == Whole(other, "axis") ? cause::kGroupSize : cause::kScaleAxis;
}

const char* CauseOfScale(const Settings& one, const Settings& other) {
  const auto both = [&](const auto& test) { return test(one) && test(other); };
  const bool one_type =
      both([](const Settings& each) { return Parsed(each).has_power_of_two_scale(); }) ||
      both([](const Settings& each) { return Word(each, "scale").starts_with("e4m3"); });
  return one_type ? cause::kScaleRounding : cause::kScaleType;
}

const char* CauseOfTensorScale(const Settings& one, const Settings& other) {
  const bool both = Parsed(one).has_tensor_scale() && Parsed(other).has_tensor_scale();
  return both ? cause::kScalingOrder : cause::kScaleFormula;
}

const char* CauseOfOverflow(const Settings& one, const Settings& other) {
  const std::set<std::string> rules = {Word(one, "overflow"), Word(other, "overflow")};
  return rules.contains("nan") ? cause::kOverflowRule : cause::kClampMissing;
}

const char* CauseOfTarget(const Settings& one, const Settings& other) {
  return AreIntegers(one, other) ? cause::kLevelRange : cause::kScaleFormula;
}

template <const char* kCause>
const char* Always(const Settings& /*one*/, const Settings& /*other*/) {
  return kCause;
}

std::string ElementBehaviour(const Settings& format) {
  const referee::ElementGrid& grid = Parsed(format).grid();
  if (!grid.is_integer()) return absl::StrCat("rounds to ", grid.name);
  return absl::StrCat("has the levels ", grid.lowest, " to ", grid.highest);
}

std::string BlocksBehaviour(const Settings& format, const Shape& shape) {
  std::string blocks = BlocksText(format);
  if (Word(format, "per") == "row") {
    const int64_t axis = Whole(format, "axis");
    absl::StrAppend(&blocks, " (", shape[axis < 0 ? axis + std::ssize(shape) : axis], " elements)");
  }
  return "has one scale for " + blocks;
}

std::string TargetBehaviour(const Settings& format) {
  const LowBitFormat parsed = Parsed(format);
  if (parsed.has_power_of_two_scale() && !parsed.scales_by_ratio()) {
    return absl::StrCat("takes ", std::logb(parsed.target()), " from the exponent of amax");
  }
  return absl::StrCat("scales amax to ", parsed.target());
}

std::string LimitBehaviour(const Settings& format, const char* setting, const char* noun) {
  const double least = std::get<double>(format.at(setting));
  return least == 0 ? absl::StrCat("has no lower limit on ", noun)
                    : absl::StrFormat("keeps %s above %.3g", noun, least);
}

}  // namespace

const Settings& PlainFormat() {
  static const Settings plain = [] {
    Settings format = {{"block_size", int64_t{32}}, {"axis", int64_t{-1}}, {"target", 0.0},
                       {"min_amax", 0.0},           {"min_scale", 0.0},    {"history", int64_t{0}}};
    for (const char* name : {"element", "scale", "tensor_scale", "arithmetic", "zero_point",
                             "rounding", "ties", "overflow", "subnormals", "zeros"}) {
      format[name] = LowBitFormat::Keywords(name)[0];
    }
    format["per"] = std::string("tensor");
    return format;
  }();
  return plain;
}

Settings Changed(Settings format, const Settings& changes) {
  for (const auto& [name, value] : changes) format[name] = value;
  return format;
}

LowBitFormat Parsed(const Settings& format) { return LowBitFormat::From(format).value(); }

Settings Trait::In(const Settings& format) const {
  Settings own = options[0];
  for (auto& [name, value] : own) value = format.at(name);
  return own;
}

Traits::Traits(const Shape& shape)
    : element{KeywordsOf("element"), ElementBehaviour, CauseOfElement},
      blocks{BlockOptions(shape), [shape](const Settings& f) { return BlocksBehaviour(f, shape); },
             CauseOfBlocks},
      scale{KeywordsOf("scale"), [](const Settings& f) { return Phrase(f, "scale"); },
            CauseOfScale},
      tensor_scale{KeywordsOf("tensor_scale"),
                   [](const Settings& f) { return Phrase(f, "tensor_scale"); }, CauseOfTensorScale},
      zero_point{KeywordsOf("zero_point"),
                 [](const Settings& f) { return Phrase(f, "zero_point"); },
                 Always<cause::kZeroPoint>},
      rounding{KeywordsOf("rounding"), [](const Settings& f) { return Phrase(f, "rounding"); },
               Always<cause::kRoundingMode>},
      overflow{KeywordsOf("overflow"), [](const Settings& f) { return Phrase(f, "overflow"); },
               CauseOfOverflow},
      subnormals{KeywordsOf("subnormals"),
                 [](const Settings& f) { return Phrase(f, "subnormals"); },
                 Always<cause::kSubnormals>},
      zeros{KeywordsOf("zeros"), [](const Settings& f) { return Phrase(f, "zeros"); },
            Always<cause::kZeroBlock>},
      // Other types' largest values, and the usual ones a power of two or two away.
      target{NumbersOf("target",
                       {0,   7,   7.5, 8,   6,   4,   3,   2,   12,    15,    16,    28,    112,
                        128, 224, 240, 256, 448, 480, 512, 896, 14336, 28672, 32768, 57344, 65536}),
             TargetBehaviour, CauseOfTarget, /*last_resort=*/true},
      min_scale{NumbersOf("min_scale", {0, 0x1p-6, 0x1p-9, 0x1p-7, 0x1p-10, 0x1p-14, 0x1p-23, 1e-4,
                                        1e-5, 1e-6, 1e-8}),
                [](const Settings& f) { return LimitBehaviour(f, "min_scale", "its scale"); },
                Always<cause::kScaleFormula>, /*last_resort=*/true},
      min_amax{NumbersOf("min_amax", {0, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12}),
               [](const Settings& f) { return LimitBehaviour(f, "min_amax", "amax"); },
               Always<cause::kScaleFormula>, /*last_resort=*/true},
      ties{KeywordsOf("ties"), [](const Settings& f) { return Phrase(f, "ties"); },
           Always<cause::kTieRounding>},
      arithmetic{KeywordsOf("arithmetic"),
                 [](const Settings& f) { return Phrase(f, "arithmetic"); },
                 Always<cause::kUndeclaredArithmetic>} {}

std::vector<const Trait*> Traits::Coarse() const {
  return {&element,  &blocks,     &scale, &tensor_scale, &zero_point, &rounding,
          &overflow, &subnormals, &zeros, &target,       &min_scale,  &min_amax};
}

std::vector<const Trait*> Traits::All() const {
  std::vector<const Trait*> all = Coarse();
  all.insert(all.end(), {&ties, &arithmetic});
  return all;
}

std::string FormatText(const Settings& format) {
  const LowBitFormat parsed = Parsed(format);
  const std::string& per = Word(format, "per");
  std::string text = absl::StrCat(parsed.grid().name, per == "tensor" ? " for " : " in ",
                                  BlocksText(format), ", scale ", Word(format, "scale"));
  // A format that was fitted does not say where such a scale comes from.
  if (parsed.history() > 0)
    text += format.contains("delayed") ? " from a history" : " not from its amax";
  if (parsed.has_tensor_scale()) text += " and one for the tensor";
  for (const char* name :
       {"target", "zero_point", "rounding", "ties", "overflow", "subnormals", "zeros"}) {
    const Setting& value = format.at(name);
    if (value == PlainFormat().at(name)) continue;
    const auto* word = std::get_if<std::string>(&value);
    absl::StrAppend(&text, ", ", name, " ", word ? *word : absl::StrCat(std::get<double>(value)));
  }
  return text;
}

}  // namespace qparity::formats
