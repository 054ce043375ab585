#include "compare/tools/debug/triggers.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "compare/tools/debug/values.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using Condition = Trigger::Condition;

const std::map<std::string, Condition>& Conditions() {
  static const std::map<std::string, Condition> conditions = {
      {"diverges", Condition::kDiverges}, {"wrong", Condition::kWrong},
      {"differs", Condition::kDiffers},   {"changes", Condition::kChanges},
      {"nan", Condition::kNan},           {"inf", Condition::kInfinity},
      {"clipped", Condition::kClipped}};
  return conditions;
}

bool Names(absl::string_view subject, const Stop& stop) {
  return stop.In(subject) || MatchesPattern(subject, stop.key) || subject == NameOf(stop.key);
}

bool Covers(const Trigger& trigger, const Stop& stop) {
  if (trigger.stage ? *trigger.stage != stop.stage && *trigger.stage != stop.pass()
                    : stop.quiet && trigger.condition != Condition::kDiverges &&
                          trigger.condition != Condition::kWrong) {
    return false;
  }
  return std::all_of(trigger.subjects.begin(), trigger.subjects.end(),
                     [&](const std::string& subject) { return Names(subject, stop); });
}

// A breakpoint fires once for a row of stops that it covers, and again in each pass of a layer.
bool Enters(const Trigger& trigger, const std::vector<Stop>& stops, int stop) {
  if (trigger.subjects.empty() && !trigger.stage) return stop == 0;
  return stop == 0 || !Covers(trigger, stops[stop - 1]) ||
         stops[stop - 1].pass() != stops[stop].pass();
}

template <typename Test>
std::optional<std::string> FindElement(const Frame& frame, const std::string& key, Test test) {
  for (const int side : {kLeader, kFollower}) {
    const Tensor* tensor = frame.TensorOf(side, key);
    if (tensor == nullptr) continue;
    const float* found = std::find_if(tensor->begin(), tensor->end(), test);
    if (found == tensor->end()) continue;
    const Shape at = Coordinates(tensor->shape(), found - tensor->begin());
    return absl::StrCat(frame.sides()[side], " has ", key, at.empty() ? "" : ShapeText(at), " = ",
                        NumberText(*found));
  }
  return std::nullopt;
}

// In the tensor, and in nothing that it was made from.
template <typename Test>
std::optional<std::string> FindNew(const Frame& frame, const Stop& stop, Test test) {
  std::optional<std::string> found = FindElement(frame, stop.key, test);
  if (found && stop.is_call()) {
    for (const auto& each : stop.listed->operands) {
      if (FindElement(frame, OperandKey(stop.key, each.first), test)) return std::nullopt;
    }
  }
  if (!found || frame.judge() == nullptr) return found;
  for (const std::string& input : frame.judge()->auditor(kLeader).referee().Inputs(stop.entry)) {
    if (FindElement(frame, input, test)) return std::nullopt;
  }
  return found;
}

std::optional<std::string> FindClipped(const Frame& frame, const Stop& stop, double limit) {
  if (stop.stage != Stage::kClip) return std::nullopt;
  double share = stop.listed == nullptr ? 0 : stop.listed->clipped;
  if (stop.listed == nullptr) {
    const absl::StatusOr<referee::Rounding> inside =
        InsideOf(frame, *frame.Quantizer(stop.entry.layer), kLeader);
    if (!inside.ok()) return std::nullopt;
    share = static_cast<double>(CountClipped(*inside)) / static_cast<double>(inside->level.size());
  }
  if (share > limit) return absl::StrFormat("%.3g%% clipped", 100 * share);
  return std::nullopt;
}

bool Unequal(const Tensor* a, const Tensor* b) {
  return a != nullptr && b != nullptr && !Identical(a->view(), b->view());
}

std::optional<std::string> If(bool fires) {
  return fires ? std::optional<std::string>("") : std::nullopt;
}

// The stops of both modes, as far as they are known.
std::vector<Stop> AllStops(const Frame& model) {
  std::vector<Stop> stops = model.stops();
  if (model.graph() == nullptr) return stops;
  for (const Entry& entry : Outline(*model.graph(), Mode::kTrain)) {
    stops.push_back({.entry = entry, .key = entry.key});
  }
  return stops;
}

class Parser {
 public:
  Parser(const std::vector<std::string>& words, bool watch, const Frame& model)
      : watch_(watch), model_(model), stops_(AllStops(model)) {
    trigger_.text = absl::StrJoin(words, " ");
    for (const std::string& word : words) {
      const std::string spaced = absl::StrReplaceAll(word, {{">", "\n>\n"}, {"<", "\n<\n"}});
      for (const absl::string_view part : absl::StrSplit(spaced, '\n', absl::SkipEmpty())) {
        words_.emplace_back(part);
      }
    }
  }

  absl::StatusOr<Trigger> Parse() && {
    while (next_ < words_.size()) QP_RETURN_IF_ERROR(Read(Take()));
    if (limit_ && trigger_.condition == Condition::kClipped && *limit_ == Condition::kAbove) {
      if (trigger_.limit >= 1) return BadInput("a share is below 1; write 5% or 0.05");
    } else if (limit_ && trigger_.watches()) {
      return BadInput("a watchpoint has one condition; set another for the second");
    } else if (limit_) {
      trigger_.condition = *limit_;
    }
    // As in gdb, to watch a value is to wait for it to change.
    if (watch_ && !trigger_.watches()) trigger_.condition = Condition::kChanges;
    const bool inside = trigger_.stage && *trigger_.stage < Stage::kForward;
    if (model_.graph() == nullptr && model_.listing() == nullptr) {
      if (inside || trigger_.condition == Condition::kClipped) {
        return NeedsCalls("the inside of a quantizer");
      }
      if (trigger_.condition == Condition::kWrong) return NeedsCalls("the wrong side");
      if (trigger_.condition == Condition::kChanges) return NeedsCalls("watching for a change");
    }
    if (trigger_.condition == Condition::kChanges && !NamesState()) {
      return BadInput(
          "only parameters and state can be watched for a change; add a condition "
          "such as `differs`, `nan` or `> 10`");
    }
    return std::move(trigger_);
  }

 private:
  std::string Take() { return next_ < words_.size() ? words_[next_++] : ""; }

  bool IsName(const std::string& word) const {
    return std::any_of(stops_.begin(), stops_.end(), [&](const Stop& stop) {
      return watch_ ? Names(word, stop) : stop.In(word) || word == stop.key;
    });
  }

  bool NamesState() const {
    const Trigger names{.subjects = trigger_.subjects};
    return std::any_of(stops_.begin(), stops_.end(), [&](const Stop& stop) {
      const Phase phase = stop.entry.phase;
      return (phase == Phase::kObserve || phase == Phase::kOptimizer) && Covers(names, stop);
    });
  }

  absl::Status Read(const std::string& word) {
    const std::string lower = absl::AsciiStrToLower(word);
    const std::vector<std::string> stages = StageNames();
    int64_t step = 0;
    if (word == "step") return ReadStep(Take());
    if (word == "phase") return ReadStage(Take());
    if (word == "layer") {
      trigger_.subjects.push_back(Take());
      return CheckLayer(model_, trigger_.subjects.back());
    }
    if (watch_ && (word == ">" || word == "<")) return ReadLimit(word == ">");
    if (watch_ && (word == "more" || word == "less") && Take() == "than") {
      return ReadLimit(word == "more");
    }
    if (watch_ && (Conditions().contains(lower) || word == "divergence")) {
      if (trigger_.watches()) return BadInput("a watchpoint has one condition");
      trigger_.condition = word == "divergence" ? Condition::kDiverges : Conditions().at(lower);
    } else if (IsName(word)) {
      trigger_.subjects.push_back(word);
    } else if (word == "train" || word == "eval") {
      trigger_.mode = word == "train" ? Mode::kTrain : Mode::kEval;
    } else if (std::find(stages.begin(), stages.end(), word) != stages.end()) {
      return ReadStage(word);
    } else if (absl::SimpleAtoi(word, &step)) {
      return ReadStep(word);
    } else if (word != "a" && word != "an" && word != "appears" && word != "in" && word != "at") {
      return Unknown(word);
    }
    return absl::OkStatus();
  }

  absl::Status ReadStep(const std::string& word) {
    if (absl::SimpleAtoi(word, &trigger_.step.emplace()) && *trigger_.step >= 0) {
      return absl::OkStatus();
    }
    return BadInput("a step is a whole number of 0 or more, not \"", word, "\"");
  }

  absl::Status ReadStage(const std::string& word) {
    const std::vector<std::string> stages = StageNames();
    const auto found = std::find(stages.begin(), stages.end(), word);
    if (found == stages.end()) {
      return BadInput("there is no phase \"", word, "\"; ", Suggestion(word, stages));
    }
    trigger_.stage = static_cast<Stage>(found - stages.begin());
    return absl::OkStatus();
  }

  absl::Status ReadLimit(bool above) {
    const std::string word = Take();
    absl::string_view number = word;
    const bool percent = absl::ConsumeSuffix(&number, "%");
    if (!absl::SimpleAtod(number, &trigger_.limit) || std::isnan(trigger_.limit)) {
      return BadInput("a number must follow ", above ? ">" : "<", ", as in `watch clipped > 5%`");
    }
    if (percent) trigger_.limit /= 100;
    limit_ = above ? Condition::kAbove : Condition::kBelow;
    return absl::OkStatus();
  }

  absl::Status Unknown(const std::string& word) const {
    std::vector<std::string> known = TriggerWords(watch_);
    for (const Stop& stop : stops_) {
      known.insert(known.end(), {stop.entry.layer, stop.key});
      if (watch_) known.emplace_back(NameOf(stop.key));
    }
    std::string fix = Suggestion(word, known);
    if (!fix.ends_with('?')) fix = absl::StrCat("see `help ", watch_ ? "watch" : "break", "`");
    return BadInput("\"", word, "\" is no layer, tensor or keyword; ", fix);
  }

  bool watch_;
  const Frame& model_;
  std::vector<Stop> stops_;
  std::vector<std::string> words_;
  size_t next_ = 0;
  std::optional<Condition> limit_;
  Trigger trigger_;
};

}  // namespace

std::optional<std::string> Trigger::Fires(Frame& frame, int stop, bool audit) const {
  const Stop& at = frame.stops()[stop];
  if (step.value_or(frame.step()) != frame.step()) return std::nullopt;
  if (mode.value_or(frame.context().mode) != frame.context().mode) return std::nullopt;
  if (!Covers(*this, at)) return std::nullopt;
  const auto changed = [&](int side) {
    const Tensor* before = frame.TensorOf(side, BeforeKey(at.key));
    return before != nullptr && Unequal(frame.TensorOf(side, at.key), before);
  };
  switch (condition) {
    case Condition::kEntered:
      return If(Enters(*this, frame.stops(), stop));
    case Condition::kDiverges:
      return If(frame.FindingAt(stop, audit).has_value());
    case Condition::kWrong:
      return If(frame.FindingAt(stop) && !frame.FindingAt(stop)->side.empty());
    case Condition::kDiffers:
      return If(Unequal(frame.TensorOf(0, at.key), frame.TensorOf(1, at.key)));
    case Condition::kChanges:
      return If(changed(kFollower) || changed(kLeader));
    case Condition::kNan:
      return FindNew(frame, at, [](float value) { return std::isnan(value); });
    case Condition::kInfinity:
      return FindNew(frame, at, [](float value) { return std::isinf(value); });
    case Condition::kClipped:
      return FindClipped(frame, at, limit);
    case Condition::kAbove:
      return FindElement(frame, at.key, [&](float value) { return value > limit; });
    case Condition::kBelow:
      return FindElement(frame, at.key, [&](float value) { return value < limit; });
  }
  return std::nullopt;
}

Triggers DefaultTriggers() { return {{0, Trigger{"divergence", Condition::kDiverges}}}; }

absl::StatusOr<Trigger> ParseTrigger(const std::vector<std::string>& words, bool watch,
                                     const Frame& model) {
  return Parser(words, watch, model).Parse();
}

std::vector<std::string> TriggerWords(bool watch) {
  std::vector<std::string> words = StageNames();
  words.insert(words.end(), {"step", "layer", "phase", "train", "eval"});
  if (!watch) return words;
  for (const auto& each : Conditions()) words.push_back(each.first);
  return words;
}

absl::Status CheckLayer(const Frame& model, const std::string& layer) {
  const auto covered = [&](const Stop& stop) { return stop.In(layer); };
  if (std::any_of(model.stops().begin(), model.stops().end(), covered)) return absl::OkStatus();
  return BadInput("there is no layer \"", layer, "\"; ", Suggestion(layer, model.Layers()));
}

}  // namespace qparity::debug
