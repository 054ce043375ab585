// The bounds must hold for float32 programs written in several ways, and still show small faults.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "compare/oracles/referee/ops.h"
#include "compare/oracles/referee/update.h"
#include "qparity/core.h"
#include "tests/referee/replayed_step.h"
#include "tests/support/within_bound.h"

namespace qparity::testing {
namespace {

using referee::Array;
using referee::Expected;
using Floats = std::vector<float>;

// Numbers around `mean`. A spread of 0 makes them constant.
struct Draw {
  float mean;
  float spread;

  Floats operator()(int64_t count, const char* name, int seed = 0) const {
    const RandomStream stream(seed, name);
    const float center = mean * (1 + stream.Uniform(-1));
    Floats values(count, center);
    for (int64_t i = 0; spread > 0 && i < count; ++i) values[i] += spread * stream.Normal(i);
    return values;
  }
};
constexpr Draw kNormal = {0, 1};
constexpr std::array<Draw, 6> kDraws = {
    {kNormal, {0.1F, 0}, {1000, 0}, {1000, 0.1F}, {0, 30}, {0, 1e-21F}}};

Floats Each(size_t count, const std::function<float(size_t)>& formula) {
  Floats values(count);
  for (size_t i = 0; i < count; ++i) values[i] = formula(i);
  return values;
}

Array Of(const Shape& shape, const Floats& values) { return Array(Tensor(shape, values)); }

Node NodeOf(const Op& op) { return {.name = "op", .op = op, .data_inputs = 1}; }

// The largest share of the bound between a result and the referee, or between two results.
double WorstShare(const std::vector<Floats>& results, const Expected& expected) {
  double worst = 0;
  for (int64_t i = 0; i < expected.value.size(); ++i) {
    for (const Floats& a : results) {
      worst = std::max(worst, ShareOfBound(a[i], expected, i));
      for (const Floats& b : results) {
        worst = std::max(worst, ShareOfBound(a[i], b[i], expected.bound[i]));
      }
    }
  }
  return worst;
}

float InLanes(const Floats& terms, size_t lanes) {
  Floats sums(lanes);
  for (size_t i = 0; i < terms.size(); ++i) sums[i % lanes] += terms[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

float Pairwise(const float* terms, size_t count) {
  if (count == 1) return *terms;
  return Pairwise(terms, count / 2) + Pairwise(terms + count / 2, count - count / 2);
}

std::vector<Floats> DotProducts(const Floats& a, const Floats& b) {
  Floats terms(a.size());
  float fused = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    terms[i] = a[i] * b[i];
    fused = std::fma(a[i], b[i], fused);
  }
  return {{fused},
          {InLanes(terms, 1)},
          {InLanes(terms, 8)},
          {Pairwise(terms.data(), terms.size())},
          {std::accumulate(terms.rbegin(), terms.rend(), 0.0F)}};
}

TEST(SumBoundTest, HoldsInEveryOrder) {
  const Node node = NodeOf(ops::Linear{1, false});
  for (const int64_t n : {1, 2, 3, 4, 5, 9, 16, 25, 256, 4096, 65536}) {
    for (const Draw& draw : kDraws) {
      for (int seed = 0; seed < std::min<int64_t>(200, 1 + 20000 / n); ++seed) {
        const Floats x = draw(n, "x", seed);
        const Floats w = draw(n, "w", seed);
        const Expected y = Must(referee::Forward(node, {{Of({n}, x), Of({1, n}, w)}}));
        ASSERT_LE(WorstShare(DotProducts(x, w), y), 1) << n << " terms around " << draw.mean;
      }
    }
  }
}

TEST(SumBoundTest, HoldsWhereConstantRunsCancel) {
  constexpr int64_t kRun = 32768;
  Floats dy(2 * kRun, 0.1F);
  std::fill_n(dy.begin(), kRun / 2, -0.3F);
  const Floats x(dy.size(), 1);
  const Shape shape = {4, 1, 1, kRun / 2};
  const Node node = NodeOf(ops::Conv2d{.out_channels = 1, .kernel = {1, 1}});
  const referee::Operands operands{{Of(shape, x), Array(Shape{1, 1, 1, 1}), Array(Shape{1})}};
  for (const int port : {1, 2}) {
    const Expected sum = Must(referee::Backward(node, operands, Of(shape, dy), port));
    EXPECT_LE(WorstShare(DotProducts(x, dy), sum), 1);
  }
}

TEST(SumBoundTest, ShowsWeightsThatAreOffByATenThousandth) {
  for (const int64_t n : {9, 25, 400, 1152}) {
    const Node node = NodeOf(ops::Linear{16, false});
    referee::Operands operands{
        {Of({32, n}, kNormal(32 * n, "x")), Of({16, n}, kNormal(16 * n, "w"))}};
    const Expected right = Must(referee::Forward(node, operands));
    for (double& weight : operands.inputs[1].values) weight *= 1 + 1e-4;
    EXPECT_GT(ShareOfBound(ToFloat32(Must(referee::Forward(node, operands)).value), right), 1) << n;
  }
}

// A normalization of one group in float32, with a weight of 1.5 and a bias of 0.25.
struct Float32Norm {
  Float32Norm(const Floats& x, const Floats& dy, size_t lanes, bool mechanical, float eps = 1e-5F) {
    const auto n = static_cast<float>(x.size());
    const auto sum = [&](const std::function<float(size_t)>& term) {
      return InLanes(Each(x.size(), term), lanes);
    };
    const float mean = sum([&](size_t i) { return x[i]; }) / n;
    const Floats d = Each(x.size(), [&](size_t i) { return x[i] - mean; });
    const float gain = 1 / std::sqrt(sum([&](size_t i) { return d[i] * d[i]; }) / n + eps);
    const float plain = sum([&](size_t i) { return 1.5F * dy[i]; });
    const float moment = sum([&](size_t i) { return 1.5F * dy[i] * d[i]; });
    dweight = {sum([&](size_t i) { return dy[i] * (d[i] * gain); })};
    if (mechanical) {
      y = Each(x.size(), [&](size_t i) { return d[i] * gain * 1.5F + 0.25F; });
      const float dvariance = -0.5F * gain * gain * gain * moment / n;
      dx = Each(x.size(), [&](size_t i) { return 1.5F * dy[i] * gain + 2 * d[i] * dvariance; });
      const float dmean = InLanes(dx, lanes) / n;
      for (float& value : dx) value -= dmean;
    } else {
      const float a = gain * 1.5F;
      y = Each(x.size(), [&](size_t i) { return x[i] * a + (0.25F - mean * a); });
      dx = Each(x.size(), [&](size_t i) {
        return gain * (1.5F * dy[i] - plain / n - d[i] * gain * (moment * gain / n));
      });
    }
  }

  Floats y;
  Floats dx;
  Floats dweight;
};

referee::Operands BatchNormOperands(const Floats& x) {
  return {{Of({std::ssize(x), 1}, x), Of({1}, {1.5}), Of({1}, {0.25})},
          {Of({1}, {0}), Of({1}, {1})}};
}

TEST(NormalizationBoundTest, HoldsForClosedAndMechanicalForms) {
  const Node node = NodeOf(ops::BatchNorm{});
  for (const int64_t n : {1, 2, 3, 32, 4096}) {
    for (const Draw& draw : kDraws) {
      for (int seed = 0; seed < (n < 100 ? 40 : 2); ++seed) {
        SCOPED_TRACE(absl::StrCat(n, " values of ", draw.mean, " +- ", draw.spread));
        const Floats x = draw(n, "x", seed);
        const Floats dy = kDraws[seed % 2](n, "dy", seed);
        const Float32Norm a(x, dy, 1, true);
        const Float32Norm b(x, dy, 8, false);
        const referee::Operands operands = BatchNormOperands(x);
        const auto gradient = [&](int port) {
          return Must(referee::Backward(node, operands, Of({n, 1}, dy), port));
        };
        ASSERT_LE(WorstShare({a.y, b.y}, Must(referee::Forward(node, operands))), 1);
        ASSERT_LE(WorstShare({a.dx, b.dx}, gradient(0)), 1);
        ASSERT_LE(WorstShare({a.dweight, b.dweight}, gradient(1)), 1);
      }
    }
  }
}

TEST(NormalizationBoundTest, ShowsAWrongEps) {
  const auto share = [](int64_t n, float eps) {
    const Floats x = kNormal(n, "x");
    const Expected y = Must(referee::Forward(NodeOf(ops::BatchNorm{}), BatchNormOperands(x)));
    return WorstShare({Float32Norm(x, x, 8, true, eps).y}, y);
  };
  EXPECT_GT(share(32, 1e-6F), 1);
  EXPECT_GT(share(2048, 1e-4F), 1);
  EXPECT_GT(share(16384, 1e-3F), 1);
}

struct Activation {
  Op op;
  std::function<float(float)> value;
  std::function<float(float)> slope;
};

std::vector<Activation> Activations() {
  const auto sigmoid = [](float x) { return 1 / (1 + std::exp(-x)); };
  const auto tanh = [](float x) { return std::tanh(x); };
  const auto cdf = [](float x) { return 0.5F * (1 + std::erf(x * 0.70710678F)); };
  const auto t = [](float x) { return std::tanh(0.79788456F * x * (1 + 0.044715F * x * x)); };
  return {
      {ops::Sigmoid{}, sigmoid, [=](float x) { return sigmoid(x) * (1 - sigmoid(x)); }},
      {ops::Tanh{}, tanh, [=](float x) { return 1 - tanh(x) * tanh(x); }},
      {ops::Gelu{}, [=](float x) { return x * cdf(x); },
       [=](float x) { return cdf(x) + x * 0.39894228F * std::exp(-0.5F * x * x); }},
      {ops::Gelu{true}, [=](float x) { return 0.5F * x * (1 + t(x)); },
       [=](float x) {
         const float inner = 0.79788456F * (1 + 0.134145F * x * x);
         return 0.5F * (1 + t(x)) + 0.5F * x * (1 - t(x) * t(x)) * inner;
       }},
      {ops::HardSwish{}, [](float x) { return x * std::clamp(x + 3, 0.0F, 6.0F) * (1 / 6.0F); },
       [](float x) { return x <= -3  ? 0
                            : x >= 3 ? 1
                                     : (2 * x + 3) / 6; }},
  };
}

TEST(ActivationBoundTest, HoldsFromSubnormalsToTheTailsAndShowsATenThousandth) {
  Floats x = {0, NAN};
  for (double size = 1e-44; size < 1e6; size *= size < 0.01 ? 1.5 : 1.004) {
    x.insert(x.end(), {static_cast<float>(size), static_cast<float>(-size)});
  }
  const Shape shape = {std::ssize(x)};
  for (const Activation& each : Activations()) {
    const Node node = NodeOf(each.op);
    const referee::Operands operands{{Of(shape, x)}};
    const Expected y = Must(referee::Forward(node, operands));
    const Expected dx = Must(referee::Backward(node, operands, Array(shape, 1), 0));
    const auto share = [&](const std::function<float(float)>& f, float gain, const Expected& e) {
      return WorstShare({Each(x.size(), [&](size_t i) { return gain * f(x[i]); })}, e);
    };
    EXPECT_LE(share(each.value, 1, y), 1) << OpType(each.op);
    EXPECT_LE(share(each.slope, 1, dx), 1) << OpType(each.op);
    EXPECT_GT(share(each.value, 1.0001F, y), 10) << OpType(each.op);
    EXPECT_GT(share(each.slope, 1.0001F, dx), 10) << OpType(each.op);
  }
}

TEST(CrossEntropyBoundTest, HoldsForBothFormsOfLogSumExp) {
  const Node node{.name = "op", .op = ops::CrossEntropy{}, .data_inputs = 2};
  for (const Draw& draw : kDraws) {
    for (int seed = 0; seed < 100; ++seed) {
      const Floats x = draw(10, "x", seed);
      const float max = *std::max_element(x.begin(), x.end());
      const Floats e = Each(10, [&](size_t i) { return std::exp(x[i] - max); });
      const float sum = InLanes(e, 1);
      const float log_sum = max + std::log(sum);
      Floats divided = Each(10, [&](size_t i) { return e[i] / sum; });
      Floats shifted = Each(10, [&](size_t i) { return std::exp(x[i] - log_sum); });
      divided[0] -= 1;
      shifted[0] -= 1;
      const referee::Operands operands{{Of({10}, x), Array(Shape{})}};
      ASSERT_LE(WorstShare({{log_sum - x[0]}, {std::log(sum) - (x[0] - max)}},
                           Must(referee::Forward(node, operands))),
                1);
      ASSERT_LE(WorstShare({divided, shifted},
                           Must(referee::Backward(node, operands, Array(Shape{}, 1), 0))),
                1);
    }
  }
}

TEST(OptimizerBoundTest, HoldsForSgdAndShowsAWeightDecayOfATenThousandth) {
  const Floats w = kNormal(1000, "w");
  const Floats g = kNormal(1000, "g");
  const auto updated = [&](float decay) {
    return Each(1000, [&](size_t i) { return w[i] - 0.01F * (g[i] + decay * w[i]); });
  };
  const Expected decayed =
      Must(referee::UpdateParameter(Sgd{.weight_decay = 1e-4}, {Of({1000}, w), Of({1000}, g)}));
  EXPECT_LE(WorstShare({updated(1e-4F)}, decayed), 1);
  EXPECT_GT(WorstShare({updated(0)}, decayed), 1);
}

TEST(OptimizerBoundTest, HoldsForAdamAndShowsAStepThatIsOneOff) {
  for (const Draw& draw : kDraws) {
    const Floats w = kNormal(1000, "w");
    const Floats g = draw(1000, "g");
    const Floats m = draw(1000, "m");
    const auto each = [](const std::function<float(size_t)>& f) { return Each(1000, f); };
    const Floats v = each([&](size_t i) { return m[i] * m[i]; });
    const referee::UpdateOperands operands{
        Of({1000}, w), Of({1000}, g), {Array(Shape{}, 3), Of({1000}, m), Of({1000}, v)}};
    EXPECT_LE(WorstShare({each([&](size_t i) { return 0.9F * m[i] + 0.1F * g[i]; }),
                          each([&](size_t i) { return m[i] + 0.1F * (g[i] - m[i]); })},
                         Must(referee::UpdateSlot(Adam{}, operands, 1))),
              1);
    EXPECT_LE(WorstShare({each([&](size_t i) { return 0.999F * v[i] + 0.001F * g[i] * g[i]; })},
                         Must(referee::UpdateSlot(Adam{}, operands, 2))),
              1);
    const auto updated = [&](int step) {
      const auto rate = static_cast<float>(0.001 / (1 - std::pow(0.9, step)));
      const auto root = static_cast<float>(std::sqrt(1 - std::pow(0.999, step)));
      return each(
          [&](size_t i) { return w[i] - rate * (m[i] / (std::sqrt(v[i]) / root + 1e-8F)); });
    };
    const Expected parameter = Must(referee::UpdateParameter(Adam{}, operands));
    EXPECT_LE(WorstShare({updated(3)}, parameter), 1);
    // Gradients far below Adam's eps move nothing, in any step.
    EXPECT_EQ(WorstShare({updated(4)}, parameter) > 1, std::abs(m[0]) > 1e-8);
  }
}

}  // namespace
}  // namespace qparity::testing
