#include <gmock/gmock.h>

#include <cmath>

#include "qparity/eager.h"
#include "tests/support/status.h"

namespace qparity::eager {
namespace {

using ::testing::ElementsAre;
using testing::ErrorOf;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using testing::Must;
using ::testing::Pointwise;
using Floats = std::vector<float>;

Floats Values(const absl::StatusOr<Tensor>& read) {
  const Tensor tensor = Must(read);
  return {tensor.begin(), tensor.end()};
}

class LibraryTest : public ::testing::Test {
 protected:
  Variable Data(const Shape& shape, const Floats& values) {
    return Variable::Constant(runtime_, Tensor(shape, values));
  }
  Variable Scalar(float value, const std::string& name = "w") {
    return Variable::Parameter(runtime_, Tensor::Scalar(value), name);
  }

  Runtime runtime_;
};

TEST_F(LibraryTest, DifferentiatesALoopThatDependsOnData) {
  const Variable w = Scalar(2);
  Variable power = w;
  while (Must(power.ReadScalar()) < 30) power = power * w;
  Must(power.Backward());
  EXPECT_THAT(Values(w.Gradient()), ElementsAre(5 * 16));
}

TEST_F(LibraryTest, GradientsAddUpUntilCleared) {
  Variable w = Scalar(2);
  EXPECT_THAT(ErrorOf(w.Gradient()), HasSubstr("w has no gradient"));
  Must((w * 3.0).Backward());
  Must((w + w).Backward());
  EXPECT_THAT(Values(w.Gradient()), ElementsAre(5));
  w.ClearGradient();
  EXPECT_FALSE(w.Gradient().ok());
}

TEST_F(LibraryTest, RefusesABackwardPassThatCannotBeRight) {
  const Variable w = Scalar(2);
  const Variable square = w * w;
  Must(square.Backward());
  EXPECT_THAT(ErrorOf((square + w).Backward()), HasSubstr("gone through multiply already"));
  EXPECT_THAT(Values(w.Gradient()), ElementsAre(4));
  EXPECT_THAT(ErrorOf(square.Gradient()), HasSubstr("keeps no gradient"));
  EXPECT_THAT(ErrorOf((w * Data({2}, {1, 2})).Backward()), HasSubstr("one number"));
  const NoGradients no_gradients(runtime_);
  EXPECT_THAT(ErrorOf((w * w).Backward()), HasSubstr("takes no gradient"));
}

TEST_F(LibraryTest, TheOptimizerCannotChangeWhatWasSaved) {
  const Variable w = Scalar(2);
  const Variable early = w * w;
  Must((w * 1.0).Backward());
  Must(Optimizer(Sgd{.learning_rate = 1}).Step({w}));
  EXPECT_THAT(Values(w.Read()), ElementsAre(1));
  Must(early.Backward());
  EXPECT_THAT(Values(w.Gradient()), ElementsAre(4));
}

TEST_F(LibraryTest, TheFirstErrorComesOutAtTheEnd) {
  const Variable bad = Data({2}, {1, 2}) + Data({3}, {1, 2, 3});
  EXPECT_THAT(ErrorOf(Linear(Relu(bad), Data({1, 2}, {1, 2})).Backward()),
              HasSubstr("layer add: the shapes [2] and [3] do not broadcast"));
  EXPECT_THAT(ErrorOf(Relu(Variable()).Read()), HasSubstr("before it was given a value"));
  EXPECT_THAT(ErrorOf(Conv2d(Scalar(1), Scalar(1)).Read()), HasSubstr("weight with 4 axes"));
  EXPECT_THAT(ErrorOf(Linear(Data({2}, {1, 2}), Data({1, 1}, {1})).Read()),
              HasSubstr("needs a weight of [1, 2]"));
  Runtime other;
  EXPECT_THAT(ErrorOf((Scalar(1) + Variable::Constant(other, Tensor::Scalar(1))).Read()),
              HasSubstr("another Runtime"));
}

TEST_F(LibraryTest, DropsALongHistory) {
  Variable x = Scalar(1);
  for (int i = 0; i < 100000; ++i) x = Identity(x);
  EXPECT_THAT(Values(x.Read()), ElementsAre(1));
}

TEST_F(LibraryTest, FunctionsTakeAttributesFromTheirOperands) {
  const Variable x = Data({1, 1, 2, 2}, {1, 2, 3, 4});
  const Variable w = Data({1, 1, 1, 2}, {1, 10});
  EXPECT_THAT(Values(Conv2d(x, w, Data({1}, {100})).Read()), ElementsAre(121, 143));
  EXPECT_THAT(Values(ConvTranspose2d(x, w).Read()), ElementsAre(1, 12, 20, 3, 34, 40));
  const Variable table = Reshape(x, {2, 2});
  EXPECT_THAT(Values(Embedding(Data({1}, {1}), table).Read()), ElementsAre(3, 4));
  EXPECT_THAT(Values(MatMul(table, Transpose(Parameter(table), {1, 0})).Read()),
              ElementsAre(5, 11, 11, 25));
}

TEST_F(LibraryTest, SgdHasMomentumAndDecay) {
  const Variable w = Scalar(4);
  Optimizer sgd(Sgd{.learning_rate = 0.25, .momentum = 0.5, .weight_decay = 0.5});
  for (const float expected : {3.25F, 2.21875F}) {
    Must((w * 1.0).Backward());
    Must(sgd.Step({w}));
    EXPECT_THAT(Values(w.Read()), ElementsAre(expected));
  }
  EXPECT_THAT(ErrorOf(sgd.Step({w})), HasSubstr("call Backward before Step"));
  const Variable twin = Scalar(1);
  Must((w * twin).Backward());
  EXPECT_THAT(ErrorOf(sgd.Step({w, twin})), HasSubstr("two parameters are named \"w\""));
}

TEST_F(LibraryTest, AdamMatchesFloat64) {
  const Variable w = Scalar(1);
  Optimizer adam(Adam{.learning_rate = 0.1, .eps = 0.01, .weight_decay = 0.5});
  double expected = 1, mean = 0, square = 0;
  for (int step = 1; step <= 5; ++step) {
    Must((w * w).Backward());
    Must(adam.Step({w}));
    const double g = 2.5 * expected;
    mean = 0.9 * mean + 0.1 * g;
    square = 0.999 * square + 0.001 * g * g;
    expected -= 0.1 * mean / (1 - std::pow(0.9, step)) /
                (std::sqrt(square / (1 - std::pow(0.999, step))) + 0.01);
    EXPECT_NEAR(Must(w.ReadScalar()), expected, 1e-6);
  }
}

TEST_F(LibraryTest, BatchNormFollowsItsModule) {
  nn::Module root(runtime_);
  nn::BatchNorm norm(root, "norm", {.eps = 1e-12, .momentum = 1});
  EXPECT_THAT(Values(norm(Data({2, 1}, {1, 5})).Read()), Pointwise(FloatNear(1e-6), Floats{-1, 1}));
  EXPECT_THAT(ErrorOf(norm(Data({1, 1}, {7})).Read()), HasSubstr("one value per channel"));
  root.Eval();
  EXPECT_NEAR(Must(norm(Data({1, 1}, {7})).ReadScalar()), (7 - 3) / std::sqrt(8), 1e-6);
}

TEST_F(LibraryTest, LayersNameTheirVariablesAsAModelDoes) {
  nn::Module root(runtime_);
  nn::Module block(root, "block");
  nn::QuantizedLinear fc(block, "fc", {.out_features = 2},
                         {.input = Must(MakeQuantizer({"paddle.moving_average_abs_max"}))});
  const Variable x = Data({1, 2}, {1, 2});
  EXPECT_EQ(fc(x).name(), "block.fc/output");
  EXPECT_EQ(fc(x).name(), "block.fc#2/output");
  EXPECT_EQ(root.Parameters().at(1).name(), "block.fc/bias");
  EXPECT_THAT(root.Buffers().at(0).name(), HasSubstr("block.fc.input_quant/"));
  nn::Dropout twin(block, "fc");
  EXPECT_THAT(ErrorOf(twin(x).Read()), HasSubstr("taken twice"));
}

}  // namespace
}  // namespace qparity::eager
