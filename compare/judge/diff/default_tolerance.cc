#include "compare/judge/diff/default_tolerance.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <string>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using Values = std::vector<double>;

constexpr double kFloat32 = 0x1p-23;
constexpr double kFloat16 = 0x1p-10;

// A sum that nearly cancels keeps the rounding error of its terms, so atol is a share of the size.
struct TypeTolerance {
  double rtol;
  double share;
  // For values so small that the type has no relative precision left.
  double floor = 0;
};

// Each rtol is that of torch.testing.assert_close, which people already know.
TypeTolerance ToleranceOfType(double epsilon) {
  if (epsilon < kFloat32) return {1e-7, 1e-7};
  if (epsilon == kFloat32) return {1.3e-6, 64 * kFloat32, std::numeric_limits<float>::min()};
  // Sums of these are mostly made in float32, and rounded once.
  if (epsilon <= kFloat16) return {1e-3, kFloat16, 0x1p-24};
  return {1.6e-2, 0x1p-7};
}

bool AllFloat32(const ExactTensor& tensor) {
  return absl::c_all_of(tensor.values, [](double x) {
    return !std::isfinite(x) ||
           (std::abs(x) <= std::numeric_limits<float>::max() && static_cast<float>(x) == x);
  });
}

// The largest finite magnitude, but for those that stand far apart from the rest: a mask of -1e9
// must not excuse what happens to the scores beside it.
double SizeOf(const Values& a, const Values& b) {
  constexpr size_t kSampleSize = 2048;
  constexpr double kGap = 256;
  const auto each_magnitude = [&](const auto& use) {
    for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
      const double x = std::max(std::abs(a[i]), std::abs(b[i]));
      if (x != 0 && std::isfinite(x)) use(x);
    }
  };
  size_t count = 0;
  each_magnitude([&](double /*x*/) { ++count; });
  if (count == 0) return 0;
  // Odd, so that it does not stay in one column.
  const size_t stride = count / kSampleSize | 1;
  Values sample;
  size_t seen = 0;
  each_magnitude([&](double x) {
    if (seen++ % stride == 0) sample.push_back(x);
  });
  // A mask counts once, however much it covers.
  absl::c_sort(sample);
  sample.erase(std::unique(sample.begin(), sample.end()), sample.end());
  size_t top = (sample.size() - 1) / 2;
  while (top + 1 < sample.size() && sample[top + 1] <= kGap * sample[top]) ++top;
  double size = 0;
  each_magnitude([&](double x) {
    if (x <= kGap * sample[top]) size = std::max(size, x);
  });
  return size;
}

// A bias before a norm, or that of attention's keys, has a gradient of zero. What a side stores for
// it is all rounding error, of sums as large as the weight's. Gives that error, or 0.
double NoiseOfCancelledBias(const NamedPair& pair, double share, DumpReader& first) {
  // A bias that has only ever been moved by noise.
  constexpr double kMostDrift = 1e-5;
  const std::string& key = pair.stored[0].key;
  const size_t bias = key.rfind("bias");
  if (bias == std::string::npos) return 0;
  double largest = 0;
  for (const ExactTensor& side : pair.tensors) {
    // Rounding seldom leaves nothing at all, and a gradient that is lost does.
    if (absl::c_all_of(side.values, [](double x) { return x == 0; })) return 0;
    for (const double x : side.values) largest = std::max(largest, std::abs(x));
  }
  for (const char* name : {"weight", "kernel"}) {
    const absl::StatusOr<Values> weight =
        first.ReadExact(pair.step, std::string(key).replace(bias, 4, name));
    // Without a weight that can be read, the bias keeps its own tolerance, which is tighter.
    if (!weight.ok()) continue;
    double noise = share * SizeOf(*weight, *weight);
    if (!absl::StrContains(key, "grad")) noise = std::min(noise, kMostDrift);
    if (largest <= noise) return 2 * noise;
  }
  return 0;
}

}  // namespace

ToleranceOverride ToleranceOf(const NamedPair& pair, const ToleranceOverride* given,
                              DumpReader& first) {
  const auto& [a, b] = pair.stored;
  constexpr auto kText = DumpReader::Stored::Kind::kText;
  if (a.kind == kText || b.kind == kText) return ToleranceOverride();
  if (given != nullptr) {
    ToleranceOverride tolerance = *given;
    // Integers may be bit patterns, of which a share means nothing.
    if (a.epsilon == 0 || b.epsilon == 0) tolerance.rtol = 0;
    return tolerance;
  }
  double epsilon = std::max(a.epsilon, b.epsilon);
  if (epsilon == 0) return ToleranceOverride();
  // Python's floats are float64, whatever they were computed in.
  if (epsilon < kFloat32 && absl::c_all_of(pair.tensors, AllFloat32)) epsilon = kFloat32;
  const TypeTolerance type = ToleranceOfType(epsilon);
  const double noise = NoiseOfCancelledBias(pair, type.share, first);
  const double own = type.share * SizeOf(pair.tensors[0].values, pair.tensors[1].values);
  return ToleranceOverride{.rtol = type.rtol, .atol = std::max({own, noise, type.floor})};
}

absl::StatusOr<std::vector<ToleranceOverride>> DefaultTolerances(const Both<DumpReader*>& readers,
                                                                 int64_t step) {
  QP_ASSIGN_OR_RETURN(const std::vector<DumpReader::Stored> first, readers[0]->List(step));
  QP_ASSIGN_OR_RETURN(const std::vector<DumpReader::Stored> second, readers[1]->List(step));
  std::map<std::string, const DumpReader::Stored*> by_key;
  for (const DumpReader::Stored& each : second) by_key[each.key] = &each;
  std::vector<ToleranceOverride> rules;
  for (const DumpReader::Stored& each : first) {
    const auto other = by_key.find(each.key);
    if (other == by_key.end()) continue;
    NamedPair pair = {step, {each, *other->second}};
    for (const int side : {0, 1}) {
      QP_ASSIGN_OR_RETURN(pair.tensors[side].values, readers[side]->ReadExact(step, each.key));
    }
    rules.push_back(ToleranceOf(pair, nullptr, *readers[0]));
    rules.back().pattern = std::string(BaseKey(each.key));
  }
  return rules;
}

}  // namespace qparity
