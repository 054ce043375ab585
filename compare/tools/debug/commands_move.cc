#include "absl/strings/numbers.h"
#include "compare/tools/debug/commands.h"
#include "compare/tools/debug/views.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using Stride = Cursor::Stride;

std::string Report(Workspace& workspace, const Cursor::Halt& halt) {
  const std::string reason =
      halt.reason.empty() ? "" : Paragraph(workspace.terminal, halt.reason, 0);
  return halt.moved ? reason + Here(workspace) : reason;
}

auto Moves(Stride stride, int direction) {
  return [=](Workspace& workspace, const Words& words) -> absl::StatusOr<std::string> {
    QP_ASSIGN_OR_RETURN(const int64_t count, ReadCount(words.empty() ? "1" : words[0]));
    Cursor::Halt halt;
    for (int64_t done = 0; done < count && halt.reason.empty(); ++done) {
      const absl::StatusOr<Cursor::Halt> next =
          workspace.cursor.Move(stride, direction, workspace.triggers);
      if (!next.ok() && done == 0) return next.status();
      halt = next.value_or(
          Cursor::Halt{absl::StrCat("Stopped early: ", next.status().message(), ".")});
    }
    return Report(workspace, halt);
  };
}

auto Continues(int direction) {
  return [=](Workspace& workspace, const Words& /*words*/) -> absl::StatusOr<std::string> {
    return Report(workspace, workspace.cursor.Continue(direction, workspace.triggers));
  };
}

absl::StatusOr<std::string> GoToDivergence(Workspace& workspace) {
  Timeline& timeline = workspace.timeline;
  std::optional<int64_t> step = timeline.first_step();
  if (timeline.recording() != nullptr) {
    QP_ASSIGN_OR_RETURN(step, timeline.recording()->DivergingStep());
    if (!step) return BadInput("the recorded run has no divergence");
  }
  QP_RETURN_IF_ERROR(workspace.cursor.GoTo(*step, kEveryLayer));
  if (workspace.frame().FindingAt(workspace.cursor.index())) return Here(workspace);
  return Report(workspace, workspace.cursor.Continue(kForwards, DefaultTriggers()));
}

absl::StatusOr<std::string> GoTo(Workspace& workspace, Words words) {
  Cursor& cursor = workspace.cursor;
  if (words.size() > 1 && words[0] == "step") words.erase(words.begin());
  const std::string where = words.empty() ? "" : words[0];
  if (where == "divergence") return GoToDivergence(workspace);
  int64_t step = 0;
  if (where == "probe") {
    QP_RETURN_IF_ERROR(cursor.GoToProbe());
  } else if (absl::SimpleAtoi(where, &step)) {
    const bool relative = where[0] == '+' || where[0] == '-';
    if (relative && __builtin_add_overflow(step, workspace.frame().step(), &step)) {
      return BadInput("the run has no step that far away");
    }
    QP_RETURN_IF_ERROR(cursor.GoTo(step, words.size() > 1 ? words[1] : cursor.focus()));
  } else {
    return BadInput("go to a step's number, +N, -N, `divergence` or `probe`");
  }
  return Here(workspace);
}

absl::StatusOr<std::string> Focus(Workspace& workspace, const Words& words) {
  Cursor& cursor = workspace.cursor;
  if (!words.empty() && words[0] == "all") {
    cursor.Unfocus();
  } else if (!words.empty()) {
    QP_RETURN_IF_ERROR(cursor.GoTo(workspace.frame().step(), words[0]));
    return Here(workspace);
  }
  if (cursor.focus() == kEveryLayer) return "Stepping goes through every layer.\n";
  return absl::StrCat("Stepping keeps to ", Printable(cursor.focus()),
                      "; `layer all` lifts that.\n");
}

auto Adds(bool watch) {
  return [=](Workspace& workspace, Words words) -> absl::StatusOr<std::string> {
    if (words.empty() && watch) return BadInput("say what to watch; see `help watch`");
    if (words.empty()) words = {"layer", workspace.cursor.stop().entry.layer};
    QP_ASSIGN_OR_RETURN(Trigger trigger, ParseTrigger(words, watch, workspace.cursor.model()));
    if (trigger.step > workspace.timeline.last_step()) {
      return BadInput("the run ends with step ", workspace.timeline.last_step());
    }
    const int number = ++workspace.last_trigger;
    workspace.triggers[number] = std::move(trigger);
    return absl::StrCat(watch ? "Watchpoint " : "Breakpoint ", number, ": ",
                        Printable(workspace.triggers[number].text), "\n");
  };
}

absl::StatusOr<std::string> Delete(Workspace& workspace, const Words& words) {
  Triggers kept = workspace.triggers;
  if (words.empty()) std::erase_if(kept, [](const auto& each) { return each.first != 0; });
  for (const std::string& word : words) {
    int number = 0;
    if (!absl::SimpleAtoi(word, &number) || kept.erase(number) == 0) {
      return BadInput("there is no breakpoint ", word, "; `info breakpoints` lists them");
    }
  }
  const int64_t deleted = std::ssize(workspace.triggers) - std::ssize(kept);
  workspace.triggers = std::move(kept);
  return absl::StrCat("Deleted ", Counted(deleted, "breakpoint"), ".\n");
}

Command Mover(std::string name, Words aliases, std::string summary, std::string details,
              Stride stride, int direction) {
  return {.name = name,
          .aliases = std::move(aliases),
          .arguments = "[N]",
          .most_words = 1,
          .summary = std::move(summary),
          .details = std::move(details),
          .examples = {{name + " 3", "Do it three times"}},
          .repeats = true,
          .run = Moves(stride, direction)};
}

}  // namespace

std::string Here(Workspace& workspace) {
  Frame& frame = workspace.frame();
  const Terminal& terminal = workspace.terminal;
  const Stop& stop = workspace.cursor.stop();
  std::string text = StopText(frame, workspace.cursor.index(), terminal);
  const std::string note = frame.note().empty() ? "" : absl::StrCat(frame.step(), frame.note());
  if (std::exchange(workspace.noted, note) != note && !note.empty()) {
    text += Labelled(terminal, "note", frame.note());
  }
  const absl::StatusOr<std::vector<Instruction>> lines = workspace.timeline.OpList(frame);
  const std::optional<int> line = lines.ok() ? LineOf(*lines, stop) : std::nullopt;
  if (!line) return text;
  if (!frame.elided().contains(stop.key)) {
    return text + ListingText(*lines, *line, *line + 1, line, terminal);
  }
  return absl::StrCat(
      text,
      Paragraph(terminal, absl::StrCat("inside instruction ", *line, ", which the \"",
                                       frame.elided().at(stop.key), "\" pass made:")),
      ListingText(*lines, *line - 2, *line + 3, line, terminal));
}

absl::StatusOr<int64_t> ReadCount(const std::string& word) {
  int64_t count = 0;
  if (absl::SimpleAtoi(word, &count) && count > 0) return count;
  return BadInput("\"", word, "\" is not a count of 1 or more");
}

std::vector<Command> MoveCommands() {
  return {
      Mover("step", {"s"}, "Go to the next stop, into quantizers and fused instructions",
            "A quantizer's stops are observe, update, scale, clip, round and dequantize. The op "
            "itself follows, then its backward pass and its optimizer update, then the next step.",
            Stride::kStop, kForwards),
      Mover("next", {"n"}, "Go to the next output, gradient or new parameter",
            "It passes over the inside of quantizers and fused instructions, unless something "
            "diverges there.",
            Stride::kResult, kForwards),
      Mover("stepi", {"si"}, "Go to the next instruction of the op list that reports a tensor", "",
            Stride::kInstruction, kForwards),
      Mover("finish", {"fin"},
            "Go to the end of this layer's forward pass, backward pass or update", "",
            Stride::kPass, kForwards),
      {.name = "continue",
       .aliases = {"c", "run"},
       .summary = "Run on to the next divergence, breakpoint or watchpoint",
       .details = "It goes through every layer. Ctrl-C stops it.",
       .examples = {{"continue", "Find the next divergence"}},
       .repeats = true,
       .run = Continues(kForwards)},
      Mover("back", {"reverse-step", "rs"}, "Go back one stop", "", Stride::kStop, kBackwards),
      Mover("reverse-next", {"rn"}, "Go back to the last output, gradient or new parameter", "",
            Stride::kResult, kBackwards),
      {.name = "reverse-continue",
       .aliases = {"rc"},
       .summary = "Run backwards to a divergence, breakpoint or watchpoint",
       .examples = {{"reverse-continue", "Find where a watchpoint last held"}},
       .repeats = true,
       .run = Continues(kBackwards)},
      {.name = "goto",
       .aliases = {"g"},
       .arguments = "STEP [LAYER]",
       .most_words = 3,
       .summary = "Go to any training step",
       .details = "It lands on the step's first divergence, if it has one.",
       .examples = {{"goto 900", "Go to step 900"},
                    {"goto -1 fc1", "Go to fc1 in the step before"},
                    {"goto divergence", "Go to the run's first divergence"},
                    {"goto probe",
                     "Feed this step's quantizers built inputs: ties and infinities"}},
       .names = Command::Names::kLayers,
       .keywords = {"divergence", "probe"},
       .run = GoTo},
      {.name = "layer",
       .arguments = "[LAYER|all]",
       .most_words = 1,
       .summary = "Go to a layer, and keep stepping within it",
       .details = "A layer covers its quantizers, and may be a pattern.",
       .examples = {{"layer fc1", "Step through fc1, fc1.input_quant and fc1.weight_quant"},
                    {"layer *.weight_quant", "Step through every weight quantizer"},
                    {"layer all", "Step through the whole model"}},
       .names = Command::Names::kLayers,
       .keywords = {"all"},
       .run = Focus},
  };
}

std::vector<Command> BreakCommands() {
  return {
      {.name = "break",
       .aliases = {"b"},
       .arguments = "[LAYER] [PHASE] [step N]",
       .most_words = kManyWords,
       .summary = "Stop on entering a layer, a phase or a step",
       .details = "The phases are forward, backward and optimizer, and inside a quantizer observe, "
                  "update, scale, clip, round and dequantize. `train` and `eval` choose a mode. "
                  "Where a word is ambiguous, put `layer` or `phase` before it.",
       .examples = {{"break fc1", "In each pass of fc1"},
                    {"break fc1 backward", "Only in its backward pass"},
                    {"break step 40", "At the start of step 40"},
                    {"break round eval", "Wherever a quantizer rounds in an eval step"}},
       .names = Command::Names::kLayers,
       .keywords = TriggerWords(false),
       .run = Adds(false)},
      {.name = "watch",
       .arguments = "[TENSOR|LAYER] CONDITION",
       .most_words = kManyWords,
       .summary = "Stop where a condition holds",
       .details = "The conditions are: differs (in any bit), diverges (beyond its bound), wrong "
                  "(asks the referee about every op), changes, nan, inf, clipped > SHARE, > X and "
                  "< X. A phase, a step or a mode narrows it, as for `break`.",
       .examples = {{"watch scale differs", "Any scale is not the same on both sides"},
                    {"watch nan", "A NaN appears"},
                    {"watch fc1 clipped > 5%",
                     "One of fc1's quantizers clips over 5% of its input"},
                    {"watch state changes eval", "An observer moves during evaluation"},
                    {"watch loss/output < 1", "The loss falls below 1"}},
       .names = Command::Names::kTensors,
       .keywords = TriggerWords(true),
       .run = Adds(true)},
      {.name = "delete",
       .aliases = {"d"},
       .arguments = "[N...]",
       .most_words = kManyWords,
       .summary = "Delete breakpoints and watchpoints",
       .examples = {{"delete", "Delete all of yours"},
                    {"delete 0", "No longer stop at divergences; `watch divergence` does again"}},
       .run = Delete},
  };
}

}  // namespace qparity::debug
