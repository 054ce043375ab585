// A short, repeatable run of each fuzz target, which needs neither Clang nor libFuzzer.
#include <gtest/gtest.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "tests/fuzz/target.h"

namespace qparity::fuzz {
namespace {

std::string Damaged(std::string input, const Target& target, std::mt19937& random) {
  for (auto changes = 1 + random() % 3; changes > 0 && !input.empty(); --changes) {
    if (target.mutate != nullptr && random() % 4 != 0) {
      input = target.mutate(input, random);
    } else {
      input[random() % input.size()] = static_cast<char>(random());
    }
  }
  return input;
}

class Reader : public ::testing::TestWithParam<std::pair<const std::string, int>> {};

TEST_P(Reader, TakesOrRefusesDamagedInput) {
  const auto& [name, trials] = GetParam();
  const Target& target = Targets().at(name);
  Inputs seeds = target.seeds();
  // Some come from a folder, in any order.
  std::sort(seeds.begin(), seeds.end());
  std::mt19937 random(1);
  int taken = 0;
  for (int trial = 0; trial < trials; ++trial) {
    const std::string input = Damaged(Pick(seeds, random), target, random);
    absl::Status status;
    ASSERT_NO_THROW(status = target.run(input)) << absl::CEscape(input);
    EXPECT_FALSE(absl::IsInternal(status)) << status << " for " << absl::CEscape(input);
    taken += status.ok() ? 1 : 0;
  }
  // Or the target would reach only the first checks, or none.
  EXPECT_GT(taken, trials / 50);
  EXPECT_LT(taken, trials);
}

INSTANTIATE_TEST_SUITE_P(Each, Reader,
                         ::testing::ValuesIn(std::map<std::string, int>{{"scenario", 300},
                                                                        {"idx", 500},
                                                                        {"npy", 500},
                                                                        {"npz", 300},
                                                                        {"safetensors", 1000},
                                                                        {"dump_index", 100},
                                                                        {"onnx", 1000},
                                                                        {"calls", 40},
                                                                        {"debugger", 60}}),
                         [](const auto& info) { return info.param.first; });

}  // namespace
}  // namespace qparity::fuzz
