#include "compare/judge/verdict/call_judge.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

namespace qparity::testing {
namespace {

constexpr FloatType kBfloat16Type = {0x1p-7, 0x1p-126, 0x1.FEp127};
constexpr FloatType kFloat16Type = {0x1p-10, 0x1p-14, 65504};

CallJudgement Judged(const std::vector<float>& actual, const std::vector<double>& expected,
                     const std::vector<double>& bound, const FloatType& type = kBfloat16Type) {
  return JudgeCall(actual, type, {expected, bound});
}

bool Passes(float actual, double expected, double bound, const FloatType& type = kBfloat16Type) {
  return !Judged({actual}, {expected}, {bound}, type).mismatch;
}

TEST(JudgeCall, TakesTheNearestNumberOfTheTypeAndNoOther) {
  constexpr float kNext = 1 + 0x1p-7F;
  EXPECT_TRUE(Passes(1, 1 + 0.49 * 0x1p-7, 0));
  EXPECT_FALSE(Passes(kNext, 1 + 0.49 * 0x1p-7, 0));
  EXPECT_TRUE(Passes(kNext, 1 + 0.49 * 0x1p-7, 0.02 * 0x1p-7));
}

TEST(JudgeCall, AnExactTieGoesToTheEvenNumber) {
  // Whole blocks take another path.
  for (const size_t count : {1, 256}) {
    const auto passes = [&](float actual, double expected, double bound) {
      return !Judged(std::vector(count, actual), std::vector(count, expected), {bound}).mismatch;
    };
    EXPECT_TRUE(passes(256, 257, 0));
    EXPECT_FALSE(passes(258, 257, 0));
    EXPECT_TRUE(passes(-260, -259, 0));
    EXPECT_FALSE(passes(-258, -259, 0));
    EXPECT_TRUE(passes(258, 257, 1e-9));
  }
}

TEST(JudgeCall, NumbersAreDenserBelowAPowerOfTwo) {
  EXPECT_TRUE(Passes(1, 1 - 0.49 * 0x1p-8, 0));
  EXPECT_FALSE(Passes(1, 1 - 0.51 * 0x1p-8, 0));
  EXPECT_FALSE(Passes(-1, -1 + 0.51 * 0x1p-8, 0));
}

TEST(JudgeCall, SmallNumbersAreEvenlySpaced) {
  EXPECT_TRUE(Passes(0, 0.49 * 0x1p-24, 0, kFloat16Type));
  EXPECT_FALSE(Passes(0, 0.51 * 0x1p-24, 0, kFloat16Type));
}

TEST(JudgeCall, OnlyAnOverflowMayBeInfinite) {
  EXPECT_TRUE(Passes(INFINITY, 65520, 0, kFloat16Type));
  EXPECT_FALSE(Passes(INFINITY, 65519, 0, kFloat16Type));
  EXPECT_FALSE(Passes(-INFINITY, 1e6, 0, kFloat16Type));
  EXPECT_FALSE(Passes(65504, INFINITY, 1, kFloat16Type));
}

TEST(JudgeCall, NanMeetsOnlyNan) {
  EXPECT_TRUE(Passes(NAN, NAN, 0));
  EXPECT_FALSE(Passes(NAN, 1, 1e30));
  EXPECT_FALSE(Passes(1, NAN, 1e30));
  EXPECT_FALSE(Passes(1, 2, NAN));
  EXPECT_TRUE(Passes(NAN, 1, INFINITY));
}

TEST(JudgeCall, CountsTheElementsAndGivesTheWorst) {
  const Mismatch mismatch =
      Judged({1, 2, 3, 4}, {1, 2.5, 9, 5}, {0, 0, 7, 0}).mismatch.value_or(Mismatch());
  EXPECT_EQ(mismatch.count, 2);
  EXPECT_EQ(mismatch.worst, 3);
  EXPECT_EQ(mismatch.values, (Both<double>{4, 5}));
}

TEST(JudgeCall, SaysWhichErrorWouldHaveShown) {
  EXPECT_EQ(Judged({1}, {1}, {0}).smallest_error, 0x1p-8);
  // This one lies just below the middle between two numbers.
  EXPECT_NEAR(Judged({1, 1}, {1, 1 + 0x1p-8 - 1e-5}, {0}).smallest_error, 1e-5, 1e-7);
  EXPECT_EQ(Judged({0}, {0}, {0}).smallest_error, INFINITY);
}

TEST(JudgeCall, Float64KeepsItsDigits) {
  const std::vector<double> actual = {1 + 0x1p-50};
  const std::vector<double> expected = {1};
  EXPECT_TRUE(JudgeCall(actual, FloatType(), {expected, std::vector{0.0}}).mismatch);
  EXPECT_FALSE(JudgeCall(actual, FloatType(), {expected, std::vector{0x1p-50}}).mismatch);
}

TEST(JudgeCall, IntegersAreComparedToTheLastBit) {
  using Words = std::vector<int64_t>;
  EXPECT_TRUE(JudgeCall(Words{INT64_MAX}, Words{INT64_MAX - 1}, std::vector{0.0}).mismatch);
  EXPECT_FALSE(JudgeCall(Words{INT64_MAX}, Words{INT64_MAX - 1}, std::vector{1.0}).mismatch);
  EXPECT_TRUE(JudgeCall(Words{INT64_MIN}, Words{INT64_MAX}, std::vector{1.0}).mismatch);
}

}  // namespace
}  // namespace qparity::testing
