#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "compare/tools/debug/commands.h"
#include "compare/tools/debug/views.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using Text = absl::StatusOr<std::string>;

std::optional<int> SideNamed(const Frame& frame, const Words& words) {
  for (const int side : {kFollower, kLeader}) {
    if (!words.empty() && words[0] == frame.sides()[side]) return side;
  }
  return std::nullopt;
}

std::string SidesText(const Frame& frame, const Both<bool>& sides) {
  return sides[0] && sides[1] ? "both sides" : frame.sides()[sides[0] ? 0 : 1];
}

// Whether the divergence has gone, which is what a change is made to learn.
std::string Outcome(Workspace& workspace) {
  Frame& frame = workspace.frame();
  const Terminal& terminal = workspace.terminal;
  if (!frame.outcome().empty()) return Paragraph(terminal, frame.outcome(), 0);
  const std::optional<int> first = frame.FirstFinding();
  if (!first) {
    return terminal.Paint(Style::kGood,
                          absl::StrCat("Nothing diverges in ", StepText(frame), " now.")) +
           "\n";
  }
  const bool shared = frame.graph() && frame.FindingAt(*first)->kind == Finding::Kind::kAudit;
  return Paragraph(
      terminal,
      absl::StrCat(shared ? "The sides agree in " : "The first divergence in ", StepText(frame),
                   shared ? " now, but not with the referee, in " : " is now in ",
                   frame.stops()[*first].key, "."),
      0);
}

Text Apply(Workspace& workspace, WhatIf what_if) {
  const Frame& frame = workspace.frame();
  QP_ASSIGN_OR_RETURN(const bool reproducible,
                      At("this step cannot be run again", workspace.timeline.Reproducible(frame)));
  std::string text = Paragraph(workspace.terminal, what_if.text + ".", 0);
  if (!reproducible) {
    text +=
        Labelled(workspace.terminal, "note",
                 "even unchanged, the engines here give other bits than the dumps hold (another "
                 "CPU or build), so what follows may not be this change's doing");
  }
  QP_ASSIGN_OR_RETURN(std::shared_ptr<Frame> changed,
                      workspace.timeline.Change(frame, std::move(what_if)));
  workspace.cursor.Replace(std::move(changed));
  return text;
}

// A change to this tensor, as yet without elements, if the tensor can be changed.
absl::StatusOr<ValueChange> ChangeTo(const Frame& frame, const Values& values,
                                     const Both<bool>& sides) {
  const std::string& key = values.key;
  const std::optional<int> at = frame.Find(key);
  const bool reported = at && frame.stops()[*at].reported();
  if (!reported && !key.ends_with(kBeforeSuffix)) {
    return BadInput("no engine reads ", key, "; change a tensor that it is made from");
  }
  if (LayerOf(key) == kDataLayer && sides[0] != sides[1]) {
    return BadInput("the sides share their batch; leave out the side");
  }
  for (const int side : {kFollower, kLeader}) {
    if (!sides[side] || values.sides[side]) continue;
    return BadInput(key, " cannot be changed on ", frame.sides()[side], " (", values.absent[side],
                    ")");
  }
  return ValueChange{frame.step(), frame.probe(), sides, key};
}

Setting ReadSetting(absl::string_view text) {
  int64_t whole = 0;
  double real = 0;
  if (text == "true" || text == "false") return text == "true";
  if (absl::SimpleAtoi(text, &whole)) return whole;
  if (absl::SimpleAtod(text, &real)) return real;
  absl::string_view inner = text;
  if (!absl::ConsumePrefix(&inner, "[") || !absl::ConsumeSuffix(&inner, "]"))
    return std::string(text);
  std::vector<int64_t> list;
  for (const absl::string_view item : absl::StrSplit(inner, ',')) {
    if (!absl::SimpleAtoi(item, &list.emplace_back())) return std::string(text);
  }
  return list;
}

// `no_tensor` is the error to give if `name` is no attribute either.
absl::StatusOr<WhatIf> AttributeWhatIf(const Workspace& workspace, const Both<bool>& sides,
                                       const std::string& name, const std::string& value,
                                       const absl::Status& no_tensor) {
  const Frame& frame = workspace.frame();
  AttributeChange change{sides, std::string(LayerOf(name)), std::string(NameOf(name)),
                         ReadSetting(value)};
  if (change.layer.empty()) change.layer = workspace.cursor.stop().entry.layer;
  const Settings settings = AttributesOf(*frame.graph(), change.layer).value_or(Settings());
  if (!settings.contains(change.name)) {
    Words known;
    for (const auto& each : settings) known.push_back(each.first);
    if (known.empty()) return no_tensor;
    return BadInput(no_tensor.message(), no_tensor.message().back() == '?' ? " " : ". ",
                    "The attributes of ", change.layer, " are ", absl::StrJoin(known, ", "));
  }
  if (change.name == "kind")
    return BadInput("another kind has other state; change it in the scenario");
  std::string text =
      absl::StrCat("Set ", Key(change.layer, change.name), " = ", SettingText(change.value), " on ",
                   SidesText(frame, sides), " from step ", frame.step(), " on");
  return WhatIf{std::move(text), std::move(change)};
}

std::string ElementsName(const Operand& operand) {
  const std::vector<int64_t>& indices = operand.selection.indices;
  if (indices.size() == 1)
    return operand.values.key + ElementText(operand.values.shape, indices[0]);
  return absl::StrCat(indices.size(), " elements of ", operand.values.key);
}

Text ChangeCalls(Workspace& workspace, CallChange change) {
  const int64_t step = workspace.frame().step();
  const std::string text = Paragraph(workspace.terminal, change.text + ".", 0);
  QP_RETURN_IF_ERROR(workspace.timeline.recording()->Change(step, std::move(change)));
  QP_ASSIGN_OR_RETURN(std::shared_ptr<Frame> changed, workspace.timeline.At(step));
  workspace.cursor.Replace(std::move(changed));
  return text + Outcome(workspace);
}

CallChange ChangeToElements(const Frame& frame, const Operand& operand, const Both<bool>& sides) {
  const std::string& key = operand.values.key;
  return {.sides = sides,
          .tensor = {frame.stored()->StoredKey(0, key), frame.stored()->StoredKey(1, key)},
          .indices = operand.selection.indices};
}

// At the tensor of a finding, an argument is that of the call to blame.
const Stop& CallMeant(const Frame& frame, const Stop& here) {
  if (here.listed == nullptr || here.is_call() || here.listed->finding == calls::kNone) return here;
  for (const Stop& each : frame.stops()) {
    if (each.is_call() && each.listed->finding == here.listed->finding) return each;
  }
  return here;
}

Text SetInCalls(Workspace& workspace, const Both<bool>& sides, const std::string& name,
                const absl::StatusOr<Operand>& operand, const std::string& value) {
  const Frame& frame = workspace.frame();
  const Stop& stop = CallMeant(frame, workspace.cursor.stop());
  CallChange change = operand.ok() ? ChangeToElements(frame, *operand, sides)
                                   : CallChange{.sides = sides, .argument = name};
  for (const int side : {kFollower, kLeader}) {
    const calls::Call* call =
        stop.is_call() ? frame.listing()->CallAt(*stop.listed, side) : nullptr;
    if (!operand.ok() && call && call->settings.contains(name))
      change.calls[side] = stop.listed->calls[side];
    change.sides[side] &= !change.tensor[side].empty() || change.calls[side] != calls::kNone;
  }
  if (!change.sides[0] && !change.sides[1]) {
    return operand.ok() ? BadInput(SidesText(frame, sides), " does not hold ", name)
                        : operand.status();
  }
  if (!absl::SimpleAtod(value, &change.value.emplace()))
    return BadInput("\"", value, "\" is not a number");
  change.text =
      absl::StrCat("Set ", operand.ok() ? ElementsName(*operand) : OperandKey(stop.key, name),
                   " = ", value, " on ", SidesText(frame, change.sides));
  return ChangeCalls(workspace, std::move(change));
}

Text TakeInCalls(Workspace& workspace, int giver, const std::string& name) {
  const Frame& frame = workspace.frame();
  QP_ASSIGN_OR_RETURN(const Operand operand, ReadOperand(workspace, name));
  if (!operand.values.sides[0] || !operand.values.sides[1]) {
    return BadInput("only one side has ", operand.values.key, "; name a tensor that both have");
  }
  CallChange change = ChangeToElements(frame, operand, {giver == 1, giver == 0});
  change.text = absl::StrCat("Gave ", frame.sides()[1 - giver], " ", frame.sides()[giver], "'s ",
                             operand.sliced ? "elements of " : "", operand.values.key);
  return ChangeCalls(workspace, std::move(change));
}

absl::StatusOr<WhatIf> ValueWhatIf(const Frame& frame, const Both<bool>& sides,
                                   const Operand& operand, const std::string& value) {
  float number = 0;
  if (!absl::SimpleAtof(value, &number)) return BadInput("\"", value, "\" is not a number");
  QP_ASSIGN_OR_RETURN(ValueChange change, ChangeTo(frame, operand.values, sides));
  for (const int64_t index : operand.selection.indices) change.elements.emplace_back(index, number);
  return WhatIf{absl::StrCat("Set ", ElementsName(operand), " = ", NumberText(number), " on ",
                             SidesText(frame, sides), " in ", StepText(frame)),
                std::move(change)};
}

Text Set(Workspace& workspace, Words words) {
  const Frame& frame = workspace.frame();
  if (!frame.graph() && !frame.listing()) return NeedsCalls("a what-if");
  const std::optional<int> side = SideNamed(frame, words);
  if (side || (!words.empty() && words[0] == "both")) words.erase(words.begin());
  const Both<bool> sides = {side.value_or(0) == 0, side.value_or(1) == 1};
  const std::string line = absl::StrJoin(words, " ");
  const size_t equals = line.rfind('=');
  const std::string name(absl::StripAsciiWhitespace(absl::string_view(line).substr(0, equals)));
  if (equals == std::string::npos || name.empty()) return BadInput("write set [SIDE] NAME = VALUE");
  const std::string value(absl::StripAsciiWhitespace(absl::string_view(line).substr(equals + 1)));

  const absl::StatusOr<Operand> operand = ReadOperand(workspace, name);
  if (!absl::IsNotFound(operand.status())) QP_RETURN_IF_ERROR(operand.status());
  if (frame.listing() != nullptr) return SetInCalls(workspace, sides, name, operand, value);
  QP_ASSIGN_OR_RETURN(WhatIf what_if, operand.ok() ? ValueWhatIf(frame, sides, *operand, value)
                                                   : AttributeWhatIf(workspace, sides, name, value,
                                                                     operand.status()));
  QP_ASSIGN_OR_RETURN(const std::string text, Apply(workspace, std::move(what_if)));
  return text + Outcome(workspace);
}

Text TakeTensor(Workspace& workspace, int giver, const std::string& name) {
  const Frame& frame = workspace.frame();
  QP_ASSIGN_OR_RETURN(const Operand operand, ReadOperand(workspace, name));
  const Values& values = operand.values;
  if (!values.sides[giver]) return BadInput(frame.sides()[giver], " does not hold ", values.key);
  QP_ASSIGN_OR_RETURN(ValueChange change, ChangeTo(frame, values, {giver == 1, giver == 0}));
  for (const int64_t index : operand.selection.indices) {
    change.elements.emplace_back(index, static_cast<float>((*values.sides[giver])[index]));
  }
  return Apply(
      workspace,
      {absl::StrCat("Gave ", frame.sides()[1 - giver], " ", frame.sides()[giver], "'s ",
                    operand.sliced ? "elements of " : "", values.key, " in ", StepText(frame)),
       std::move(change)});
}

// One tensor after the other, since each that is taken changes those that follow.
Text TakeLayer(Workspace& workspace, int giver, const std::string& layer) {
  std::string text;
  for (int stop = 0; stop < std::ssize(workspace.frame().stops()); ++stop) {
    const Stop at = workspace.frame().stops()[stop];
    if (!at.In(layer)) continue;
    if (!workspace.frame().FindingAt(stop, /*audit=*/false)) continue;
    QP_ASSIGN_OR_RETURN(const std::string taken, TakeTensor(workspace, giver, at.key));
    text += taken;
  }
  if (text.empty()) return BadInput("the sides do not diverge in ", layer, " in this step");
  return text;
}

Text Take(Workspace& workspace, const Words& words) {
  const Frame& frame = workspace.frame();
  if (!frame.graph() && !frame.listing()) return NeedsCalls("a what-if");
  const std::optional<int> giver = SideNamed(frame, words);
  if (!giver) {
    return BadInput("say whose value to take: ", frame.sides()[0], " or ", frame.sides()[1]);
  }
  const std::string name = words.size() > 1 ? words[1] : "";
  if (frame.listing() != nullptr) return TakeInCalls(workspace, *giver, name);
  const bool layer = !name.empty() && CheckLayer(frame, name).ok();
  QP_ASSIGN_OR_RETURN(const std::string text, layer ? TakeLayer(workspace, *giver, name)
                                                    : TakeTensor(workspace, *giver, name));
  return text + Outcome(workspace);
}

Text Undo(Workspace& workspace, const Words& words) {
  Timeline& timeline = workspace.timeline;
  const Words changes = timeline.Changes();
  if (!words.empty() && words[0] != "all") return BadInput("write `undo` or `undo all`");
  if (changes.empty()) return BadInput("there is no change to undo");
  std::string text;
  for (size_t undone = 1; undone <= (words.empty() ? 1 : changes.size()); ++undone) {
    timeline.Undo();
    text += Paragraph(workspace.terminal, "Undone: " + changes[changes.size() - undone], 0);
  }
  const StepContext context = workspace.frame().context();
  // A what-if may have run beyond the recorded run's end.
  if (context.step > timeline.last_step()) {
    QP_RETURN_IF_ERROR(workspace.cursor.GoTo(timeline.last_step(), workspace.cursor.focus()));
    return text + Here(workspace);
  }
  QP_ASSIGN_OR_RETURN(std::shared_ptr<Frame> frame, workspace.frame().probe()
                                                        ? timeline.ProbeAt(context, /*anew=*/true)
                                                        : timeline.At(context.step));
  workspace.cursor.Replace(std::move(frame));
  return text + Outcome(workspace);
}

}  // namespace

std::vector<Command> ChangeCommands() {
  return {
      {.name = "set",
       .arguments = "[SIDE] NAME = VALUE",
       .most_words = kManyWords,
       .summary = "Change a tensor or an attribute, and run this step again",
       .details = "A tensor changes in this step, and an attribute from this step on. Without a "
                  "side both change, and the referee follows the new attribute. `continue` then "
                  "runs on, even beyond the end of the dumps, which are never changed. "
                  "In result.debug(), NAME may be an argument of the call: set candidate max = 7.",
       .examples = {{"set static scale = 7.5", "One side's value"},
                    {"set fc1/weight[0, :] = 0", "Some elements, on both sides"},
                    {"set static fc1.input_quant/rate = 0.99", "One side's attribute"},
                    {"set optimizer/weight_decay = 0", "The optimizer's"}},
       .names = Command::Names::kTensors,
       .run = Set},
      {.name = "take",
       .arguments = "SIDE [TENSOR|LAYER]",
       .most_words = 2,
       .summary = "Give the other side this side's value, and run this step again",
       .examples = {{"take eager", "Static goes on from eager's value of the current tensor"},
                    {"take eager fc1", "From eager's value of all that diverges in fc1"}},
       .names = Command::Names::kTensors,
       .run = Take},
      {.name = "undo",
       .arguments = "[all]",
       .most_words = 1,
       .summary = "Take back the last change",
       .examples = {{"undo all", "Return to the run as it was"}},
       .keywords = {"all"},
       .run = Undo},
  };
}

}  // namespace qparity::debug
