#include <gmock/gmock.h>

#include "compare/judge/pair/engine_pair.h"
#include "qparity/core.h"
#include "qparity/eager.h"
#include "qparity/gtest.h"
#include "tests/support/status.h"

namespace qparity::eager {
namespace {

using ::testing::ElementsAre;
using testing::ErrorOf;
using ::testing::HasSubstr;
using testing::Must;
using Inputs = std::vector<Variable>;

Tensor Noise(const Shape& shape, const char* name = "x") {
  Tensor tensor(shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor[i] = RandomStream(0, name).Normal(i);
  return tensor;
}

struct Net : nn::Module {
  using Module::Module;
  QuantizerPtr moving = Must(MakeQuantizer({"paddle.moving_average_abs_max"}));
  nn::QuantizedLinear cell{*this, "cell", {.out_features = 4}, {.input = moving, .weight = moving}};
  nn::BatchNorm norm{*this, "norm", {.eps = 1e-3}};
  nn::BatchNorm frozen{*this, "frozen"};
  nn::Dropout drop{*this, "drop", {.rate = 0.25}};
  Variable gain = Variable::Parameter(runtime(), Noise({4}, "gain"), "gain");
  Variable table = Variable::Parameter(runtime(), Noise({4, 4}, "table"), "table");

  Results operator()(const Inputs& in) {
    Variable x = in[0];
    for (int turn = 0; turn < 2; ++turn) x = Tanh(cell(x)) + x;
    x = Linear(Linear(drop(frozen(norm(x))) * gain, table), table);
    return {x, CrossEntropy(x, in[1])};
  }
};

class TraceTest : public ::testing::Test {
 protected:
  absl::StatusOr<Model> TraceOf(const ForwardPass& forward) {
    return Trace(net_, {{"x", {kBatch, 4}}, {"y", {kBatch}}}, forward);
  }
  std::string Refusal(const std::function<Variable(const Variable&)>& forward) {
    return ErrorOf(TraceOf([&](const Inputs& in) { return Results{forward(in[0])}; }));
  }
  Results RunEagerly(int64_t step) {
    runtime_.BeginStep(step);
    return net_({Variable::Constant(runtime_, batch_["data/x"]),
                 Variable::Constant(runtime_, batch_["data/y"])});
  }

  Runtime runtime_{/*seed=*/3, Must(MakeKernels("plain"))};
  Net net_{runtime_};
  TensorMap batch_ = {{"data/x", Noise({5, 4})}, {"data/y", Tensor({5}, {0, 1, 2, 3, 0})}};
};

TEST_F(TraceTest, TheModelGivesTheBitsOfTheCodeAndRunsOnTheStaticEngine) {
  int calls = 0;
  Must(net_.cell.AddHook(When::kPre, "half", Must(MakeHook("scale", {{"factor", 0.5}}))));
  Must(net_.cell.AddHook(When::kPost, "count", ObservingHook([&](const HookCall&) { ++calls; })));
  net_.frozen.Eval();
  RunEagerly(0);
  const Graph graph = Must(BuildGraph(Must(TraceOf(std::ref(net_)))));
  EXPECT_EQ(calls, 2);
  EXPECT_EQ(net_.frozen.mode(), Mode::kEval);

  const Both<Side> sides = MakeSides({Recipe{.settings = {"plain"}}, Recipe{.compiled = true}});
  const auto step_at = [&](int64_t step) {
    return Step{{step, step == 2 ? Mode::kEval : Mode::kTrain, 3}, batch_};
  };
  const StepRecord record = Must(RecordStep(*Must(sides[0].make(graph, 3)), step_at(1)));
  const Results results = RunEagerly(1);
  Must(results.loss->Backward());
  EXPECT_TRUE(Identical(Must(results.output.Read()).view(), record.Find(graph.output)->view()));
  EXPECT_TRUE(
      Identical(Must(net_.table.Gradient()).view(), record.Find("linear/weight.grad")->view()));
  EXPECT_TRUE(Identical(Must(net_.cell.Parameters()[0].Gradient()).view(),
                        record.Find("cell/weight.grad")->view()));
  EXPECT_THAT(Compare(graph, sides, {3, step_at}), Agrees());
}

TEST_F(TraceTest, OnlyALayerThatDoesNotFollowTheModeIsPinned) {
  net_.frozen.Eval();
  const Graph graph = Must(BuildGraph(Must(TraceOf([&](const Inputs& in) {
    return Results{Dropout(Dropout(net_(in).output, net_.mode()), Mode::kTrain)};
  }))));
  EXPECT_EQ(graph.FindNode("norm")->mode, std::nullopt);
  EXPECT_EQ(graph.FindNode("frozen")->mode, Mode::kEval);
  EXPECT_EQ(graph.FindNode("dropout")->mode, std::nullopt);
  EXPECT_EQ(graph.FindNode("dropout#2")->mode, Mode::kTrain);
}

TEST_F(TraceTest, ControlFlowOnDataIsRefusedEvenIfTheErrorIsIgnored) {
  EXPECT_THAT(Refusal([](const Variable& x) {
                return MeanSquaredError(x, x).ReadScalar().value_or(0) > 1 ? Relu(x) : Tanh(x);
              }),
              HasSubstr("reads mean_squared_error/output, so what it does may depend on data"));
  EXPECT_THAT(Refusal([&](const Variable& x) { return net_.gain.Read().ok() ? Relu(x) : Tanh(x); }),
              HasSubstr("reads gain"));
  EXPECT_TRUE(net_.gain.Read().ok());
}

TEST_F(TraceTest, NothingElseIsBakedIn) {
  EXPECT_THAT(Refusal([](const Variable& x) {
                return Reshape(x, {x.shape()[0], 2, 2});
              }),
              HasSubstr("at layer reshape with another batch size"));
  EXPECT_THAT(
      Refusal([&](const Variable& x) { return net_.mode() == Mode::kTrain ? Relu(x) : Tanh(x); }),
      HasSubstr("between training and eval"));
  float count = 0;
  EXPECT_THAT(Refusal([&](const Variable& x) {
                return x * Variable::Constant(runtime_, Tensor::Scalar(++count));
              }),
              HasSubstr("at layer constant on its next call"));
  std::optional<Variable> kept;
  EXPECT_THAT(Refusal([&](const Variable& x) { return *(kept = Tanh(x + kept.value_or(x))); }),
              HasSubstr("was kept from a traced pass"));
  const Variable stale = Tanh(net_.gain);
  EXPECT_THAT(Refusal([&](const Variable& x) { return x * stale; }), HasSubstr("before the trace"));
  EXPECT_THAT(Refusal([&](const Variable& x) { return Linear(x, Tanh(net_.table)); }),
              HasSubstr("takes the computed tanh/output"));
  EXPECT_THAT(Refusal([&](const Variable& x) {
                const NoGradients detached(runtime_);
                return Relu(x);
              }),
              HasSubstr("under NoGradients"));
}

TEST_F(TraceTest, AnEagerLayersHooksRunInOrderAroundItsQuantizersUntilRemoved) {
  std::vector<std::string> ran;
  const HookPtr note = ObservingHook([&](const HookCall& call) {
    ran.emplace_back(call.name);
    if (call.name == "cell.pre.b") {
      EXPECT_TRUE(Identical(call.x, batch_["data/x"].view()));
    }
  });
  Must(net_.cell.AddHook(When::kPost, "a", note));
  const HookHandle handle = Must(net_.cell.AddHook(When::kPre, "b", note));
  Must(net_.cell.AddHook(When::kPre, "a", note));
  EXPECT_FALSE(net_.cell.AddHook(When::kPre, "a", note).ok());
  const Variable x = Variable::Constant(runtime_, batch_["data/x"]);
  net_.cell(x);
  EXPECT_THAT(std::exchange(ran, {}), ElementsAre("cell.pre.b", "cell.pre.a", "cell.post.a"));
  Must(net_.cell.RemoveHook(handle));
  EXPECT_FALSE(net_.cell.RemoveHook(handle).ok());
  runtime_.BeginStep(1);
  net_.cell(x);
  EXPECT_THAT(ran, ElementsAre("cell.pre.a", "cell.post.a"));
}

}  // namespace
}  // namespace qparity::eager
