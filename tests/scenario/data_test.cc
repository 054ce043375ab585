#include <gmock/gmock.h>
#include <zlib.h>

#include <cmath>

#include "absl/strings/escaping.h"
#include "qparity/core.h"
#include "scenario/data/array_file.h"
#include "scenario/data/examples.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Must;
using Floats = std::vector<float>;

std::string Bytes(const char* hex) { return absl::HexStringToBytes(hex); }

std::string Npy(const std::string& type, const std::string& shape, const char* hex,
                const std::string& fortran = "False") {
  const std::string header =
      "{'descr': " + type + ", 'fortran_order': " + fortran + ", 'shape': " + shape + ", }\n";
  return Bytes("934e554d50590100") + static_cast<char>(header.size()) + '\0' + header + Bytes(hex);
}

Floats Values(const Array& array) {
  Floats values(ElementCount(array.shape));
  array.Read(0, std::ssize(values), values.data());
  return values;
}

Floats Values(const Tensor& tensor) { return {tensor.begin(), tensor.end()}; }

class ArrayFile : public ::testing::Test {
 protected:
  absl::StatusOr<Array> Read(const std::string& bytes) {
    return ReadArrayFile(folder_.Write("array", bytes));
  }

  std::string Gzipped(const std::string& bytes) {
    const std::filesystem::path path = folder_.path() / "packed";
    gzFile file = gzopen(path.c_str(), "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
    std::ifstream packed(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(packed), {}};
  }

  const std::string idx_ = Bytes("00000802000000020000000301020304ff00");
  testing::ScratchFolder folder_;
};

TEST_F(ArrayFile, ReadsIdxGzippedOrNot) {
  for (const std::string& bytes : {idx_, Gzipped(idx_)}) {
    const Array array = Must(Read(bytes));
    EXPECT_EQ(array.shape, (Shape{2, 3}));
    EXPECT_EQ(Values(array), (Floats{1, 2, 3, 4, 255, 0}));
    EXPECT_EQ(array.bytes.size(), 6U);
  }
  EXPECT_EQ(Values(Must(Read(Bytes("00000b0100000002fffe0102")))), (Floats{-2, 258}));
  EXPECT_EQ(Values(Must(Read(Bytes("00000d01000000013fc00000")))), Floats{1.5});
}

TEST_F(ArrayFile, ReadsEachNpyType) {
  const std::vector<std::tuple<std::string, const char*, float>> cases = {
      {"|b1", "01", 1},
      {"|i1", "80", -128},
      {"<u2", "01ff", 65281},
      {">i2", "ff01", -255},
      {"<i4", "fdffffff", -3},
      {"<u4", "00000080", 0x1p31F},
      {"<i8", "f9ffffffffffffff", -7},
      {">u8", "8000000000000000", 0x1p63F},
      {"<f4", "0000c0bf", -1.5},
      {">f4", "3fc00000", 1.5},
      {"<f8", "9a9999999999b93f", 0.1F},
      {"<f2", "00be", -1.5},
      {"<f2", "ff7b", 65504},
      {">f2", "0001", 0x1p-24F},
      {"<f2", "00fc", -INFINITY}};
  for (const auto& [type, hex, value] : cases) {
    EXPECT_EQ(Values(Must(Read(Npy("'" + type + "'", "(1,)", hex)))), Floats{value}) << type;
  }
  EXPECT_TRUE(std::isnan(Values(Must(Read(Npy("'<f2'", "()", "007e"))))[0]));
}

TEST_F(ArrayFile, ReordersFortranOrder) {
  // numpy.arange(12).reshape(2, 3, 2).ravel("F")
  const Array array = Must(Read(Npy("'|u1'", "(2, 3, 2)", "00060208040a01070309050b", "True")));
  EXPECT_EQ(Values(array), (Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}));
}

TEST_F(ArrayFile, NamesWhatIsWrong) {
  std::string bad_checksum = Gzipped(idx_);
  bad_checksum[bad_checksum.size() - 6] ^= 1;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {"1,2,3\n", "neither an IDX nor a .npy"},
      {"PK\x03\x04", ".npz"},
      {idx_ + "x", "more than its shape"},
      {bad_checksum, "damaged"},
      {Npy("'<c8'", "(1,)", ""), "<c8"},
      {Npy("'|O'", "(1,)", ""), "astype"},
      {Npy("[('a', '<f4')]", "(1,)", ""), "structured"},
      {Npy("'<f4'", "(x,)", ""), "header is damaged"},
      {Npy("'<f4'", "(0, 3)", ""), "empty"},
      {Npy("'<f4'", "(-1, -1)", "00000000"), "empty"},
      {Npy("'<f8'", "(2000000000,)", "00"), "cut off"},
      {Npy("'<f4'", "(4294967296, 4294967296)", ""), "over the limit"},
      {Npy("'|u1'", "(1,1,1,1,1,1,1,1,1)", "00"), "over the limit"},
      {Bytes("934e554d50590400"), "version 4"}};
  for (const auto& [bytes, message] : cases) EXPECT_THAT(ErrorOf(Read(bytes)), HasSubstr(message));
  EXPECT_THAT(ErrorOf(ReadArrayFile(folder_.path())), HasSubstr("a folder"));
  EXPECT_THAT(ErrorOf(ReadArrayFile(folder_.path() / "arrays")), HasSubstr("mean \"array\"?"));
}

TEST_F(ArrayFile, RefusesEveryCutOffFile) {
  for (const std::string& whole : {idx_, Gzipped(idx_), Npy("'<i2'", "(2,)", "01000200")}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_FALSE(Read(whole.substr(0, size)).ok()) << size << " of " << whole.size();
    }
  }
}

TEST_F(ArrayFile, ADamagedHeaderIsRefusedOrFitsItsData) {
  const RandomStream random(1, "damage");
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = trial % 2 == 0 ? idx_ : Npy("'<i2'", "(1, 2)", "01000200", "True");
    bytes[random.Below(2 * trial, std::ssize(bytes))] =
        static_cast<char>(random.Bits(2 * trial + 1));
    if (const absl::StatusOr<Array> array = Read(bytes); array.ok()) {
      EXPECT_EQ(std::ssize(array->bytes), ElementCount(array->shape) * array->type.bytes);
    }
  }
}

TEST(FashionMnist, HasItsPublishedSizeAndClasses) {
  const Array labels =
      Must(ReadArrayFile("/usr/share/datasets/fashion-mnist/t10k-labels-idx1-ubyte.gz"));
  EXPECT_EQ(labels.shape, Shape{10000});
  for (char label = 0; label < 10; ++label) {
    EXPECT_EQ(std::count(labels.bytes.begin(), labels.bytes.end(), label), 1000);
  }
}

TEST(FashionMnist, AMissingFileNamesThePackage) {
  EXPECT_THAT(ErrorOf(ReadArrayFile("/usr/share/datasets/fashion-mnist/absent.gz")),
              HasSubstr("apt-get install dataset-fashion-mnist"));
}

TEST(Generator, ExamplesOfOneClassLieClosestTogether) {
  const Examples examples = Generate({.shape = {256}, .classes = 3, .noise = 0.5}, 20, /*seed=*/7);
  const Tensor first = examples.input.Gather({0});
  int same_class = 0;
  for (int64_t row = 1; row < examples.count; ++row) {
    const Tensor other = examples.input.Gather({row});
    double distance = 0;
    for (int64_t i = 0; i < 256; ++i) distance += std::pow(first[i] - other[i], 2) / 256;
    const bool same = examples.target.Gather({row})[0] == examples.target.Gather({0})[0];
    // Twice the noise's variance, and between classes twice the patterns' on top.
    EXPECT_NEAR(distance, same ? 0.5 : 2.5, same ? 0.2 : 1.0);
    same_class += same ? 1 : 0;
  }
  EXPECT_THAT(same_class, ::testing::AllOf(::testing::Gt(0), ::testing::Lt(19)));
}

TEST(Generator, FollowsItsSeedOrIsConstant) {
  const auto draw = [](const Generator& generator, uint64_t seed) {
    return Values(Generate(generator, 9, seed).input.Gather({8}));
  };
  EXPECT_EQ(draw({.shape = {3}}, 1), draw({.shape = {3}}, 1));
  EXPECT_NE(draw({.shape = {3}}, 1), draw({.shape = {3}}, 2));
  EXPECT_EQ(draw({.shape = {3}, .constant = 0.25}, 1), Floats(3, 0.25));
}

TEST(Text, TheTargetIsTheNextByte) {
  const Examples examples = TextWindows("abcd\xff", 3);
  EXPECT_EQ(examples.count, 2);
  EXPECT_EQ(Values(examples.input.Gather({1, 0})), (Floats{'b', 'c', 'd', 'a', 'b', 'c'}));
  EXPECT_EQ(Values(examples.target.Gather({1, 0})), (Floats{255, 'd'}));
}

}  // namespace
}  // namespace qparity
