#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "compare/tools/debug/call_views.h"
#include "compare/tools/debug/commands.h"
#include "compare/tools/debug/views.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using Row = std::vector<std::string>;
using Text = absl::StatusOr<std::string>;

Text List(Workspace& workspace, const Words& words) {
  constexpr int kAround = 5;
  if (workspace.frame().listing() != nullptr) {
    return CodeText(workspace.frame(), workspace.cursor.stop(), First(words), workspace.terminal);
  }
  QP_ASSIGN_OR_RETURN(const std::vector<Instruction> lines,
                      workspace.timeline.OpList(workspace.frame()));
  const std::optional<int> current = LineOf(lines, workspace.cursor.stop());
  const auto size = static_cast<int>(lines.size());
  if (First(words) == "all") return ListingText(lines, 0, size, current, workspace.terminal);
  int centre = current.value_or(0);
  if (!words.empty() && (!absl::SimpleAtoi(words[0], &centre) || centre < 0 || centre >= size)) {
    return BadInput("give a line from 0 to ", size - 1, ", or `all`");
  }
  return ListingText(lines, centre - kAround, centre + kAround + 1, current, workspace.terminal);
}

std::string Mark(Frame& frame, int stop, const Terminal& terminal) {
  if (frame.FindingAt(stop)) return terminal.Paint(Style::kBad, "DIVERGES");
  return frame.elided().contains(frame.stops()[stop].key) ? "fused away" : "";
}

std::string StopsOf(Workspace& workspace, const std::string& layer) {
  Frame& frame = workspace.frame();
  std::vector<Row> rows = {{"", "phase", "tensor"}};
  for (int index = 0; index < std::ssize(frame.stops()); ++index) {
    const Stop& stop = frame.stops()[index];
    if (!stop.In(layer) || (stop.quiet && !frame.FindingAt(index))) continue;
    rows.push_back({index == workspace.cursor.index() ? "=>" : "", StageName(stop.stage),
                    Printable(stop.key), Mark(frame, index, workspace.terminal)});
  }
  return Table(workspace.terminal, std::move(rows));
}

Text Where(Workspace& workspace, const Words& /*words*/) {
  const Stop& stop = workspace.cursor.stop();
  const std::string& focus = workspace.cursor.focus();
  const bool within = focus != kEveryLayer && stop.In(focus);
  return PlaceText(workspace.frame(), stop, workspace.terminal) +
         StopsOf(workspace, within ? focus : std::string(OwnerOf(stop.entry.layer)));
}

std::string LayersText(Workspace& workspace) {
  const Frame& model = workspace.cursor.model();
  std::string text;
  for (const std::string& layer : model.Layers()) {
    const Node* node = model.graph() == nullptr ? nullptr : model.graph()->FindNode(layer);
    text += Paragraph(workspace.terminal,
                      node == nullptr ? layer
                                      : absl::StrCat(layer, "  ", OpType(node->op), "(",
                                                     SettingsText(OpSettings(node->op)), ")"),
                      OwnerOf(layer) == layer ? 2 : 4);
  }
  return text;
}

std::string DivergencesText(Workspace& workspace) {
  Frame& frame = workspace.frame();
  std::vector<Row> rows = {{"tensor", "elements", "wrong", "cause"}};
  for (int stop = 0; stop < std::ssize(frame.stops()); ++stop) {
    const std::optional<Finding>& finding = frame.FindingAt(stop);
    if (!finding) continue;
    rows.push_back({Printable(frame.stops()[stop].key),
                    absl::StrCat(finding->differing, " of ", finding->size),
                    Printable(finding->side), finding->cause});
  }
  if (rows.size() == 1 && frame.listing() != nullptr && !frame.listing()->findings.empty()) {
    return "The finding has gone or is excused. What comes after it is not judged.\n";
  }
  if (rows.size() == 1) return absl::StrCat("Nothing diverges in ", StepText(frame), ".\n");
  return Table(workspace.terminal, std::move(rows));
}

Words InfoTopics() { return {"breakpoints", "changes", "divergences", "layers", "tensors"}; }

Text Info(Workspace& workspace, const Words& words) {
  const auto asks = [&](absl::string_view topic) {
    return !words.empty() && absl::StartsWith(topic, words[0]);
  };
  if (asks("layers")) return LayersText(workspace);
  if (asks("divergences")) return DivergencesText(workspace);
  if (asks("tensors")) {
    const std::string layer = words.size() > 1 ? words[1] : workspace.cursor.focus();
    QP_RETURN_IF_ERROR(CheckLayer(workspace.cursor.model(), layer));
    return StopsOf(workspace, layer);
  }
  std::string text;
  if (asks("breakpoints") || asks("watchpoints")) {
    for (const auto& [number, trigger] : workspace.triggers) {
      text += Labelled(workspace.terminal,
                       absl::StrCat(number, trigger.watches() ? " watch" : " break"), trigger.text);
    }
  } else if (asks("changes")) {
    for (const std::string& change : workspace.timeline.Changes()) {
      text += Paragraph(workspace.terminal, change);
    }
  } else {
    return BadInput("info on what? ", Suggestion(First(words), InfoTopics()));
  }
  return text.empty() ? "There are none.\n" : text;
}

}  // namespace

std::vector<Command> SurveyCommands() {
  return {
      {.name = "list",
       .aliases = {"l"},
       .arguments = "[LINE|all|source|program|kernel]",
       .most_words = 1,
       .summary = "Show the source, the static program or the generated kernel",
       .details = "`list kernel` shows all of the code that the compiler generated for this call. "
                  "Our own engines have only the program.",
       .examples = {{"list", "Around the current line"}, {"list all", "The whole step"}},
       .keywords = {"all", "source", "program", "kernel"},
       .run = List},
      {.name = "frame",
       .aliases = {"f"},
       .summary = "Show the current stop again",
       .examples = {{"frame", "After looking around"}},
       .run = [](Workspace& workspace, const Words& /*words*/) -> Text { return Here(workspace); }},
      {.name = "where",
       .aliases = {"bt", "backtrace"},
       .summary = "Show this layer's stops, and which of them diverge",
       .examples = {{"where", "See what came before and what follows"}},
       .run = Where},
      {.name = "info",
       .aliases = {"i"},
       .arguments = "TOPIC",
       .most_words = 2,
       .summary = "List breakpoints, changes, divergences, layers or tensors",
       .examples = {{"info divergences", "Everything that diverges in this step"},
                    {"info layers", "Each layer with its attributes"},
                    {"info tensors fc1", "The tensors of one layer"}},
       .keywords = InfoTopics(),
       .run = Info},
  };
}

}  // namespace qparity::debug
