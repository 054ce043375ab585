#include "compare/judge/probe/built_input.h"

#include <algorithm>
#include <cmath>

#include "compare/judge/diagnosis/levels.h"
#include "compare/judge/formats/telling_input.h"
#include "compare/judge/probe/probe_graph.h"
#include "compare/oracles/quantizers/low_bit.h"
#include "compare/oracles/quantizers/quantizer_formula.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using referee::Array;
using referee::QuantizerFormula;
using referee::QuantizerOperands;
using referee::Rounding;

// Lopsided, so that a zero point is exercised too.
constexpr double kLowest = -3.25;
constexpr double kHighest = 4;
// The last row stays above this, so that one channel's range leaves out 0.
constexpr double kLowestPositive = 0.5;
// Each run of this many elements holds the two extremes and a zero, and so does each column. The
// ranges of rows, columns and groups then stay what they are while other elements move onto ties.
constexpr int64_t kRun = 16;
constexpr int64_t kFixedPerRun = 3;
// The slots from this one on keep the values that were drawn for them.
constexpr int64_t kFirstDrawnSlot = 12;
// How many float32 values away from a tie's estimate to look for the tie, in this order.
constexpr int kNudges[] = {0, 1, -1, 2, -2, 3, -3};

int64_t RowLength(const Array& x) { return x.shape.empty() ? 1 : x.shape.back(); }

// An element's place in its run, which shifts by one from row to row.
int64_t SlotOf(int64_t index, const Array& x) {
  return (index % RowLength(x) + index / RowLength(x)) % kRun;
}

double LowestAt(int64_t index, const Array& x) {
  const int64_t last_row = x.size() - RowLength(x);
  return last_row > 0 && index >= last_row ? kLowestPositive : kLowest;
}

Array Spread(const Shape& shape) {
  Array x(shape);
  const RandomStream stream(0, "probe");
  for (int64_t i = 0; i < x.size(); ++i) {
    const double lowest = LowestAt(i, x);
    const double fixed[kFixedPerRun] = {lowest, kHighest, std::max(lowest, 0.0)};
    const auto drawn = static_cast<float>(lowest + (kHighest - lowest) * stream.Uniform(i));
    x[i] = SlotOf(i, x) < kFixedPerRun ? fixed[SlotOf(i, x)] : drawn;
  }
  return x;
}

std::vector<Array> Observed(const QuantizerFormula& formula, const QuantizerOperands& operands) {
  std::vector<Array> buffers;
  for (referee::Expected& buffer : formula.Observe(operands)) {
    for (double& value : buffer.value.values) value = static_cast<float>(value);
    buffers.push_back(std::move(buffer.value));
  }
  return buffers;
}

Rounding Round(const QuantizerFormula& formula, QuantizerOperands operands) {
  operands.buffers = Observed(formula, operands);
  return formula.Apply(operands);
}

// The nearest tie, or for a clipped element one inside the range.
double TieFor(const Rounding& r, int64_t i) {
  const double below = std::floor(r.position[i]);
  if (below >= r.lowest[i] && below < r.highest[i]) return below + 0.5;
  return r.lowest[i] + std::fmod(std::abs(below), r.highest[i] - r.lowest[i]) + 0.5;
}

void MoveOntoTies(const QuantizerFormula& formula, QuantizerOperands& operands) {
  const Rounding start = Round(formula, operands);
  if (!start.active) return;
  Array estimate = operands.x;
  for (int64_t i = 0; i < estimate.size(); ++i) {
    const int64_t slot = SlotOf(i, estimate);
    if (slot < kFixedPerRun || slot >= kFirstDrawnSlot) continue;
    const double gap = TieFor(start, i) - start.position[i];
    const auto moved = static_cast<float>(estimate[i] + gap * start.spacing[i]);
    if (moved > LowestAt(i, estimate) && moved < kHighest) estimate[i] = moved;
  }
  for (const int nudge : kNudges) {
    QuantizerOperands trial = operands;
    for (int64_t i = 0; i < estimate.size(); ++i) {
      if (estimate[i] == operands.x[i]) continue;
      auto value = static_cast<float>(estimate[i]);
      for (int n = 0; n < std::abs(nudge); ++n) {
        value = std::nextafter(value, nudge < 0 ? -INFINITY : INFINITY);
      }
      trial.x[i] = value;
    }
    const Rounding tried = Round(formula, trial);
    for (int64_t i = 0; i < estimate.size(); ++i) {
      if (IsTie(tried.position[i])) operands.x[i] = estimate[i] = trial.x[i];
    }
  }
}

// An observed infinity would spoil the range, and with it every other element of the probe.
void AddInfinities(const QuantizerFormula& formula, QuantizerOperands& operands) {
  if (operands.context.training() || operands.x.size() < kRun) return;
  QuantizerOperands trial = operands;
  trial.x[kFixedPerRun] = INFINITY;
  trial.x[kFixedPerRun + 1] = -INFINITY;
  const Array output = Round(formula, trial).output.value;
  const bool unharmed = Round(formula, operands).output.value[0] == output[0] &&
                        std::isfinite(output[kFixedPerRun]) &&
                        std::isfinite(output[kFixedPerRun + 1]);
  const std::vector<Array> buffers = Observed(formula, trial);
  const auto same = [](const Array& a, const Array& b) { return a.values == b.values; };
  if (unharmed && std::equal(buffers.begin(), buffers.end(), operands.buffers.begin(), same)) {
    operands = std::move(trial);
  }
}

// Each older maximum in a history is larger, so that the scale shows how many of them count.
void BuildLowBit(const Node& node, const referee::LowBitFormat& format, const StepContext& context,
                 TensorMap& state) {
  double amax = 0;
  if (format.history() > 0) {
    Tensor history({format.history()});
    amax = format.target() / std::exp2(std::logb(format.target()));
    for (int64_t i = 0; i < history.size(); ++i) {
      history[i] = static_cast<float>(amax * static_cast<double>(i + 1) /
                                      static_cast<double>(history.size()));
    }
    state[node.buffers[0]] = std::move(history);
    state[node.buffers[1]] = Tensor::Scalar(static_cast<float>(amax));
  }
  Tensor& input = state.at(ProbeInputKey(node));
  // Without state an eval step would show nothing new, so a scale for the tensor meets zeros there.
  const bool zeros =
      amax == 0 && !context.training() && (format.has_one_block() || format.has_tensor_scale());
  const int seed = format.has_tensor_scale() && context.step % 2 == 0 ? 1 : 0;
  input = zeros ? Tensor(input.shape(), 0)
                : AsTensor(formats::TellingInput(format, input.shape(), seed, amax));
}

void Build(const Node& node, const QuantizerFormula& formula, const StepContext& context,
           TensorMap& state) {
  QuantizerOperands operands{.x = Array(state.at(ProbeInputKey(node)))};
  for (const std::string& key : node.buffers) operands.buffers.emplace_back(state.at(key));
  for (size_t port = 1; port < node.inputs.size(); ++port) {
    operands.parameters.emplace_back(state.at(node.inputs[port]));
  }
  QuantizerOperands narrow = operands;
  for (double& value : narrow.x.values) value /= 2;
  operands.buffers = Observed(formula, narrow);
  operands.context = node.ContextIn(context);
  MoveOntoTies(formula, operands);
  AddInfinities(formula, operands);
  state[ProbeInputKey(node)] = AsTensor(operands.x);
  for (size_t i = 0; i < node.buffers.size(); ++i) {
    state[node.buffers[i]] = AsTensor(operands.buffers[i]);
  }
}

}  // namespace

TensorMap BuildProbeState(const Graph& probe, const StepContext& context) {
  TensorMap state = InitialState(probe, /*seed=*/0);
  for (const Node& node : probe.nodes) {
    const auto* quantize = std::get_if<ops::Quantize>(&node.op);
    if (quantize == nullptr) continue;
    if (const auto format = referee::LowBitFormatOf(quantize->quantizer->spec())) {
      BuildLowBit(node, *format, context, state);
      continue;
    }
    Tensor& input = state.at(ProbeInputKey(node));
    input = AsTensor(Spread(input.shape()));
    const auto formula = referee::FormulaFor(quantize->quantizer->spec());
    if (formula.ok()) Build(node, **formula, context, state);
  }
  return state;
}

Step ProbeStep(const Graph& probe, const StepContext& context) {
  Step step{context};
  for (const auto& [key, shape] : InputShapes(probe, 1)) step.batch[key] = Tensor(shape, 0.3F);
  return step;
}

}  // namespace qparity
