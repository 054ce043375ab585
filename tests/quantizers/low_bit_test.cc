#include <bit>
#include <cmath>
#include <map>
#include <sstream>

#include "compare/oracles/quantizers/low_bit_format.h"
#include "gmock/gmock.h"
#include "tests/quantizers/golden_file.h"
#include "tests/quantizers/run_step.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::HasSubstr;

constexpr uint32_t kPatterns = 1 << 16;

float FromFloat16(uint32_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<float>(bits & 1023);
  float size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

// By element type and source type: what ml_dtypes makes of each pattern of 16 bits.
std::map<std::pair<std::string, std::string>, Tensor> RecordedCasts() {
  std::map<std::pair<std::string, std::string>, Tensor> casts;
  std::istringstream lines(Gunzip("fixtures/golden/ml_dtypes.txt.gz"));
  std::pair<std::string, std::string> types;
  for (uint32_t first = 0, result = 0;
       lines >> types.first >> types.second >> std::hex >> first >> result;) {
    Tensor& results = casts.try_emplace(types, Shape{kPatterns}).first->second;
    std::fill(results.begin() + first, results.end(), std::bit_cast<float>(result));
  }
  return casts;
}

// Holds the quantizer and its formula to `wanted`, if that is given, and to each other.
void ExpectAlike(const Quantizer& quantizer, const StepInput& input, const Tensor* wanted) {
  const auto expected = RunFormula(*Must(referee::FormulaFor(quantizer.spec())), input);
  if (wanted != nullptr) {
    EXPECT_TRUE(Meets(*wanted, expected.at("output").value, referee::Array(wanted->shape())));
  }
  OnEveryTarget([&] {
    const TensorMap ours = RunQuantizer(quantizer, input);
    for (const auto& [key, each] : expected) {
      EXPECT_TRUE(Meets(ours.at(key), each.value, each.bound)) << key;
    }
  });
}

TEST(LowBit, EachElementTypeEqualsMlDtypesOnEveryHalfValue) {
  auto casts = RecordedCasts();
  ASSERT_EQ(casts.size(), 14);
  for (auto& [types, wanted] : casts) {
    const auto& [element, source] = types;
    SCOPED_TRACE(absl::StrCat(element, " from ", source));
    // Those of fewer than 8 bits have no NaN. They saturate, and ml_dtypes makes a zero of a NaN.
    const bool has_nan = element >= "e4";
    Tensor x({kPatterns});
    for (uint32_t bits = 0; bits < kPatterns; ++bits) {
      x[bits] = source == "bfloat16" ? std::bit_cast<float>(bits << 16) : FromFloat16(bits);
      if (std::isnan(x[bits]) && !has_nan) wanted[bits] = NAN;
    }
    // In an eval step the scale is the stored amax over the target, and so 1.
    const QuantizerPtr quantizer =
        Must(MakeQuantizer({"float8",
                            {{"element", element},
                             {"overflow", std::string(has_nan ? "nan" : "saturate")},
                             {"history", int64_t{1}},
                             {"target", 1.0}}}));
    StepInput input{
        Role::kInput, {.mode = Mode::kEval}, x, x, Must(quantizer->InitialState(x.shape()))};
    input.state.buffers[1].value[0] = 1;
    ExpectAlike(*quantizer, input, &wanted);
  }
}

Settings RandomSettings(const RandomStream& random) {
  Settings settings;
  int64_t draw = 0;
  for (const char* name : {"element", "per", "scale", "tensor_scale", "arithmetic", "zero_point",
                           "rounding", "ties", "overflow", "subnormals", "zeros", "gradient"}) {
    const std::vector<std::string>& keywords = referee::LowBitFormat::Keywords(name);
    const int64_t pick = random.Below(draw++, 2 * std::ssize(keywords));
    if (pick < std::ssize(keywords)) settings[name] = keywords[pick];
  }
  if (random.Below(draw++, 2) == 0) settings["block_size"] = 1 + random.Below(draw++, 20);
  if (random.Below(draw++, 3) == 0) settings["axis"] = random.Below(draw++, 3);
  if (random.Below(draw++, 4) == 0) settings["target"] = 5.0;
  return settings;
}

// No library offers most of these, so the two that share no code vouch for each other.
TEST(LowBit, TheKernelAndTheFormulaAgreeInAnyConventions) {
  int made = 0;
  for (int seed = 0; made < 400 && !HasFailure(); ++seed) {
    const RandomStream random(seed, "low bit");
    const auto quantizer = MakeQuantizer({seed % 2 == 0 ? "mx" : "int4", RandomSettings(random)});
    if (!quantizer.ok()) continue;
    ++made;
    SCOPED_TRACE(SettingsText((*quantizer)->spec().settings));
    Tensor x({3, 5, seed % 3 == 0 ? 32 : 11});
    for (int64_t i = x.shape()[2]; i < x.size(); ++i) {
      const auto few_digits = static_cast<float>(random.Below(100 + i, 65) - 32);
      x[i] = seed % 5 == 0 ? random.Normal(i) : std::ldexp(few_digits, -static_cast<int>(i % 13));
    }
    ExpectAlike(**quantizer, {Role::kInput, {.step = seed}, x, x}, nullptr);
  }
}

TEST(LowBit, StochasticRoundingIsRightOnAverage) {
  Tensor x({1 << 16}, 2.3F);
  x[0] = 6;
  const QuantizerPtr quantizer = Must(MakeQuantizer(
      {"float8", {{"element", std::string("e2m1")}, {"rounding", std::string("stochastic")}}}));
  const Tensor y = RunQuantizer(*quantizer, {Role::kInput, {}, x, x}).at("output");
  const auto share = [&](float value) {
    return static_cast<double>(std::count(y.begin(), y.end(), value)) /
           static_cast<double>(y.size() - 1);
  };
  EXPECT_NEAR(share(3), 0.3, 0.01);
  EXPECT_DOUBLE_EQ(share(2) + share(3), 1);
}

TEST(LowBit, ASettingWithoutEffectIsRefused) {
  const std::vector<std::tuple<std::string, std::string, Setting>> refused = {
      {"mx", "zero_point", std::string("float")},
      {"mx", "tensor_scale", std::string("joint")},
      {"mx", "arithmetic", std::string("inverse")},
      {"mx", "history", int64_t{4}},
      {"mx", "block_size", int64_t{0}},
      {"mx", "min_scale", 0.5},
      {"float8", "delayed", false},
      {"float8", "axis", int64_t{0}},
      {"int4", "subnormals", std::string("flush")}};
  for (const auto& [kind, name, value] : refused) {
    EXPECT_EQ(SettingAtFault(MakeQuantizer({kind, {{name, value}}}).status()), name) << kind;
  }
  EXPECT_THAT(ErrorOf(Must(MakeQuantizer({"mx", {{"axis", int64_t{2}}}}))->InitialState({4, 4})),
              HasSubstr("has no axis 2"));
}

}  // namespace
}  // namespace qparity::testing
