#include <hdf5.h>

#include <array>
#include <cstring>
#include <iostream>

#include "gmock/gmock.h"
#include "tests/dump/example_run.h"
#include "tests/dump/random_damage.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::HasSubstr;

constexpr char kSample[] = "fixtures/samples/dump_v1.h5";
constexpr size_t kSteps = 8;

class DamageTest : public DumpTest {
 protected:
  // An error is fine, and so is the whole run. Anything else is a misread.
  absl::Status ReadAll(const std::string& bytes) {
    SetFileBytes(path_, bytes);
    const auto reader = DumpReader::Open(path_);
    absl::Status status = reader.ok() ? CheckExample(**reader) : reader.status();
    if (status.ok()) {
      EXPECT_EQ((*reader)->steps().size(), kSteps);
      EXPECT_TRUE((*reader)->finished());
    } else {
      EXPECT_THAT(ErrorOf(status), HasSubstr("run.h5: "));
    }
    return status;
  }

  std::string WithFlipped(const std::string& wanted) {
    std::string bytes = sample_;
    bytes.at(bytes.find(wanted)) ^= 1;
    return bytes;
  }

  const std::string sample_ = FileBytes(kSample);
};

TEST_F(DamageTest, TheSampleOfVersion1Opens) { Must(ReadAll(sample_)); }

TEST_F(DamageTest, ANewerVersionIsRefusedByNameAndKept) {
  Must(WriteExample(path_, 1));
  const hid_t file = H5Fopen(path_.c_str(), H5F_ACC_RDWR, H5P_DEFAULT);
  const hid_t group = H5Gopen2(file, "@journal", H5P_DEFAULT);
  const hid_t attribute = H5Aopen(group, "qparity_format", H5P_DEFAULT);
  const int version = 3;
  ASSERT_GE(H5Awrite(attribute, H5T_NATIVE_INT, &version), 0);
  for (const hid_t id : {attribute, group, file}) H5Idec_ref(id);
  EXPECT_THAT(ErrorOf(DumpReader::Open(path_)), HasSubstr("dump format 3"));
  EXPECT_THAT(ErrorOf(DumpWriter::Create(path_, {})), HasSubstr("so it is kept"));
}

TEST_F(DamageTest, TheErrorNamesWhatIsDamaged) {
  const float value = 2000.5F;
  std::string value_bytes(sizeof value, '\0');
  std::memcpy(value_bytes.data(), &value, sizeof value);
  EXPECT_THAT(ErrorOf(ReadAll(WithFlipped(value_bytes))),
              HasSubstr("step 2: fc1.input_quant/scale: damage"));
  EXPECT_THAT(ErrorOf(ReadAll(WithFlipped("two\nlines"))), HasSubstr("properties"));
  EXPECT_THAT(ErrorOf(ReadAll(WithFlipped("fc1/weight@before"))), HasSubstr("names of step 6"));
}

TEST_F(DamageTest, RandomDamageIsNeverMisread) {
  Must(WriteExample(path_, kSteps));
  const std::array<RandomDamage, 2> sources = {RandomDamage(sample_),
                                               RandomDamage(FileBytes(path_))};
  ::testing::internal::CaptureStderr();
  const int tries = Tries("QPARITY_DAMAGES", 100);
  int reported = 0;
  for (int i = 0; i < tries; ++i) {
    SCOPED_TRACE(i);
    reported += ReadAll(sources[i % 2].Make(i)).ok() ? 0 : 1;
  }
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
  EXPECT_GT(reported, tries / 2);
  std::cout << tries << " damaged dumps: " << reported << " refused, " << tries - reported
            << " read right\n";
}

}  // namespace
}  // namespace qparity::testing
