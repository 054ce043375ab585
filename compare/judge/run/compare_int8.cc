#include <cmath>

#include "compare/judge/pair/engine_pair.h"
#include "compare/judge/verdict/auditor.h"
#include "compare/judge/verdict/mismatch.h"
#include "engine/core/text.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity {
namespace {

// A fake-quantized operand is up to three roundings away from its level times its scale, which with
// the result's own rounding adds 3.5 eps * sum|terms|. The bound of a sum is at least 3 eps of
// that.
constexpr double kIntegerSlack = 1 + 3.5 / 3;

class Int8Judge {
 public:
  Int8Judge(const Graph& graph, const Int8Engine& int8, Elisions elided, Verdict& verdict)
      : auditor_(graph), int8_(int8), elided_(std::move(elided)), verdict_(verdict) {}

  // What the int8 side goes on from.
  StepRecord QuantizersOf(const StepRecord& leader) const {
    StepRecord part{leader.context};
    for (const Entry& entry : outline_) {
      const Tensor* tensor = leader.Find(entry.key);
      if (tensor != nullptr && IsQuantizer(entry)) part.tensors[entry.key] = *tensor;
    }
    return part;
  }

  std::optional<Finding> Judge(const Both<StepRecord>& records) {
    for (const Variable& variable : auditor_.graph().variables) {
      const Entry entry = {BeforeKey(variable.key), std::string(LayerOf(variable.key)),
                           Phase::kStart};
      if (auto difference = JudgeStep({entry}, {}, records, {}, verdict_))
        return difference->finding;
    }
    for (const Entry& entry : outline_) {
      if (auto finding = Judge(records, entry)) return finding;
    }
    return std::nullopt;
  }

 private:
  bool IsQuantizer(const Entry& entry) const {
    return std::holds_alternative<ops::Quantize>(auditor_.graph().nodes[entry.node].op);
  }

  bool RanInIntegers(const Entry& entry) const {
    const auto found = int8_.FloatReasons().find(entry.layer);
    return found != int8_.FloatReasons().end() && found->second.empty();
  }

  std::optional<Finding> Judge(const Both<StepRecord>& records, const Entry& entry) {
    if (elided_.contains(entry.key)) {
      ++verdict_.elided;
      return std::nullopt;
    }
    const StepContext& context = records[kLeader].context;
    const Tensor* own = records[kFollower].Find(entry.key);
    const Tensor* led = records[kLeader].Find(entry.key);
    if (auto finding =
            LayoutFinding(context, entry, verdict_.sides,
                          {own ? &own->shape() : nullptr, led ? &led->shape() : nullptr})) {
      return finding;
    }
    ++verdict_.compared;
    if (Identical(own->view(), led->view())) return std::nullopt;

    const bool same_inputs = auditor_.SameInputs(records, entry, {});
    const absl::StatusOr<referee::Expected> expected =
        auditor_.Expect(records[kFollower], entry, {});
    if (!expected.ok() && !same_inputs) {
      --verdict_.compared;
      verdict_.Note(absl::StrCat(entry.layer, " was not compared: ", expected.status().message()));
      return std::nullopt;
    }
    const double slack = RanInIntegers(entry) ? kIntegerSlack : 1;
    const auto bound = [&](int64_t i) { return expected.ok() ? slack * expected->bound[i] : 0; };
    const auto off = [&](const Tensor& tensor) {
      return FindMismatch(tensor, expected->value, [&](int64_t i) {
        return Meets(tensor[i], *expected, i) ? INFINITY : bound(i);
      });
    };
    if (same_inputs) {
      const std::optional<Mismatch> mismatch = FindMismatch(*own, *led, bound);
      if (!mismatch) return std::nullopt;
      Finding finding = ValueFinding(context, entry, own->shape(), *mismatch);
      if (expected.ok()) Blame({off(*own).has_value(), off(*led).has_value()}, *expected, finding);
      return finding;
    }

    // Since the last quantizer the sides have had inputs of their own, so the referee stands in.
    if (std::optional<Mismatch> mismatch = off(*own)) {
      mismatch->values[kLeader] = (*led)[mismatch->worst];
      Finding finding = ValueFinding(context, entry, own->shape(), *mismatch);
      Blame({true, false}, *expected, finding);
      return finding;
    }
    if (!IsQuantizer(entry) || entry.phase != Phase::kForward) return std::nullopt;
    return CountLevels(records[kFollower], entry, *own, *led);
  }

  // The int8 side's levels are right for its input, which is within rounding error of the other's.
  // So where the level differs, a boundary lies between the two inputs.
  std::optional<Finding> CountLevels(const StepRecord& record, const Entry& entry,
                                     const Tensor& own, const Tensor& led) {
    const absl::StatusOr<referee::Rounding> inside = auditor_.referee().Inside(record, entry.node);
    if (!inside.ok() || !inside->active) return std::nullopt;
    const auto levels = [&](double count) {
      return FindMismatch(own, led, [&](int64_t i) { return count * inside->spacing[i]; });
    };
    if (const std::optional<Mismatch> far = levels(1.5)) {
      Finding finding = ValueFinding(record.context, entry, own.shape(), *far);
      finding.explanation = "the sides are more than one level apart";
      return finding;
    }
    if (const std::optional<Mismatch> near = levels(0.5)) verdict_.near_ties += near->count;
    return std::nullopt;
  }

  void Blame(const Both<bool>& wrong, const referee::Expected& expected, Finding& finding) const {
    finding.expected = expected.value[finding.index];
    if (!wrong[0] && !wrong[1]) return;
    finding.side = wrong[0] && wrong[1] ? "both" : verdict_.sides[wrong[0] ? 0 : 1];
    finding.side_reason = "the float64 referee gives another value from the same inputs";
  }

  const Auditor auditor_;
  const std::vector<Entry> outline_ = Outline(auditor_.graph(), Mode::kEval);
  const Int8Engine& int8_;
  const Elisions elided_;
  Verdict& verdict_;
};

void NoteLayers(const Int8Engine& int8, Verdict& verdict) {
  int64_t integer_layers = 0;
  for (const auto& [layer, reason] : int8.FloatReasons()) {
    if (reason.empty()) {
      ++integer_layers;
    } else {
      verdict.Note(absl::StrCat(layer, " stayed in float: ", reason));
    }
  }
  if (integer_layers > 0) {
    verdict.Note(absl::StrCat(Counted(integer_layers, "layer"), " ran in integers"));
  } else if (verdict.steps > 0) {
    verdict.reason = "no layer ran in integers; give one an input and a weight quantizer of 8 bits";
  }
}

}  // namespace

absl::StatusOr<Verdict> CompareInt8(const Graph& graph, Engine& fake_quantized, Int8Engine& int8,
                                    const Steps& steps) {
  Verdict verdict{.sides = {kInt8Side, kFakeQuantizedSide}};
  Int8Judge judge(graph, int8, fake_quantized.Elided(Mode::kEval), verdict);
  while (verdict.steps < steps.count && !verdict.first) {
    Step step = steps.at(verdict.steps++);
    step.context.mode = Mode::kEval;
    Both<StepRecord> records;
    QP_ASSIGN_OR_RETURN(records[kLeader], At(kFakeQuantizedSide, RecordStep(fake_quantized, step)));
    const StepRecord levels = judge.QuantizersOf(records[kLeader]);
    QP_ASSIGN_OR_RETURN(records[kFollower], At(kInt8Side, RecordStep(int8, step, &levels)));
    verdict.first = judge.Judge(records);
  }
  NoteLayers(int8, verdict);
  verdict.Conclude();
  return verdict;
}

}  // namespace qparity
