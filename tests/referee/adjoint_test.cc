#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "compare/oracles/referee/ops.h"
#include "qparity/core.h"
#include "tests/referee/replayed_step.h"
#include "tests/support/finite_differences.h"

namespace qparity::testing {
namespace {

using referee::Array;

referee::Operands OperandsOf(const ReplayedStep& step, const Node& node) {
  const std::vector<std::string> keys = step.referee.Inputs(step.EntryOf(node.output()));
  referee::Operands operands;
  for (size_t i = 0; i < keys.size(); ++i) {
    (i < node.inputs.size() ? operands.inputs : operands.buffers)
        .emplace_back(step.record.tensors.at(keys[i]));
  }
  return operands;
}

void CheckAdjoints(const Node& node, referee::Operands operands) {
  Array dy(Must(referee::OutputShape(node, operands)));
  for (int64_t i = 0; i < dy.size(); ++i) dy[i] = RandomStream(1, "dy").Normal(i);
  const auto projected = [&] {
    const Array y = Must(referee::Forward(node, operands)).value;
    return std::inner_product(y.values.begin(), y.values.end(), dy.values.begin(), 0.0);
  };
  for (int port = 0; port < std::ssize(node.inputs); ++port) {
    if (!IsDifferentiable(node.op, port)) continue;
    const Array wanted = CentralDifferences(operands.inputs[port], projected);
    const Array found = Must(referee::Backward(node, operands, dy, port)).value;
    ASSERT_EQ(found.shape, wanted.shape);
    for (int64_t i = 0; i < found.size(); ++i) {
      // Rounding in float64, over the step of 1e-6, is about 1e-8 for sums of this size.
      ASSERT_NEAR(found[i], wanted[i], 2e-7) << node.name << ", port " << port << ", element " << i;
    }
  }
}

class AdjointTest : public ::testing::TestWithParam<OpCase> {};

TEST_P(AdjointTest, EachOpMatchesFiniteDifferences) {
  const ReplayedStep step(GetParam());
  for (const Node& node : step.graph.nodes) {
    if (!std::holds_alternative<ops::Quantize>(node.op))
      CheckAdjoints(node, OperandsOf(step, node));
  }
}

TEST_P(AdjointTest, AWholeReplayedStepMatchesFiniteDifferences) {
  const ReplayedStep step(GetParam());
  EXPECT_EQ(GradientErrors(step.graph, step.record), "");
}

INSTANTIATE_TEST_SUITE_P(OpCases, AdjointTest, ::testing::ValuesIn(OpCases()),
                         ::testing::PrintToStringParamName());

TEST(FiniteDifferencesTest, NoticeAGradientThatIsOffByAThousandth) {
  ReplayedStep step(FindCase("linear"));
  for (float& value : step.record.tensors.at("op/weight.grad")) value *= 1.001F;
  EXPECT_NE(GradientErrors(step.graph, step.record), "");
}

TEST(OpCasesTest, CoverEveryOpAndOptimizer) {
  std::set<std::string> op_types;
  std::set<size_t> optimizers;
  for (const OpCase& each : OpCases()) {
    for (const Node& node : each.net.Build().nodes) op_types.insert(OpType(node.op));
    optimizers.insert(each.optimizer.index());
  }
  for (const std::string& type : OpTypes()) {
    EXPECT_TRUE(op_types.contains(type)) << "add a case for " << type << " to op_cases.cc";
  }
  EXPECT_EQ(optimizers.size(), std::variant_size_v<Optimizer>);
}

}  // namespace
}  // namespace qparity::testing
