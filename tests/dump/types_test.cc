#include <cmath>

#include "gmock/gmock.h"
#include "qparity/compare.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class TypesTest : public DumpTest {
 protected:
  std::filesystem::path Write(const std::string& name, const std::vector<KeyedView>& tensors,
                              const DumpProperties& properties = {}) {
    const auto writer = Must(DumpWriter::Create(folder_ / name, properties, DumpTypes::kAny));
    Must(writer->Append({}, tensors));
    Must(writer->Close());
    return folder_ / name;
  }
};

TEST_F(TypesTest, AReaderGivesEachTypeRoundedOrExactly) {
  const std::vector<uint64_t> words = {UINT64_MAX, 7};
  const std::vector<double> fine = {0.1, -1e300};
  // 1, the smallest number, and minus the largest.
  const std::vector<uint16_t> halves = {0x3C00, 0x0001, 0xFBFF};
  const auto reader =
      Must(DumpReader::Open(Write("a.h5", {{"words", {DType::kUint64, words.data(), {2}}},
                                           {"fine", {DType::kFloat64, fine.data(), {2}}},
                                           {"halves", {DType::kFloat16, halves.data(), {3}}}})));
  const auto listed = Must(reader->List(0));
  EXPECT_EQ(listed[0].type, DType::kUint64);
  EXPECT_EQ(listed[0].epsilon, 0);
  EXPECT_EQ(listed[2].epsilon, 0x1p-10);
  EXPECT_THAT(Must(reader->ReadExact(0, "words")), ElementsAre(0x1p64, 7));
  EXPECT_THAT(Must(reader->ReadRemainders(0, "words")), ElementsAre(-1, 0));
  EXPECT_EQ(Must(reader->ReadExact(0, "fine")), fine);
  EXPECT_THAT(Must(reader->ReadExact(0, "halves")), ElementsAre(1, 0x1p-24, -65504));
  EXPECT_TRUE(Identical(Must(reader->Read(0)).tensors.at("fine").view(),
                        Tensor({2}, {0.1F, -INFINITY}).view()));
  EXPECT_EQ(Must(reader->ReadWide(0)).size(), 2);
}

TEST_F(TypesTest, DamageToAnyTypeIsNamed) {
  const std::string word = "a marker";
  std::string bytes = FileBytes(Write("a.h5", {{"words", {DType::kInt64, word.data(), {}}}}));
  bytes.at(bytes.find(word)) ^= 1;
  SetFileBytes(path_, bytes);
  const auto reader = Must(DumpReader::Open(path_));
  EXPECT_THAT(ErrorOf(reader->Read(0)), HasSubstr("words: damage"));
  EXPECT_THAT(ErrorOf(reader->ReadWide(0)), HasSubstr("words: damage"));
}

TEST_F(TypesTest, ADumpForFloat32RefusesOtherTypes) {
  const int32_t number = 1;
  const auto writer = Must(DumpWriter::Create(path_, {}));
  EXPECT_THAT(ErrorOf(writer->Append({}, {{"k", {DType::kInt32, &number, {}}}})),
              HasSubstr("k: it is int32"));
}

TEST_F(TypesTest, ACheckpointStaysInTheFirstFormat) {
  EXPECT_TRUE(Must(DumpReader::Open(Write("a.h5", {}, {{kCheckpointProperty, "1"}})))->rounded());
  EXPECT_FALSE(Must(DumpReader::Open(Write("b.h5", {})))->rounded());
}

TEST_F(TypesTest, DiffSeesTheLastBitOfAWord) {
  const int64_t a = INT64_MAX;
  const int64_t b = a - 1;
  const auto first = Write("a.h5", {{"fc/packed", {DType::kInt64, &a, {}}}});
  const auto second = Write("b.h5", {{"fc/packed", {DType::kInt64, &b, {}}}});
  EXPECT_EQ(Must(Diff(first, first)).outcome, Outcome::kAgree);
  EXPECT_EQ(Must(Diff(first, second)).first.value_or(Finding()).detail,
            "a 9223372036854775807   b 9223372036854775806");
}

}  // namespace
}  // namespace qparity::testing
