#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "compare/judge/diagnosis/levels.h"
#include "compare/judge/diagnosis/op_call.h"
#include "compare/judge/verdict/cause_ids.h"

namespace qparity {
namespace {

using referee::Array;
using referee::Expected;
using referee::kEpsilon;
using referee::Rounding;

constexpr int64_t kMostBits = 16;

// Tests one other value of a setting, if the quantizer has that setting.
void TrySetting(const char* cause, const OpCall& call, const std::string& name,
                const Setting& value, Trial& trial) {
  const Settings settings = OpSettings(call.node.op);
  const auto declared = settings.find(name);
  if (declared == settings.end() || declared->second == value) return;
  trial.Test(cause, call.With({{name, value}}).Replay(),
             AsIf(name, SettingText(value), SettingText(declared->second)));
}

void TryKeywords(const char* cause, const OpCall& call, const char* name,
                 std::initializer_list<const char*> keywords, Trial& trial) {
  for (const char* keyword : keywords) TrySetting(cause, call, name, std::string(keyword), trial);
}

void TryLevelSettings(const OpCall& call, Trial& trial) {
  for (const bool value : {false, true}) {
    TrySetting(cause::kLevelRange, call, "reduce_range", value, trial);
    TrySetting(cause::kLevelRange, call, "signed", value, trial);
  }
  for (int64_t bits = 1; bits <= kMostBits; ++bits) {
    TrySetting(cause::kLevelRange, call, "bits", bits, trial);
  }
}

// The index of a buffer, or -1.
int BufferNamed(const Node& node, absl::string_view name) {
  for (int i = 0; i < std::ssize(node.buffers); ++i) {
    if (NameOf(node.buffers[i]) == name) return i;
  }
  return -1;
}

void TryEvalUpdate(const OpCall& call, Trial& trial) {
  if (call.node.ContextIn(call.operands.context).training()) return;
  OpCall training = call;
  training.node.mode = Mode::kTrain;
  if (!trial.Explains(training.Replay())) return;
  trial.Keep({cause::kUpdatedInEval,
              "the observer updated during evaluation; is_test does not reach this op"});
}

void TrySwitches(const OpCall& call, Trial& trial) {
  const int64_t step = call.operands.context.step;
  for (const std::string part : {"observer", "fake_quant"}) {
    const auto test = [&](int64_t start, const char* state) {
      trial.Test(
          cause::kSwitchMistimed,
          call.With({{part + "_start", start}, {part + "_stop", int64_t{-1}}}).Replay(),
          absl::StrCat("has ", part, "_enabled ", state, " at this step, against the schedule"));
    };
    test(0, "on");
    test(step + 1, "off");
  }
}

// PyTorch's two quantizers take the same settings, and get other scales from one range.
void TryOtherScaleFormula(const OpCall& call, Trial& trial) {
  TryKeywords(cause::kScaleFormula, call, "scheme", {"affine", "symmetric", "float_qparams"},
              trial);
  TryKeywords(cause::kScaleFormula, call, "observer", {"min_max", "moving_average"}, trial);
  const auto& op = std::get<ops::Quantize>(call.node.op);
  QuantizerSpec spec = op.quantizer->spec();
  const bool fused = spec.kind == "torch.fused";
  if (!fused && spec.kind != "torch.fake_quantize") return;
  for (const char* name : {"observer", "eps", "bins"}) spec.settings.erase(name);
  const auto twin = MakeQuantizer({fused ? "torch.fake_quantize" : "torch.fused", spec.settings});
  if (!twin.ok()) return;
  OpCall other = call;
  other.node.op = ops::Quantize{*twin, op.role};
  trial.Test(cause::kScaleFormula, other.Replay(),
             fused ? "computes the scale as the observer does at conversion, not as the fused "
                     "kernel does in training"
                   : "computes the scale as the fused kernel does, not as the observer does");
}

bool TryRangeWithZero(const OpCall& call, Trial& trial) {
  const int min = BufferNamed(call.node, "min_val");
  const int max = BufferNamed(call.node, "max_val");
  if (min < 0 || max < 0) return false;
  // A min-max observer that holds the right range and sees only zeros has it stretched to 0.
  OpCall stretching = call.With({{"observer", std::string("min_max")}});
  if (!stretching.IsQuantizer()) return false;
  stretching.operands.inputs[0] = Array(call.operands.inputs[0].shape);
  for (const int end : {min, max}) stretching.operands.buffers[end] = trial.declared()[end].value;
  Prediction prediction = stretching.Replay();
  if (prediction.empty()) return false;
  const std::string text = "takes scale and zero point from a range stretched to include 0";
  if (trial.Test(cause::kRangeIncludesZero, prediction, text)) return true;
  for (const int end : {min, max}) prediction[end] = trial.declared()[end];
  return trial.Test(cause::kRangeIncludesZero, prediction, text);
}

void TryZeroPointTie(const OpCall& call, Trial& trial) {
  const int min =
      std::max(BufferNamed(call.node, "min_val"), BufferNamed(call.node, "tracked_min"));
  const int scale = BufferNamed(call.node, "scale");
  const int zero = BufferNamed(call.node, "zero_point");
  if (min < 0 || scale < 0 || zero < 0) return;
  const Prediction& declared = trial.declared();
  for (const RoundingRule& rule : TieRules()) {
    Prediction prediction = declared;
    double tie = 0;
    for (int64_t c = 0; c < declared[zero].value.size(); ++c) {
      const auto position = static_cast<float>(-declared[min].value[c] / declared[scale].value[c]);
      if (position < 0 || !IsTie(position)) continue;
      tie = position;
      prediction[zero].value[c] += rule.round(tie) - std::nearbyint(tie);
    }
    trial.Test(cause::kTieRounding, prediction,
               absl::StrCat("rounds the zero point, which is on the tie ", tie, ", ", rule.name,
                            ", not to even"));
  }
}

void TryOtherRounding(const OpCall& call, const Rounding& r, Trial& trial) {
  const RoundingRule* declared = TieRuleOf(r, AsTensor(r.output.value));
  const std::string instead = declared == nullptr ? "" : absl::StrCat(", not ", declared->name);
  bool ties_differ = false;
  for (int64_t i = 0; i < r.position.size(); ++i) {
    ties_differ |= IsTie(r.position[i]) && trial.actual()[i] != r.output.value[i] &&
                   r.position[i] > r.lowest[i] && r.position[i] < r.highest[i];
  }
  for (const RoundingRule& rule : TieRules()) {
    trial.Test(cause::kTieRounding, {WithTieRule(r, rule)},
               absl::StrCat("rounds ties ", rule.name, instead));
  }
  // Paddle's two rounding types also differ in their lowest level, which alone is no tie rule.
  if (ties_differ) TryKeywords(cause::kTieRounding, call, "rounding", {"away", "even"}, trial);
  TryKeywords(cause::kUndeclaredArithmetic, call, "arithmetic", {"reciprocal", "divide"}, trial);
  if (!trial.fits().empty()) return;

  const RoundingRule directions[] = {{"toward zero", [](double x) { return std::trunc(x); }},
                                     {"down", [](double x) { return std::floor(x); }},
                                     {"up", [](double x) { return std::ceil(x); }}};
  for (const RoundingRule& rule : directions) {
    const auto choose = [&](int64_t i) {
      return std::clamp(rule.round(r.position[i]), r.lowest[i], r.highest[i]);
    };
    trial.Test(cause::kRoundingMode, {WithLevels(r, choose)},
               absl::StrCat("rounds every value ", rule.name, ", not to the nearest level"));
  }
}

// The output on a grid with so many more levels at each end, whose positions are `stretch` times
// the declared ones. Its arithmetic is unknown, so next to a tie it may take either level.
Prediction OnGrid(const Rounding& r, double below, double above, double stretch,
                  const Tensor& actual) {
  return {WithLevels(r, [&](int64_t i) {
    const bool inside = r.position[i] >= r.lowest[i] - std::min(below, 0.0) &&
                        r.position[i] <= r.highest[i] + std::min(above, 0.0);
    if (inside && stretch == 1) return r.level[i];
    const double position =
        std::clamp(r.position[i] * stretch, r.lowest[i] - below, r.highest[i] + above);
    const double doubt = 4 * kEpsilon * std::abs(position);
    if (!std::isfinite(position)) return position;
    const double taken = r.level[i] + (actual[i] - r.output.value[i]) / r.spacing[i];
    const double nudged = position + (taken * stretch > position ? doubt : -doubt);
    return std::round(nudged) / stretch;
  })};
}

void TryOtherRange(const Rounding& r, Trial& trial) {
  const Tensor& actual = trial.actual();
  trial.Test(cause::kClampMissing, OnGrid(r, INFINITY, INFINITY, 1, actual),
             "rounds values beyond the range, and does not clip them");
  for (const int below : {0, 1, -1}) {
    for (const int above : {0, 1, -1}) {
      trial.Test(cause::kLevelRange, OnGrid(r, below, above, 1, actual),
                 absl::StrFormat("clips to the levels %g to %g, not %g to %g", r.lowest[0] - below,
                                 r.highest[0] + above, r.lowest[0], r.highest[0]));
    }
  }
  const double top = r.highest[0];
  if (r.lowest[0] != -top) return;
  for (const int more : {1, -1}) {
    for (const int above : {more, 0}) {
      trial.Test(cause::kLevelRange, OnGrid(r, more, above, (top + more) / top, actual),
                 absl::StrFormat("divides the scale into %g steps, not %g", top + more, top));
    }
  }
}

// A cast of an infinity gives 0 or the most negative integer, depending on the machine.
void TryInfinityCast(const OpCall& call, const Rounding& r, Trial& trial) {
  const Array& x = call.operands.inputs[0];
  Expected cast =
      WithLevels(r, [&](int64_t i) { return std::isinf(x[i]) ? r.lowest[i] : r.level[i]; });
  for (int64_t i = 0; i < x.size(); ++i) {
    if (std::isinf(x[i]) && trial.actual()[i] == 0) cast.value[i] = 0;
  }
  trial.Test(cause::kInfinity, {cast},
             "is right for every finite input, but casts an infinity to an integer before it "
             "clamps it");
}

void TryOutput(const OpCall& call, Trial& trial) {
  trial.Test(cause::kLeftInFloat, {Exactly(call.operands.inputs[0])},
             "hands the input on unrounded");
  OpCall stale = call;
  stale.observed = call.operands.buffers;
  trial.Test(cause::kStaleScale, stale.Replay(),
             "rounds with the range from before this step's update");
  if (TryLowBitHypotheses(call, trial)) return;
  const absl::StatusOr<Rounding> r = referee::Inside(call.node, call.AsObserved());
  if (!r.ok() || !r->active || r->level.size() == 0) return;
  TryOtherRounding(call, *r, trial);
  TryLevelSettings(call, trial);
  TryOtherRange(*r, trial);
  TryInfinityCast(call, *r, trial);
}

Expected Passed(const Array& dy) {
  Expected dx = Exactly(dy);
  for (int64_t i = 0; i < dy.size(); ++i) dx.bound[i] = 2 * kEpsilon * std::abs(dy[i]);
  return dx;
}

// Whether the gradient passes inside some interval of `where`, and nowhere else.
void TryMask(const OpCall& call, const Array& where, const char* name, Trial& trial) {
  double low = INFINITY;
  double high = -INFINITY;
  for (int64_t i = 0; i < where.size(); ++i) {
    if (trial.actual()[i] == 0) continue;
    low = std::min(low, where[i]);
    high = std::max(high, where[i]);
  }
  if (low > high) return;
  Expected masked = Passed(call.dy);
  for (int64_t i = 0; i < where.size(); ++i) {
    if (where[i] < low || where[i] > high) masked.value[i] = masked.bound[i] = 0;
  }
  trial.Test(cause::kGradientClipped, {masked},
             absl::StrFormat("passes the gradient where %s is from %.4g to %.4g, and gives 0 "
                             "beyond that",
                             name, low, high));
}

void TryGradient(const OpCall& call, Trial& trial) {
  std::string likeness;
  for (const Role role : {Role::kWeight, Role::kInput, Role::kOutput}) {
    if (!likeness.empty()) break;
    if (trial.Explains(call.With({{"role", std::string(RoleName(role))}}).Replay())) {
      likeness = absl::StrCat(", as this quantizer's ", RoleName(role), " rule does");
    }
  }
  if (trial.Test(cause::kGradientNotClipped, {Passed(call.dy)},
                 "hands the gradient straight through, even beyond the range" + likeness)) {
    return;
  }
  TryMask(call, call.operands.inputs[0], "x", trial);
  const absl::StatusOr<Rounding> r = referee::Inside(call.node, call.AsObserved());
  if (r.ok() && r->active) TryMask(call, r->position, "the unclipped level", trial);
}

}  // namespace

void TryQuantizerHypotheses(const OpCall& call, Trial& trial) {
  if (call.phase == Phase::kForward) return TryOutput(call, trial);
  if (call.phase == Phase::kBackward) {
    if (call.port == 0) TryGradient(call, trial);
    return;
  }
  TryEvalUpdate(call, trial);
  if (TryLowBitHypotheses(call, trial)) return;
  TrySwitches(call, trial);
  // The affine scheme is a range stretched to 0, and so no rival to that.
  if (!TryRangeWithZero(call, trial)) TryOtherScaleFormula(call, trial);
  TryLevelSettings(call, trial);
  TryZeroPointTie(call, trial);
}

}  // namespace qparity
