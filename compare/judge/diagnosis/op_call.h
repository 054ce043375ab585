#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compare/judge/diagnosis/trial.h"
#include "compare/oracles/referee/ops.h"
#include "compare/oracles/referee/replay.h"
#include "qparity/model.h"

namespace qparity {

// One call of one op as a side made it. A hypothesis is a copy with something changed, replayed.
struct OpCall {
  Node node;
  // Which of its results are in question: kObserve, kForward or kBackward.
  Phase phase = Phase::kForward;
  // With the buffers as the call found them.
  referee::Operands operands;
  // The buffers that the forward and the backward pass read.
  std::vector<referee::Array> observed;
  // The rectifier through which the output was seen, if the side fused the two.
  std::optional<Node> fused;
  // For kBackward: the output's gradient, and the operand whose gradient is in question.
  referee::Array dy;
  int port = 0;

  // What the side gave. `results` are the phase's: every buffer, the output, or the gradient.
  std::vector<const Tensor*> results;
  // For kObserve, the output too. It may be null.
  const Tensor* output = nullptr;

  Prediction Replay() const;
  // The same call in another phase, or with other settings. Settings that its op lacks or refuses
  // give a call that predicts nothing.
  OpCall In(Phase other) const;
  OpCall With(const Settings& changes) const;
  // The operands that the forward and the backward pass read.
  referee::Operands AsObserved() const { return {operands.inputs, observed, operands.context}; }

  bool IsQuantizer() const { return std::holds_alternative<ops::Quantize>(node.op); }
};

// The call that made `entry`, which is of one of the three phases. For a rectifier whose input is
// in `elided` it is that of the op before. Empty if the record lacks an operand or a result.
std::optional<OpCall> RecordedCall(const Graph& graph, const referee::Referee& referee,
                                   const StepRecord& record, const Entry& entry,
                                   const Elisions& elided);

// Tests the hypotheses that need nothing but the call. Those without a free number come first, and
// only if none fits are numbers fitted. These serve a stock quantizer of any framework too.
void TryOpHypotheses(const OpCall& call, Trial& trial);

// The part of that which is about quantizers alone.
void TryQuantizerHypotheses(const OpCall& call, Trial& trial);
// For the state or the output of a low-bit format. False for any other quantizer.
bool TryLowBitHypotheses(const OpCall& call, Trial& trial);

}  // namespace qparity
