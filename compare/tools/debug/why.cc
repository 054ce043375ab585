#include "compare/tools/debug/why.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "compare/judge/verdict/mismatch.h"
#include "compare/tools/debug/call_views.h"
#include "compare/tools/debug/views.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

constexpr int kMostHops = 80;

struct Element {
  std::string key;
  int64_t index = 0;
};

// The element of an op's inputs whose difference moves `index` of its result most. It is found by
// giving the referee half of the differing elements from the other side, and halving again, so it
// needs no rule for any op. Empty if the inputs' differences don't reach that element.
std::optional<Element> DecidingElement(const Frame& frame, const Entry& entry, int64_t index) {
  const referee::Referee& referee = frame.judge()->auditor(kFollower).referee();
  const std::vector<std::string> keys = referee.Inputs(entry, frame.elided());
  struct Suspect {
    const std::string* key;
    float* place;
    int64_t index;
    float other;
  };
  StepRecord mixed{frame.context()};
  std::vector<Suspect> suspects;
  for (const std::string& key : keys) {
    const Tensor* own = frame.records()[kFollower].Used(key);
    const Tensor* other = frame.records()[kLeader].Used(key);
    if (own == nullptr || other == nullptr || own->shape() != other->shape()) return std::nullopt;
    const auto [copy, is_new] = mixed.tensors.emplace(key, *own);
    for (int64_t i = 0; is_new && i < own->size(); ++i) {
      if (!Within((*own)[i], (*other)[i], 0))
        suspects.push_back({&key, &copy->second[i], i, (*other)[i]});
    }
  }
  if (suspects.empty()) return std::nullopt;
  const auto result_with = [&](absl::Span<Suspect> swapped) {
    for (Suspect& each : swapped) std::swap(*each.place, each.other);
    const absl::StatusOr<referee::Expected> expected = referee.Expect(mixed, entry, frame.elided());
    for (Suspect& each : swapped) std::swap(*each.place, each.other);
    return expected.ok() && index < expected->value.size() ? expected->value[index] : 0;
  };
  const auto distance = [](double a, double b) {
    if (Within(a, b, 0)) return 0.0;
    return std::isnan(a - b) ? INFINITY : std::abs(a - b);
  };
  absl::Span<Suspect> left = absl::MakeSpan(suspects);
  double without = result_with({});
  double with = result_with(left);
  if (distance(with, without) == 0) return std::nullopt;
  while (left.size() > 1) {
    const absl::Span<Suspect> first = left.first(left.size() / 2);
    const double between = result_with(first);
    if (distance(without, between) >= distance(between, with)) {
      left = first;
      with = between;
    } else {
      // The first half stays swapped, as the second may have its effect only on top of it.
      for (Suspect& each : first) std::swap(*each.place, each.other);
      left.remove_prefix(first.size());
      without = between;
    }
  }
  return Element{*left[0].key, left[0].index};
}

class Trail {
 public:
  Trail(Timeline& timeline, std::shared_ptr<Frame> frame, const Terminal& terminal)
      : timeline_(timeline), frame_(std::move(frame)), terminal_(terminal) {}

  absl::StatusOr<std::string> Follow(Element element) && {
    int64_t step = frame_->step();
    for (int hop = 0; hop < kMostHops && !interrupted; ++hop) {
      QP_ASSIGN_OR_RETURN(const Values values, Look(*frame_, element.key));
      const std::string name = element.key + ElementText(values.shape, element.index);
      const std::string numbers = ElementLine(*frame_, values, element.index);
      if (std::exchange(step, frame_->step()) != frame_->step()) Say("back to", StepText(*frame_));
      if (hop == 0) {
        absl::StrAppend(&text_, terminal_.Paint(Style::kBold, Printable(name)), " in ",
                        StepText(*frame_), "\n");
        Say("values", numbers);
      } else {
        Say("from", absl::StrCat(name, "   ", numbers));
      }
      QP_ASSIGN_OR_RETURN(std::optional<Element> source, SourceOf(values, element.index));
      if (!source) return std::move(text_);
      element = *std::move(source);
    }
    Say("so far",
        "every op on this trail was right for its own inputs, which is how drift looks; "
        "a lockstep run tells drift from a fault");
    return std::move(text_);
  }

 private:
  void Say(absl::string_view label, absl::string_view text) {
    text_ += Labelled(terminal_, label, text);
  }

  // Empty where the trail ends, once it has said why.
  absl::StatusOr<std::optional<Element>> SourceOf(const Values& values, int64_t index) {
    const std::optional<int> at = frame_->Find(values.key);
    const std::string variable(BaseKey(values.key));
    if (frame_->Changed(values.key)) return End("you changed it");
    if (values.Wrong(0, index) || values.Wrong(1, index)) return Blame(*at, values, index);
    if (!values.Differs(index)) {
      return End(
          absl::StrCat("the sides do not differ in this element",
                       timeline_.lockstep()
                           ? "; in lockstep a difference does not spread, as each op starts from " +
                                 frame_->sides()[kLeader] + "'s values"
                           : ""));
    }
    if (!at && (frame_->probe() || !values.key.ends_with(kBeforeSuffix))) {
      return End("no op of this step makes it");
    }
    if (!at) {
      QP_ASSIGN_OR_RETURN(frame_, timeline_.At(frame_->step() - 1));
      return Element{AfterKey(variable), index};
    }
    const Stop& stop = frame_->stops()[*at];
    if (stop.stage == Stage::kStart) return End("the sides were given different values");
    if (stop.stage == Stage::kEnd) {
      return Element{frame_->Find(variable) ? variable : BeforeKey(variable), index};
    }
    if (!stop.fused_head.empty()) {
      const absl::StatusOr<Values> head = Look(*frame_, OutputKey(stop.fused_head));
      if (head.ok() && head->shape == values.shape &&
          (head->Wrong(0, index) || head->Wrong(1, index))) {
        return Element{head->key, index};
      }
    }
    if (std::optional<Element> deciding = DecidingElement(*frame_, stop.entry, index))
      return deciding;
    if (!values.expected[0] || !values.expected[1]) {
      return End("it starts here, and the referee has no formula to say which side is right");
    }
    return End(OneFormula(stop.entry)
                   ? "rounding error: both sides are within the op's bound of the referee"
                   : "each side follows its own declared formula");
  }

  bool OneFormula(const Entry& entry) const {
    const std::string layer = entry.phase == Phase::kOptimizer ? kOptimizerLayer : entry.layer;
    return AttributesOf(frame_->judge()->auditor(0).graph(), layer) ==
           AttributesOf(frame_->judge()->auditor(1).graph(), layer);
  }

  std::optional<Element> End(absl::string_view why) {
    Say("because", why);
    PointAtFirst(std::nullopt);
    return std::nullopt;
  }

  std::optional<Element> Blame(int at, const Values& values, int64_t index) {
    const Entry& entry = frame_->stops()[at].entry;
    const Graph& graph = *frame_->graph();
    if (entry.node >= 0) {
      const Op& op = graph.nodes[entry.node].op;
      Say("op", absl::StrCat(OpType(op), "(", SettingsText(OpSettings(op)), ")"));
    } else if (entry.phase == Phase::kOptimizer) {
      Say("op", absl::StrCat(OptimizerType(graph.optimizer), "(",
                             SettingsText(OptimizerSettings(graph.optimizer)), ")"));
    }
    const int side = values.Wrong(kLeader, index) ? kLeader : kFollower;
    SayOperands(entry, side, values, index);
    if (frame_->stops()[at].stage == Stage::kDequantize) SayRounding(entry, side, index);
    Say("because",
        absl::StrCat("it starts here: from these inputs, ",
                     values.Wrong(1 - side, index) ? "neither side gets"
                                                   : frame_->sides()[side] + " does not get",
                     " what the op's formula gives"));
    if (frame_->FindingAt(at)) text_ += BlameText(*frame_->FindingAt(at), terminal_);
    PointAtFirst(at);
    return std::nullopt;
  }

  void SayOperands(const Entry& entry, int side, const Values& values, int64_t index) {
    const PairJudge& judge = *frame_->judge();
    const Elisions& elided = judge.Elided(side, frame_->context().mode);
    const char* label = "reads";
    for (const std::string& key : judge.auditor(side).referee().Inputs(entry, elided)) {
      const Tensor* used = frame_->records()[side].Used(key);
      const Tensor* other = frame_->records()[1 - side].Used(key);
      if (used == nullptr) continue;
      std::string line = absl::StrCat(key, " ", ShapeText(used->shape()));
      if (used->size() == 1) {
        line = absl::StrCat(key, " = ", ValueText((*used)[0]));
      } else if (used->shape() == values.shape) {
        line =
            absl::StrCat(key, ElementText(values.shape, index), " = ", ValueText((*used)[index]));
      }
      if (other != nullptr) {
        line +=
            Identical(used->view(), other->view()) ? ", equal on both sides" : ", which differs";
      }
      Say(std::exchange(label, ""), line);
    }
  }

  void SayRounding(const Entry& entry, int side, int64_t index) {
    const absl::StatusOr<referee::Rounding> inside =
        InsideOf(*frame_, *frame_->Quantizer(entry.layer), side);
    if (!inside.ok()) return;
    const char* name = inside->has_blocks() ? kCodeName : kLevelName;
    const absl::StatusOr<Values> levels = Look(*frame_, Key(entry.layer, name));
    if (!levels.ok()) return;
    const double position = inside->position[index];
    const char* remark =
        position - std::floor(position) == 0.5 ? ", exactly between two levels" : "";
    if (position < inside->lowest[index] || position > inside->highest[index]) {
      remark = ", beyond the levels' range";
    }
    if (inside->has_blocks())
      Say("scale", ValueText(inside->block_scale[index]) + " for its block");
    Say("scaled", ValueText(inside->has_blocks() ? inside->scaled[index] : position) + remark);
    Say(name, ElementLine(*frame_, *levels, index));
  }

  // In lockstep a difference does not spread, so no trail leads from one to an earlier one.
  void PointAtFirst(std::optional<int> here) {
    const std::optional<int> first = frame_->FirstFinding();
    if (!first || (here && *first >= *here)) return;
    Say("see", absl::StrCat("this step's first divergence is in ", frame_->stops()[*first].key));
  }

  Timeline& timeline_;
  std::shared_ptr<Frame> frame_;
  const Terminal& terminal_;
  std::string text_;
};

// Only the framework can follow another element through the calls.
std::string AlongStoredTrail(Frame& frame, const std::string& key, std::optional<int64_t> index,
                             const Terminal& terminal) {
  std::optional<int> at = frame.Find(key);
  const bool own = at && frame.FindingAt(*at) && frame.stops()[*at].listed->finding >= 0;
  if (!own) at = frame.FirstFinding();
  if (!at || frame.stops()[*at].listed->finding == calls::kNone) return "";
  std::string text;
  const absl::StatusOr<Values> values = Look(frame, key);
  if (values.ok() && values->size() > 0 && (index || !own)) {
    const std::vector<int64_t> worst = values->Worst(1);
    const int64_t element = index.value_or(worst.empty() ? 0 : worst[0]);
    text =
        absl::StrCat(Printable(key), ElementText(values->shape, element), "\n",
                     Labelled(terminal, "values", ElementLine(frame, *values, element)),
                     Labelled(terminal, "note",
                              "the check has followed each finding's worst element, and no other"));
  }
  if (!frame.outcome().empty())
    text += Labelled(terminal, "note", "this is from before your changes");
  return text + TrailText(frame, frame.stops()[*at].listed->finding, terminal);
}

// Without calls, the order of writing is all that is known of cause and effect.
std::string WithoutCalls(Frame& frame, const Values& values, int64_t index,
                         const Terminal& terminal) {
  const std::optional<int> first = frame.FirstFinding();
  std::string because = "no tensor of this step diverges";
  if (first) {
    const std::string& key = frame.stops()[*first].key;
    because = absl::StrCat(key == values.key ? "it" : key, " is the first tensor of this step to ",
                           "diverge; the ", Counted(*first, "tensor"), " written before it agreed");
  }
  return absl::StrCat(
      Printable(values.key), ElementText(values.shape, index), " in ", StepText(frame), "\n",
      Labelled(terminal, "values", ElementLine(frame, values, index)),
      Labelled(terminal, "first", because),
      frame.listing() ? ""
                      : Labelled(terminal, "note", NeedsCalls("to follow an element").message()));
}

}  // namespace

absl::StatusOr<std::string> Why(Timeline& timeline, std::shared_ptr<Frame> frame, std::string key,
                                std::optional<int64_t> index, const Terminal& terminal) {
  if (frame->listing() != nullptr) {
    if (std::string text = AlongStoredTrail(*frame, key, index, terminal); !text.empty())
      return text;
  }
  if (const std::optional<int> at = frame->Find(key); at && !frame->stops()[*at].reported()) {
    const Stop& stop = frame->stops()[*at];
    key = stop.stage == Stage::kObserve
              ? frame->judge()->auditor(kLeader).referee().Inputs(stop.entry)[0]
              : stop.entry.key;
  }
  QP_ASSIGN_OR_RETURN(const Values values, Look(*frame, key));
  if (!index) {
    const std::vector<int64_t> worst = values.Worst(1);
    index = worst.empty() ? 0 : worst[0];
  }
  if (*index >= values.size()) return BadInput(key, " has no such element");
  if (const std::optional<int> at = frame->Find(key)) {
    const std::optional<Finding>& finding = frame->FindingAt(*at);
    if (finding && !finding->detail.empty()) {
      return TitleText(*frame, values, terminal) + BlameText(*finding, terminal);
    }
  }
  if (frame->graph() == nullptr) return WithoutCalls(*frame, values, *index, terminal);
  return Trail(timeline, std::move(frame), terminal).Follow({std::move(key), *index});
}

}  // namespace qparity::debug
