#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <cmath>
#include <filesystem>
#include <thread>

#include "qparity/core.h"
#include "qparity/kernels.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using testing::Must;

Tensor Noise(const Shape& shape, int64_t seed) {
  const RandomStream stream(seed, "noise");
  Tensor tensor(shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor[i] = stream.Uniform(i) - 0.25F;
  return tensor;
}

// Sums in float64, each with the worst error that float32 can make on it.
class Sums {
 public:
  explicit Sums(const Shape& shape) : sums_(ElementCount(shape)) {}

  void Add(int64_t index, double term) {
    Sum& sum = sums_[index];
    sum = {sum.value + term, sum.magnitude + std::abs(term), sum.terms + 1};
  }

  void Check(const Tensor& actual) const {
    for (int64_t i = 0; i < actual.size(); ++i) {
      const Sum& sum = sums_[i];
      ASSERT_NEAR(actual[i], sum.value, (sum.terms + 1) * 0x1p-24 * sum.magnitude) << "at " << i;
    }
  }

 private:
  struct Sum {
    double value, magnitude, terms;
  };
  std::vector<Sum> sums_;
};

void CheckConvolution(Kernels& kernels, const ConvGeometry& g, const Shape& xs, const Shape& ws) {
  Shape ys = {xs[0], ws[0]};
  for (const int axis : {0, 1}) {
    const int64_t span = g.dilation[axis] * (ws[2 + axis] - 1) + 1;
    ys.push_back((xs[2 + axis] + 2 * g.padding[axis] - span) / g.stride[axis] + 1);
  }
  SCOPED_TRACE(ShapeText(xs) + ShapeText(ws) + ShapeText(ys) +
               ShapeText({g.stride[0], g.stride[1], g.padding[0], g.padding[1], g.dilation[0],
                          g.dilation[1]}));
  const Tensor x = Noise(xs, 1), w = Noise(ws, 2), y = Noise(ys, 3);
  Sums x_sums(xs), w_sums(ws), y_sums(ys);
  const int64_t taps = w.size() / ws[0], height = xs[2], width = xs[3], kh = ws[2], kw = ws[3];
  for (int64_t yi = 0; yi < y.size(); ++yi) {
    const Shape at = Coordinates(ys, yi);
    const int64_t plane = at[0] * xs[1] + at[1] / (ws[0] / g.groups) * ws[1];
    const int64_t top = at[2] * g.stride[0] - g.padding[0];
    const int64_t left = at[3] * g.stride[1] - g.padding[1];
    for (int64_t tap = 0, wi = at[1] * taps; tap < taps; ++tap, ++wi) {
      const int64_t row = top + tap / kw % kh * g.dilation[0];
      const int64_t column = left + tap % kw * g.dilation[1];
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      const int64_t xi = ((plane + tap / kw / kh) * height + row) * width + column;
      y_sums.Add(yi, 1.0 * x[xi] * w[wi]);
      x_sums.Add(xi, 1.0 * y[yi] * w[wi]);
      w_sums.Add(wi, 1.0 * x[xi] * y[yi]);
    }
  }
  Tensor x_out(xs, NAN), w_out(ws, NAN), y_out(ys, NAN);
  kernels.Conv(g, x.view(), w.view(), y_out.view());
  y_sums.Check(y_out);
  kernels.ConvInput(g, y.view(), w.view(), x_out.view());
  x_sums.Check(x_out);
  kernels.ConvWeight(g, x.view(), y.view(), w_out.view());
  w_sums.Check(w_out);
}

class KernelsTest : public ::testing::TestWithParam<std::string> {
 protected:
  std::shared_ptr<Kernels> kernels_ = Must(MakeKernels(GetParam()));
};

TEST_P(KernelsTest, ConvolutionsOfRealNetsMatchFloat64) {
  CheckConvolution(*kernels_, {.padding = {2, 2}}, {2, 1, 12, 12}, {6, 1, 5, 5});
  CheckConvolution(*kernels_, {}, {2, 6, 8, 8}, {16, 6, 5, 5});
  CheckConvolution(*kernels_, {.stride = {2, 2}, .padding = {1, 1}}, {2, 16, 8, 8}, {16, 16, 3, 3});
  CheckConvolution(*kernels_, {.stride = {2, 2}}, {2, 16, 8, 8}, {32, 16, 1, 1});
  CheckConvolution(*kernels_, {.padding = {1, 1}, .groups = 24}, {2, 24, 7, 7}, {24, 1, 3, 3});
}

TEST_P(KernelsTest, ConvolutionsOfOddShapesMatchFloat64) {
  for (int seed = 0; seed < 150; ++seed) {
    const RandomStream stream(seed, "geometry");
    int64_t draws = 0;
    const auto up_to = [&](int64_t most) { return 1 + stream.Below(draws++, most); };
    const ConvGeometry g = {{up_to(3), up_to(3)},
                            {up_to(4) - 1, up_to(4) - 1},
                            {up_to(2), up_to(2)},
                            seed % 3 == 0 ? up_to(9) : 1};
    const int64_t most_channels = g.groups > 2 ? 2 : 10;
    const Shape w = {g.groups * up_to(most_channels), up_to(most_channels), up_to(3), up_to(3)};
    Shape x = {up_to(2), g.groups * w[1]};
    for (const int axis : {0, 1}) {
      const int64_t least = g.dilation[axis] * (w[2 + axis] - 1) - 2 * g.padding[axis];
      x.push_back(std::max<int64_t>(least, 0) + up_to(6));
    }
    CheckConvolution(*kernels_, g, x, w);
  }
}

TEST_P(KernelsTest, MatMulMatchesFloat64) {
  for (const Shape& sizes : {Shape{1, 1, 1}, {5, 7, 19}, {1, 9, 4}, {9, 1, 4}, {3, 4, 1}}) {
    const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    for (const int flags : {0, 1, 2, 3}) {
      const bool flip_a = (flags & 1) != 0, flip_b = (flags & 2) != 0;
      const Tensor a = Noise(flip_a ? Shape{2, k, m} : Shape{2, m, k}, 1);
      const Tensor b = Noise(flip_b ? Shape{2, n, k} : Shape{2, k, n}, 2);
      Tensor c({2, m, n}, NAN);
      kernels_->MatMul(a.view(), flip_a, b.view(), flip_b, c.view());
      Sums sums(c.shape());
      for (int64_t index = 0; index < c.size(); ++index) {
        const Shape at = Coordinates(c.shape(), index);
        for (int64_t i = 0; i < k; ++i) {
          sums.Add(index, 1.0 * a[at[0] * m * k + (flip_a ? i * m + at[1] : at[1] * k + i)] *
                              b[at[0] * k * n + (flip_b ? at[2] * k + i : i * n + at[2])]);
        }
      }
      sums.Check(c);
    }
  }
}

TEST_P(KernelsTest, SumsOverEverySetOfAxes) {
  const Tensor x = Noise({3, 1, 7, 41}, 1);
  for (int kept = 0; kept < 16; ++kept) {
    Shape shape = x.shape();
    for (int axis = 0; axis < 4; ++axis) shape[axis] = (kept >> axis & 1) != 0 ? shape[axis] : 1;
    Sums sums(shape);
    for (int64_t i = 0; i < x.size(); ++i) {
      const Shape at = Coordinates(x.shape(), i);
      int64_t index = 0;
      for (int axis = 0; axis < 4; ++axis) index = index * shape[axis] + at[axis] % shape[axis];
      sums.Add(index, x[i]);
    }
    while (!shape.empty() && shape[0] == 1) shape.erase(shape.begin());
    Tensor y(shape, NAN);
    kernels_->Sum(x.view(), y.view());
    sums.Check(y);
  }
}

TEST_P(KernelsTest, ErrorOfASumDoesNotGrowWithItsLength) {
  const Tensor x({200000, 2}, 0.1F);
  for (Tensor y : {Tensor(Shape{}), Tensor(Shape{2})}) {
    kernels_->Sum(x.view(), y.view());
    const double expected = 400000.0 * 0.1F / static_cast<double>(y.size());
    EXPECT_NEAR(y[0], expected, 20 * 0x1p-24 * expected);
  }
}

TEST_P(KernelsTest, StartsNoThreadUnlessAsked) {
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  std::thread([&] {
    const auto before = threads();
    const Tensor x = Noise({4, 16, 16, 16}, 1);
    Tensor y(x.shape());
    kernels_->Conv({.padding = {1, 1}}, x.view(), Noise({16, 16, 3, 3}, 2).view(), y.view());
    EXPECT_LE(threads(), before);
  }).join();
}

INSTANTIATE_TEST_SUITE_P(Backends, KernelsTest, ::testing::ValuesIn(KernelBackends()),
                         [](const auto& each) { return each.param; });

TEST(Kernels, FewChannelsMatchFloat64OnEveryTarget) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    const auto kernels = Must(MakeKernels("auto"));
    hwy::SetSupportedTargetsForTest(0);
    // No batch is a whole number of vectors, and the first has more positions than a block.
    CheckConvolution(*kernels, {.padding = {2, 2}}, {17, 1, 11, 11}, {6, 1, 5, 5});
    CheckConvolution(*kernels, {}, {21, 3, 4, 5}, {7, 3, 3, 2});
    CheckConvolution(*kernels, {{2, 3}, {1, 0}, {1, 2}}, {19, 2, 5, 9}, {4, 2, 3, 2});
    CheckConvolution(*kernels, {.padding = {0, 3}}, {18, 7, 1, 1}, {1, 7, 1, 1});
  }
}

TEST(Kernels, AutoHasLoopsOfItsOwnForFewChannels) {
  const Tensor x = Noise({16, 3, 8, 8}, 1), y = Noise({16, 4, 6, 6}, 2);
  std::vector<Tensor> weights;
  for (const char* backend : {"onednn", "auto"}) {
    Must(MakeKernels(backend))
        ->ConvWeight({}, x.view(), y.view(), weights.emplace_back(Shape{4, 3, 3, 3}).view());
  }
  EXPECT_FALSE(Identical(weights[0].view(), weights[1].view()));
}

TEST(Kernels, UnfoldSumsInAnotherOrder) {
  const Tensor x = Noise({2, 8, 8, 8}, 1), w = Noise({8, 8, 3, 3}, 2);
  std::vector<Tensor> convolved, multiplied;
  for (const char* backend : {"onednn", "unfold"}) {
    const auto kernels = Must(MakeKernels(backend));
    kernels->Conv({}, x.view(), w.view(), convolved.emplace_back(Shape{2, 8, 6, 6}).view());
    kernels->MatMul(x.view(), false, x.view(), true, multiplied.emplace_back(x.shape()).view());
  }
  EXPECT_FALSE(Identical(convolved[0].view(), convolved[1].view()));
  EXPECT_FALSE(Identical(multiplied[0].view(), multiplied[1].view()));
}

TEST(Kernels, SuggestsABackend) {
  EXPECT_THAT(testing::ErrorOf(MakeKernels("unfolt")), ::testing::HasSubstr("\"unfold\"?"));
}

}  // namespace
}  // namespace qparity
