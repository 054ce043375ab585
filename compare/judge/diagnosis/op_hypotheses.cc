#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "compare/judge/diagnosis/op_call.h"
#include "compare/judge/verdict/cause_ids.h"

namespace qparity {
namespace {

using referee::Array;
using referee::Expected;

bool IsProduct(const Op& op) {
  return std::holds_alternative<ops::Conv2d>(op) || std::holds_alternative<ops::Linear>(op) ||
         std::holds_alternative<ops::ConvTranspose2d>(op) ||
         std::holds_alternative<ops::MatMul>(op);
}

bool ExplainsOutput(const OpCall& call) {
  const Prediction output = call.In(Phase::kForward).Replay();
  return call.output != nullptr && !output.empty() && Matches(*call.output, output[0]);
}

void TryOtherMode(const OpCall& call, Trial& trial) {
  const bool training = call.node.ContextIn(call.operands.context).training();
  OpCall other = call;
  other.node.mode = training ? Mode::kEval : Mode::kTrain;
  if (call.phase == Phase::kObserve && !ExplainsOutput(other)) return;
  trial.Test(cause::kModeFrozen, other.Replay(),
             training ? "runs this op in eval mode during training"
                      : "runs this op in training mode during evaluation");
}

void TryOtherCallCounts(const OpCall& call, Trial& trial) {
  Prediction unchanged;
  for (const Array& buffer : call.operands.buffers) unchanged.push_back(Exactly(buffer));
  OpCall again = call;
  for (size_t i = 0; i < trial.declared().size(); ++i) {
    again.operands.buffers[i] = trial.declared()[i].value;
  }
  if (std::holds_alternative<ops::Hook>(call.node.op)) {
    trial.Test(cause::kHookLost, unchanged, "did not run this hook");
    trial.Test(cause::kHookRanTwice, again.Replay(), "ran this hook twice");
    return;
  }
  trial.Test(cause::kUpdatedTwice, again.Replay(), "moved these statistics twice for one batch");
  if (LayerOf(call.node.buffers[0]) != call.node.name) {
    trial.Test(cause::kCallsMerged, unchanged,
               "left the state as the layer's earlier call did, as if the two calls were one");
  } else if (ExplainsOutput(call)) {
    trial.Test(cause::kNotUpdated, unchanged, "did not move these statistics");
  } else if (call.IsQuantizer() && call.output != nullptr) {
    // Its output is then either unrounded, or follows buffers that were overwritten in lockstep.
    if (Matches(*call.output, Exactly(call.operands.inputs[0]))) {
      trial.Test(cause::kLeftInFloat, unchanged,
                 "hands the input on unrounded and moves no range: it has no quantizer here");
    }
    OpCall own = call;
    own.observed = call.operands.buffers;
    if (ExplainsOutput(own)) trial.Test(cause::kNotUpdated, unchanged, "did not move its range");
  }
}

struct Format {
  const char* name;
  int mantissa_bits;
  int lowest_exponent;
};

void RoundTo(const Format& format, Array& array) {
  for (double& value : array.values) {
    if (value == 0 || !std::isfinite(value)) continue;
    const int exponent = std::max(std::ilogb(value), format.lowest_exponent) - format.mantissa_bits;
    value = std::ldexp(std::nearbyint(std::ldexp(value, -exponent)), exponent);
  }
}

void TryLowPrecision(const OpCall& call, Trial& trial) {
  const bool backward = call.phase == Phase::kBackward;
  for (const Format& format : {Format{"bfloat16", 7, -126}, Format{"TF32 or float16", 10, -126},
                               Format{"float16", 10, -14}}) {
    for (const char* which : {"weight", "input", "operands"}) {
      OpCall rounded = call;
      if (which[0] != 'i') RoundTo(format, rounded.operands.inputs[1]);
      if (which[0] != 'w') RoundTo(format, rounded.operands.inputs[0]);
      if (which[0] == 'o' && backward) RoundTo(format, rounded.dy);
      const std::string text = absl::StrCat("rounds this op's ", which, " to ", format.name);
      if (trial.Test(cause::kLowPrecision, rounded.Replay(), text)) return;
    }
  }
}

void TryMissingTerms(const OpCall& call, Trial& trial) {
  if (call.operands.inputs.size() > 2) {
    OpCall unbiased = call;
    unbiased.operands.inputs[2] = Array(call.operands.inputs[2].shape);
    trial.Test(cause::kBiasDropped, unbiased.Replay(), "does not add the bias");
  }
  if (!std::holds_alternative<ops::Linear>(call.node.op)) return;
  const int64_t terms = call.operands.inputs[0].shape.back();
  // One too few, or what is left over after whole vectors.
  for (const int64_t lost : std::set<int64_t>{1, terms % 4, terms % 8, terms % 16}) {
    if (lost == 0 || lost == terms) continue;
    OpCall cut = call;
    Array& x = cut.operands.inputs[0];
    for (int64_t i = 0; i < x.size(); ++i) x[i] = i % terms < terms - lost ? x[i] : 0;
    trial.Test(cause::kSumCutShort, cut.Replay(),
               absl::StrCat("sums only the first ", terms - lost, " of ", terms, " terms"));
  }
}

// `replay` gives the prediction for other settings of `node`.
void TrySettings(const Node& node, const std::function<Prediction(const Settings&)>& replay,
                 Trial& trial) {
  const Settings declared = OpSettings(node.op);
  const absl::StatusOr<Op> plain = MakeOp(OpType(node.op), {});
  const Settings defaults = plain.ok() ? OpSettings(*plain) : Settings();
  for (const auto& each : declared) {
    const std::string& name = each.first;
    const auto usual = defaults.find(name);
    std::optional<Setting> fitted;
    if (usual != defaults.end() && usual->second != each.second &&
        trial.Explains(replay({{name, usual->second}}))) {
      fitted = usual->second;
    } else if (const auto* number = std::get_if<double>(&each.second)) {
      const auto predict = [&](double value) { return replay({{name, value}}); };
      if (const std::optional<double> found = trial.FitNumber(predict, *number)) fitted = *found;
    } else if (const auto* flag = std::get_if<bool>(&each.second)) {
      if (trial.Explains(replay({{name, !*flag}}))) fitted = !*flag;
    }
    if (!fitted) continue;
    const auto text = [](const Setting& setting) {
      const auto* number = std::get_if<double>(&setting);
      return number != nullptr ? FittedText(*number) : SettingText(setting);
    };
    const bool reset = usual != defaults.end() && usual->second == *fitted;
    trial.Keep({cause::kAttributeChanged,
                absl::StrCat(trial.who(), " ", AsIf(name, text(*fitted), text(each.second)),
                             reset ? "; that is the default, so a rewrite may have lost it" : ""),
                node.name});
  }
  if (trial.fits().empty() && !defaults.empty() && trial.Explains(replay(defaults))) {
    trial.Keep({cause::kAttributeChanged,
                absl::StrCat(trial.who(), " behaves as if it had the defaults ",
                             SettingsText(defaults), "; a rewrite may have lost the attributes"),
                node.name});
  }
}

void FitSettings(const OpCall& call, Trial& trial) {
  if (call.IsQuantizer()) {
    const Settings settings = OpSettings(call.node.op);
    for (const char* name : {"rate", "averaging_constant"}) {
      if (call.phase != Phase::kObserve || !settings.contains(name)) continue;
      const double declared = std::get<double>(settings.at(name));
      const auto predict = [&](double rate) { return call.With({{name, rate}}).Replay(); };
      if (const std::optional<double> rate = trial.FitNumber(predict, declared)) {
        trial.Test(cause::kMovingRate, predict(*rate),
                   AsIf(name, FittedText(*rate), FittedText(declared)));
      }
    }
    return;
  }
  TrySettings(
      call.node, [&](const Settings& changes) { return call.With(changes).Replay(); }, trial);
  if (!call.fused || call.phase != Phase::kForward) return;
  const auto with_other_rectifier = [&](const Settings& changes) {
    OpCall other = call;
    other.fused = OpCall{.node = *call.fused}.With(changes).node;
    return other.Replay();
  };
  TrySettings(*call.fused, with_other_rectifier, trial);
}

void FitGain(const OpCall& call, Trial& trial) {
  const bool backward = call.phase == Phase::kBackward;
  const auto predict = [&](double gain) {
    if (!backward) {
      OpCall scaled = call;
      for (double& value : scaled.operands.inputs[1].values) value *= gain;
      return scaled.Replay();
    }
    Prediction prediction = trial.declared();
    Expected& dx = prediction[0];
    for (int64_t i = 0; i < dx.value.size(); ++i) {
      dx.value[i] *= gain;
      dx.bound[i] = dx.bound[i] * std::abs(gain) + 2 * referee::kEpsilon * std::abs(dx.value[i]);
    }
    return prediction;
  };
  const std::optional<double> gain = trial.FitNumber(predict, 1);
  if (!gain) return;
  trial.Test(
      backward ? cause::kGradientScaled : cause::kOperandScaled, predict(*gain),
      backward ? "gives the right gradient times " + FittedText(*gain)
               : "behaves as if the weight, or the input, were multiplied by " + FittedText(*gain));
}

}  // namespace

void TryOpHypotheses(const OpCall& call, Trial& trial) {
  if (trial.declared().size() != call.results.size()) return;
  const bool product = IsProduct(call.node.op);
  if (call.phase == Phase::kObserve) TryOtherCallCounts(call, trial);
  if (call.phase == Phase::kBackward) {
    trial.Test(cause::kGradientDropped, {Expected(trial.actual().shape())},
               "gives a gradient of 0 everywhere");
  }
  if (call.IsQuantizer()) {
    TryQuantizerHypotheses(call, trial);
  } else if (product) {
    TryLowPrecision(call, trial);
    if (call.phase == Phase::kForward) TryMissingTerms(call, trial);
  } else {
    TryOtherMode(call, trial);
  }
  if (trial.fits().empty()) FitSettings(call, trial);
  if (trial.fits().empty() && (product || call.phase == Phase::kBackward)) FitGain(call, trial);
}

}  // namespace qparity
