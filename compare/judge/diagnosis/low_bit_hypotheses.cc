#include <algorithm>
#include <cmath>

#include "compare/judge/diagnosis/levels.h"
#include "compare/judge/diagnosis/op_call.h"
#include "compare/judge/formats/evidence.h"
#include "compare/judge/verdict/cause_ids.h"
#include "compare/oracles/quantizers/low_bit.h"

namespace qparity {
namespace {

class OtherFormats {
 public:
  OtherFormats(const OpCall& call, Settings declared, Trial& trial)
      : call_(call),
        declared_(std::move(declared)),
        trial_(trial),
        x_(AsTensor(call.operands.inputs[0])),
        amax_(call.observed.empty() ? 0 : call.observed[1][0]),
        traits_(x_.shape()),
        evidence_({{x_.view(), trial.actual().view(), amax_}}, referee::kEpsilon,
                  formats::Parsed(declared_).is_stochastic()) {}

  void Try() {
    const bool stochastic = formats::Parsed(declared_).is_stochastic();
    // Beyond near-ties, a side may have an arithmetic of its own.
    const bool far_off = !evidence_.Fits(declared_);
    for (const bool exactly : {true, false}) {
      for (const bool last_resort : {false, true}) {
        if (!trial_.fits().empty() || !(exactly || far_off)) continue;
        for (const formats::Trait* trait : traits_.All()) {
          if (trait->last_resort == last_resort) TryOptions(*trait, exactly);
        }
      }
    }
    if (!trial_.fits().empty() || !stochastic || far_off) return;
    if (const std::optional<std::string> bias = evidence_.Bias(declared_)) {
      trial_.Keep({cause::kRoundingBias, absl::StrCat(trial_.who(), " ", *bias)});
    }
  }

 private:
  void TryOptions(const formats::Trait& trait, bool exactly) {
    for (const Settings& option : trait.options) {
      const Settings other = formats::Changed(declared_, option);
      const referee::LowBitFormat format = formats::Parsed(other);
      if (other == declared_ || !evidence_.Fits(other)) continue;
      // It explains whatever lies on the grid.
      if (!exactly && format.is_stochastic() && &trait == &traits_.rounding &&
          evidence_.Bias(other)) {
        continue;
      }
      if (exactly && !trial_.Explains({referee::InFormat(format, call_.operands.inputs[0], amax_,
                                                         call_.operands.context)
                                           .output})) {
        continue;
      }
      trial_.Keep({trait.cause(declared_, other),
                   absl::StrCat(trial_.who(), " ", trait.behaviour(other),
                                ", where the declared format ", trait.behaviour(declared_))});
    }
  }

  const OpCall& call_;
  Settings declared_;
  Trial& trial_;
  Tensor x_;
  double amax_;
  formats::Traits traits_;
  formats::Evidence evidence_;
};

void TryOtherHistory(const OpCall& call, const referee::LowBitFormat& format, Trial& trial) {
  trial.Test(cause::kStaleScale, call.With({{"delayed", !format.delayed()}}).Replay(),
             format.delayed() ? "counts this input's amax in its own scale, which is not delayed"
                              : "leaves this input's amax out of its own scale");
  // Its own amax is the first of the history that it leaves.
  const referee::Array& window =
      format.delayed() ? call.operands.buffers[0] : trial.declared()[0].value;
  Prediction prediction = trial.declared();
  std::vector<int64_t> lengths;
  double& amax = prediction[1].value[0] = 0;
  for (int64_t length = 1; length < window.size(); ++length) {
    amax = std::max(amax, window[length - 1]);
    if (amax == trial.actual(1)[0] && (!lengths.empty() || trial.Explains(prediction))) {
      lengths.push_back(length);
    }
  }
  if (lengths.empty() || !trial.fits().empty()) return;
  trial.Keep({cause::kAmaxHistory,
              absl::StrCat(trial.who(), " takes its scale from the last ", lengths.front(),
                           lengths.size() > 1 ? absl::StrCat(" to ", lengths.back()) : "",
                           " maxima, not from the last ", window.size())});
}

}  // namespace

bool TryLowBitHypotheses(const OpCall& call, Trial& trial) {
  const QuantizerSpec spec = std::get<ops::Quantize>(call.node.op).quantizer->spec();
  const std::optional<referee::LowBitFormat> format = referee::LowBitFormatOf(spec);
  if (!format) return false;
  if (call.phase == Phase::kObserve) {
    if (call.operands.context.training()) TryOtherHistory(call, *format, trial);
    return true;
  }
  const referee::Array& x = call.operands.inputs[0];
  const auto is_finite = [](double value) { return std::isfinite(value); };
  if (x.shape == trial.actual().shape() && std::ranges::all_of(x.values, is_finite)) {
    OtherFormats(call, spec.settings, trial).Try();
  }
  return true;
}

}  // namespace qparity
