#include <hdf5.h>

#include <limits>

#include "gmock/gmock.h"
#include "tests/dump/example_run.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsNan;

class ViewsTest : public DumpTest {
 protected:
  // As any program would, through HDF5's default driver, and after the file has moved.
  Tensor ReadView(const std::string& name) {
    const std::filesystem::path moved = folder_ / "moved.h5";
    if (std::filesystem::exists(path_)) std::filesystem::rename(path_, moved);
    const hid_t file = H5Fopen(moved.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
    const hid_t dataset = H5Dopen2(file, name.c_str(), H5P_DEFAULT);
    if (dataset < 0) throw std::runtime_error("no view " + name);
    const hid_t space = H5Dget_space(dataset);
    std::vector<hsize_t> sizes(H5Sget_simple_extent_ndims(space));
    H5Sget_simple_extent_dims(space, sizes.data(), nullptr);
    Tensor view(Shape(sizes.begin(), sizes.end()));
    EXPECT_GE(H5Dread(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, view.data()), 0);
    for (const hid_t id : {space, dataset, file}) H5Idec_ref(id);
    return view;
  }
};

class ViewsOfRun : public ViewsTest, public ::testing::WithParamInterface<int> {};
// A run of more than 1,024 steps has its views in segments.
INSTANTIATE_TEST_SUITE_P(Steps, ViewsOfRun, ::testing::Values(150, 1024, 2049));

TEST_P(ViewsOfRun, EachRowIsItsStepsTensorOrNan) {
  const int steps = GetParam();
  Must(WriteExample(path_, steps));
  const Tensor numbers = ReadView("@steps");
  // These vary only in their first axis, so a row begins with its step's values.
  for (const char* key :
       {"fc1.input_quant/scale", "data/x", "fc1/weight.grad", "fc1/weight@before"}) {
    const Tensor view = ReadView(key);
    ASSERT_EQ(view.shape()[0], steps);
    const int64_t width = view.size() / steps;
    Tensor expected(view.shape(), std::numeric_limits<float>::quiet_NaN());
    for (int row = 0; row < steps; ++row) {
      const StepRecord record = ExampleStep(row);
      ASSERT_EQ(numbers[row], record.context.step);
      if (const Tensor* tensor = record.Find(key)) {
        std::copy(tensor->begin(), tensor->end(), expected.begin() + row * width);
      }
    }
    EXPECT_TRUE(Identical(view.view(), expected.view())) << key;
  }
  EXPECT_EQ(ReadView("couche é/vide").shape(), (Shape{steps, 0, 3}));
}

TEST_F(ViewsTest, RanksAndInnerAxesMayChange) {
  const auto writer = Must(DumpWriter::Create(path_, {}));
  int64_t step = 0;
  for (const Tensor& tensor : {Tensor::Scalar(1), Tensor({2, 1}, {2, 3}), Tensor({2}, {4, 5})}) {
    Must(writer->Append({.step = step++}, {{"k@bound", tensor.view()}}));
  }
  Must(writer->Close());
  const Tensor view = ReadView("k@bound");
  EXPECT_EQ(view.shape(), (Shape{3, 2, 2}));
  EXPECT_THAT(std::vector(view.begin(), view.end()), ElementsAre(1, IsNan(), IsNan(), IsNan(),  //
                                                                 2, IsNan(), 3, IsNan(),        //
                                                                 4, 5, IsNan(), IsNan()));
}

TEST_F(ViewsTest, KeysThatCannotBePathsAreEscaped) {
  const std::vector<std::pair<std::string, std::string>> paths = {
      {"a", "@escaped/a"},
      {"a/b", "a/b"},
      {"x/y", "x/y"},
      {"x//y", "@escaped/x%2F%2Fy"},
      {"/x/y", "@escaped/%2Fx%2Fy"},
      {"x/./y", "@escaped/x%2F.%2Fy"},
      {".", "@escaped/%2E"},
      {"@steps", "@escaped/@steps"},
      {"@journal/%", "@escaped/@journal%2F%25"},
      {{"n\0l", 3}, "@escaped/n%00l"},
      {std::string(4096, 'w'), std::string(4096, 'w')},
      {"100%/层", "100%/层"}};
  std::vector<float> values(paths.size());
  std::vector<KeyedView> tensors;
  for (size_t i = 0; i < paths.size(); ++i) {
    values[i] = static_cast<float>(i);
    tensors.push_back({paths[i].first, {&values[i], {}}});
  }
  const auto writer = Must(DumpWriter::Create(path_, {}));
  Must(writer->Append({}, tensors));
  Must(writer->Close());
  for (size_t i = 0; i < paths.size(); ++i) EXPECT_EQ(ReadView(paths[i].second)[0], values[i]);
}

TEST_F(ViewsTest, AViewSpansTheJournalsParts) {
  const auto writer = Must(DumpWriter::Create(path_, {}));
  const Tensor bulk({3'000'000});
  for (int step = 0; step < 5; ++step) {
    const Tensor scale = Tensor::Scalar(static_cast<float>(step));
    Must(writer->Append({.step = step}, {{"bulk", bulk.view()}, {"scale", scale.view()}}));
  }
  Must(writer->Close());
  const Tensor view = ReadView("scale");
  EXPECT_THAT(std::vector(view.begin(), view.end()), ElementsAre(0, 1, 2, 3, 4));
}

}  // namespace
}  // namespace qparity::testing
