// Hypotheses on one call, with numbers that no planted fault made.

#include <gmock/gmock.h>

#include "compare/judge/diagnosis/op_call.h"
#include "tests/support/status.h"

namespace qparity {
namespace {

using referee::Array;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::IsEmpty;
using testing::Must;
using ::testing::UnorderedElementsAre;

Tensor Row(const std::vector<float>& values) { return Tensor({std::ssize(values)}, values); }

// The call of a quantizer that is in its start state.
OpCall CallOf(const QuantizerSpec& spec, Phase phase, const Tensor& x) {
  const QuantizerPtr quantizer = Must(MakeQuantizer(spec));
  OpCall call{.node = {"q", ops::Quantize{quantizer}, {"data/x"}, 1}, .phase = phase};
  call.operands.inputs = {Array(x)};
  for (const NamedTensor& buffer : Must(quantizer->InitialState(x.shape())).buffers) {
    call.node.buffers.push_back(Key("q", buffer.name));
    call.operands.buffers.emplace_back(buffer.value);
  }
  call.observed = call.operands.buffers;
  return call;
}

std::vector<Fit> Fits(OpCall call, const std::vector<Tensor>& results) {
  for (const Tensor& result : results) call.results.push_back(&result);
  Trial trial("it", call.results, call.Replay());
  TryOpHypotheses(call, trial);
  return trial.fits();
}

std::vector<Tensor> Scalars(const std::vector<float>& values) {
  std::vector<Tensor> tensors;
  tensors.reserve(values.size());
  for (const float value : values) tensors.push_back(Tensor::Scalar(value));
  return tensors;
}

auto Cause(const std::string& id) { return Field(&Fit::cause, id); }

// With a scale of 127 a level is a whole number.
OpCall OnWholeNumbers(const std::vector<float>& x) {
  OpCall call = CallOf({"paddle.abs_max"}, Phase::kForward, Row(x));
  call.observed = call.operands.buffers = {Array({}, 127)};
  return call;
}

TEST(Causes, ARateIsFittedFromThreeNumbers) {
  const OpCall call = CallOf({"paddle.moving_average_abs_max"}, Phase::kObserve, Row({1, -3}));
  const float state = 0.975F + 1;
  const float accum = 0.975F + 3;
  EXPECT_THAT(Fits(call, Scalars({state, accum, accum / state})),
              ElementsAre(Field(&Fit::explanation, "it behaves as if rate were 0.975, not 0.9")));
}

TEST(Causes, ARateMustExplainEveryBuffer) {
  const OpCall call = CallOf({"paddle.moving_average_abs_max"}, Phase::kObserve, Row({1, -3}));
  const float state = 0.975F + 1;
  const float accum = 0.9F + 3;
  EXPECT_THAT(Fits(call, Scalars({state, accum, accum / state})), IsEmpty());
}

TEST(Causes, ATieRuleMustExplainEveryElement) {
  const OpCall call = OnWholeNumbers({0.5, 1.5, 2.5, -2.5, 7.25});
  EXPECT_THAT(Fits(call, {Row({0, 2, 2, -2, 7})}),
              ElementsAre(Field(&Fit::explanation, "it rounds ties to even, not away from zero")));
  EXPECT_THAT(Fits(call, {Row({0, 2, 2, -2, 8})}), IsEmpty());
}

TEST(Causes, RivalsAreBothKept) {
  // One level past the end is what a wider range gives, and also what no clamp gives.
  EXPECT_THAT(Fits(OnWholeNumbers({3.25, 128.25}), {Row({3, 128})}),
              UnorderedElementsAre(Cause("clamp-missing"), Cause("level-range")));
  EXPECT_THAT(Fits(OnWholeNumbers({3.25, 140.25}), {Row({3, 128})}),
              ElementsAre(Cause("level-range")));
}

TEST(Causes, OneElementIsNoEvidenceForAnOddFactor) {
  OpCall call = CallOf({"nni.dorefa"}, Phase::kBackward, Row({0.25}));
  call.dy = Array(Row({0.3F}));
  EXPECT_THAT(Fits(call, {Row({0.3F * 0.731592F})}), IsEmpty());
  EXPECT_THAT(Fits(call, {Row({0.3F * 32})}), ElementsAre(Cause("gradient-scaled")));
}

TEST(Causes, ANoisyGradientHasNone) {
  OpCall call = CallOf({"nni.dorefa"}, Phase::kBackward, Tensor({64}, 0.25F));
  call.dy = Array(Tensor({64}, 1));
  Tensor noisy({64});
  for (int64_t i = 0; i < noisy.size(); ++i) noisy[i] = 1.001F + 1e-5F * static_cast<float>(i % 3);
  EXPECT_THAT(Fits(call, {noisy}), IsEmpty());
}

// The range is that of torchao's pull request 4824: training has max / 7, and conversion max / 7.5.
TEST(Causes, TheFusedKernelsScaleIsToldFromTheObservers) {
  const float min = -1.149422F;
  const float max = 2.533506F;
  const Settings settings = {
      {"bits", int64_t{4}}, {"signed", true}, {"scheme", std::string("symmetric")}};
  const OpCall call = CallOf({"torch.fused", settings}, Phase::kObserve, Row({min, max}));
  EXPECT_THAT(Fits(call, Scalars({min, max, 1, 1, max / 7.5F, 0})),
              ElementsAre(Cause("scale-formula")));
}

}  // namespace
}  // namespace qparity
