#include <hdf5.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

// From the range that HDF5 leaves to tests.
constexpr H5Z_filter_t kCountingFilter = 300;
int unpacked_chunks = 0;

// Dumps that h5repack has compressed.
class PackedTest : public DumpTest {
 protected:
  // Stores the journal's values again in the same chunks, and gives how many those are.
  int PackInto(const std::filesystem::path& packed) {
    const H5Z_class2_t counting = {
        .version = H5Z_CLASS_T_VERS,
        .id = kCountingFilter,
        .encoder_present = 1,
        .decoder_present = 1,
        .name = "counting",
        .filter = [](unsigned flags, size_t, const unsigned*, size_t bytes, size_t*, void**) {
          unpacked_chunks += (flags & H5Z_FLAG_REVERSE) != 0 ? 1 : 0;
          return bytes;
        }};
    EXPECT_GE(H5Zregister(&counting), 0);
    const hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110);
    const hid_t from = H5Fopen(path_.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
    const hid_t to = H5Fcreate(packed.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access);
    EXPECT_GE(H5Ocopy(from, "@journal", to, "@journal", H5P_DEFAULT, H5P_DEFAULT), 0);
    int chunks = 0;
    for (int part = 0; part < 5; ++part) {
      const std::string name = "@journal/values/" + std::to_string(part);
      const hid_t old = H5Dopen2(from, name.c_str(), H5P_DEFAULT);
      const hid_t space = H5Dget_space(old);
      const hid_t creation = H5Dget_create_plist(old);
      std::vector<float> values(H5Sget_simple_extent_npoints(space));
      if (!values.empty()) {
        hsize_t chunk = 0;
        H5Pget_chunk(creation, 1, &chunk);
        chunks += static_cast<int>(values.size() / chunk);
        H5Dread(old, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data());
        H5Pset_deflate(creation, 1);
        H5Pset_filter(creation, kCountingFilter, H5Z_FLAG_MANDATORY, 0, nullptr);
        H5Ldelete(to, name.c_str(), H5P_DEFAULT);
        const hid_t dataset =
            H5Dcreate2(to, name.c_str(), H5T_IEEE_F32LE, space, H5P_DEFAULT, creation, H5P_DEFAULT);
        EXPECT_GE(H5Dwrite(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()),
                  0);
        H5Idec_ref(dataset);
      }
      for (const hid_t id : {creation, space, old}) H5Idec_ref(id);
    }
    for (const hid_t id : {to, from, access}) H5Idec_ref(id);
    unpacked_chunks = 0;
    return chunks;
  }

  // Each of `tensors` holds its number, `size` times.
  void ExpectEachChunkUnpackedOnce(int steps, int tensors, int64_t size) {
    std::vector<Tensor> values;
    std::vector<KeyedView> views;
    values.reserve(tensors);
    for (int i = 0; i < tensors; ++i) {
      values.push_back(Tensor::Uninitialized({size}));
      std::fill(values[i].begin(), values[i].end(), static_cast<float>(i));
      views.push_back({std::to_string(i), values[i].view()});
    }
    const auto writer = Must(DumpWriter::Create(path_, {}));
    for (int step = 0; step < steps; ++step) Must(writer->Append({.step = step}, views));
    Must(writer->Close());
    const int chunks = PackInto(folder_ / "packed.h5");

    const auto reader = Must(DumpReader::Open(folder_ / "packed.h5"));
    for (int step = 0; step < steps; ++step) {
      const StepRecord record = Must(reader->Read(step));
      for (const KeyedView& each : views) {
        EXPECT_TRUE(Identical(record.tensors.at(each.key).view(), ToFloat32(each.value).view()));
      }
    }
    EXPECT_EQ(unpacked_chunks, chunks);
  }
};

TEST_F(PackedTest, EachChunkIsUnpackedOnce) { ExpectEachChunkUnpackedOnce(5, 20, 3000); }

TEST_F(PackedTest, AStepMayBeLargerThanTheFile) {
  ExpectEachChunkUnpackedOnce(1, 1, 250'000);
  EXPECT_LT(file_size(folder_ / "packed.h5"), 250'000 * sizeof(float));
}

}  // namespace
}  // namespace qparity::testing
