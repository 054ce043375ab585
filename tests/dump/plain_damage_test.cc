#include <hdf5.h>

#include <csignal>
#include <iostream>
#include <map>
#include <numeric>

#include "absl/strings/match.h"
#include "compare/storage/dump/worker.h"
#include "gmock/gmock.h"
#include "qparity/core.h"
#include "tests/dump/example_run.h"
#include "tests/dump/random_damage.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using dump::Worker;
using ::testing::HasSubstr;
// By step and key.
using Tensors = std::map<std::pair<int64_t, std::string>, std::vector<double>>;

class PlainDamageTest : public DumpTest {
 protected:
  // As h5py would by default, or with libver="v110" and fletcher32=True.
  Tensors Write(bool checksums) {
    const hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    if (checksums) H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110);
    const hid_t file = H5Fcreate(path_.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access);
    const hid_t links = H5Pcreate(H5P_LINK_CREATE);
    H5Pset_create_intermediate_group(links, 1);
    const hsize_t shape[] = {4, 3};
    const hsize_t chunk[] = {2, 3};
    const hid_t space = H5Screate_simple(2, shape, nullptr);
    Tensors written;
    for (const int step : {0, 1, 2}) {
      for (const auto& [key, type] : {std::pair{"fc/weight", H5T_IEEE_F32LE},
                                      {"fc/packed", H5T_IEEE_F64BE},
                                      {"count", H5T_STD_I32LE}}) {
        std::vector<double> values(12);
        std::iota(values.begin(), values.end(), 100 * written.size());
        const hid_t creation = H5Pcreate(H5P_DATASET_CREATE);
        H5Pset_obj_track_times(creation, false);
        if (checksums || type == H5T_IEEE_F64BE) {
          H5Pset_chunk(creation, 2, chunk);
          H5Pset_deflate(creation, 1);
        }
        if (checksums) H5Pset_fletcher32(creation);
        const std::string path = absl::StrCat("step_", step, "/", key);
        const hid_t dataset =
            H5Dcreate2(file, path.c_str(), type, space, links, creation, H5P_DEFAULT);
        EXPECT_GE(
            H5Dwrite(dataset, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()), 0);
        for (const hid_t id : {dataset, creation}) H5Idec_ref(id);
        written[{step, key}] = values;
      }
    }
    for (const hid_t id : {space, links, file, access}) H5Idec_ref(id);
    return written;
  }

  absl::StatusOr<Tensors> ReadAll() {
    QP_ASSIGN_OR_RETURN(const auto reader, DumpReader::Open(path_));
    Tensors read;
    for (const StepContext& context : reader->steps()) {
      QP_ASSIGN_OR_RETURN(const auto listed, reader->List(context.step));
      for (const DumpReader::Stored& each : listed) {
        const std::pair place = {context.step, each.key};
        QP_ASSIGN_OR_RETURN(read[place], reader->ReadExact(context.step, each.key));
      }
    }
    return read;
  }

  // Gives how many were read without an error, but not as they were written.
  int ReadDamaged(bool checksums) {
    const Tensors written = Write(checksums);
    EXPECT_EQ(Must(ReadAll()), written);
    const RandomDamage damage(FileBytes(path_));
    const int tries = Tries("QPARITY_DAMAGES", 50);
    int refused = 0;
    int fatal = 0;
    int changed = 0;
    for (int i = 0; i < tries; ++i) {
      SetFileBytes(path_, damage.Make(i));
      const absl::StatusOr<Tensors> read = ReadAll();
      if (read.ok()) {
        changed += *read == written ? 0 : 1;
        continue;
      }
      EXPECT_THAT(ErrorOf(read), HasSubstr("run.h5: "));
      ++refused;
      fatal += absl::StrContains(read.status().message(), "the HDF5 library") ? 1 : 0;
    }
    EXPECT_GT(refused, tries / 3);
    std::cout << tries << " damaged plain files " << (checksums ? "with" : "without")
              << " checksums: " << refused << " refused (" << fatal << " crashed or hung HDF5), "
              << tries - refused - changed << " read right, " << changed << " read as changed\n";
    return changed;
  }
};

TEST_F(PlainDamageTest, RandomDamageWithChecksumsIsNeverMisread) {
  EXPECT_EQ(ReadDamaged(true), 0);
}

// Nothing in such a file tells a changed value or name from one that was written so.
TEST_F(PlainDamageTest, RandomDamageWithoutChecksumsNeverCrashesOrHangs) { ReadDamaged(false); }

std::string DeathOf(const std::function<void()>& work) {
  const auto worker = Must(Worker::Start([&](const Worker::Message& question) {
    if (question.numbers.empty()) work();
    return question;
  }));
  EXPECT_EQ(Must(worker->Ask({.numbers = {7}})).numbers, std::vector<int64_t>{7});
  const std::string error = ErrorOf(worker->Ask({}));
  EXPECT_EQ(ErrorOf(worker->Ask({.numbers = {7}})), error);
  return error;
}

TEST(WorkerTest, ACrashIsAnError) {
  EXPECT_THAT(DeathOf([] { raise(SIGSEGV); }), HasSubstr("crashed"));
}

TEST(WorkerTest, AnEndlessLoopIsAnError) {
  EXPECT_THAT(DeathOf([] {
                Worker::Limit(0.02, 1e9);
                for (volatile bool looping = true; looping;) continue;
              }),
              HasSubstr("got stuck"));
}

}  // namespace
}  // namespace qparity::testing
