#include <algorithm>
#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "compare/storage/dump/suffixes.h"
#include "compare/tools/debug/commands.h"
#include "compare/tools/debug/names.h"
#include "compare/tools/debug/npy.h"
#include "compare/tools/debug/views.h"
#include "compare/tools/debug/why.h"
#include "compare/tools/inspect/inspection_text.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using Row = std::vector<std::string>;
using Text = absl::StatusOr<std::string>;

constexpr int64_t kRowsOfTensor = 10;
constexpr int64_t kRowsOfSlice = 256;
constexpr int64_t kStepsOfHistory = 50;

// Takes a count off the end of the words, if one is there.
absl::StatusOr<int64_t> PopCount(Words& words, int64_t otherwise) {
  if (int64_t count = 0; words.size() < 2 && !absl::SimpleAtoi(First(words), &count)) {
    return otherwise;
  }
  const std::string last = words.back();
  words.pop_back();
  return ReadCount(last);
}

Text Print(Workspace& workspace, const Words& words) {
  Frame& frame = workspace.frame();
  const absl::StatusOr<Operand> operand = ReadOperand(workspace, First(words));
  if (absl::IsNotFound(operand.status()) && frame.graph() != nullptr) {
    const std::string layer(LayerOf(words[0]));
    const Settings settings =
        AttributesOf(*frame.graph(), layer.empty() ? workspace.cursor.stop().entry.layer : layer)
            .value_or(Settings());
    if (const auto found = settings.find(NameOf(words[0])); found != settings.end()) {
      return Paragraph(workspace.terminal, words[0] + " = " + SettingText(found->second));
    }
  }
  if (absl::IsNotFound(operand.status()) && workspace.cursor.stop().is_call()) {
    std::string text;
    for (const int side : {kFollower, kLeader}) {
      const calls::Call* call = frame.listing()->CallAt(*workspace.cursor.stop().listed, side);
      if (call == nullptr || !call->settings.contains(words[0])) continue;
      text += Paragraph(workspace.terminal, absl::StrCat(frame.sides()[side], ": ", words[0], " = ",
                                                         call->settings.at(words[0])));
    }
    if (!text.empty()) return text;
  }
  QP_RETURN_IF_ERROR(operand.status());
  return TitleText(frame, operand->values, workspace.terminal) +
         ElementsText(frame, operand->values, operand->selection.indices,
                      operand->sliced ? kRowsOfSlice : kRowsOfTensor, workspace.terminal);
}

Text Statistics(Workspace& workspace, const Words& words) {
  QP_ASSIGN_OR_RETURN(const Operand operand, ReadOperand(workspace, First(words)));
  return TitleText(workspace.frame(), operand.values, workspace.terminal) +
         StatisticsText(workspace.frame(), operand.values, operand.selection, workspace.terminal);
}

Text Histogram(Workspace& workspace, const Words& words) {
  const Stop& stop = workspace.cursor.stop();
  const bool at_state =
      stop.stage == Stage::kUpdate && workspace.frame().Quantizer(stop.entry.layer) != nullptr;
  QP_ASSIGN_OR_RETURN(
      const Operand operand,
      ReadOperand(workspace,
                  words.empty() && at_state ? Key(stop.entry.layer, kInputName) : First(words)));
  QP_ASSIGN_OR_RETURN(
      const std::string chart,
      HistogramText(workspace.frame(), operand.values, operand.selection, workspace.terminal));
  return TitleText(workspace.frame(), operand.values, workspace.terminal) + chart;
}

// Of the selected elements.
std::vector<int64_t> WorstOf(const Operand& operand, int64_t count) {
  if (!operand.sliced) return operand.values.Worst(count);
  const std::vector<int64_t>& chosen = operand.selection.indices;
  std::vector<int64_t> worst = operand.values.Worst(operand.values.size());
  std::erase_if(worst,
                [&](int64_t i) { return !std::binary_search(chosen.begin(), chosen.end(), i); });
  worst.resize(std::min<int64_t>(count, std::ssize(worst)));
  return worst;
}

Text Worst(Workspace& workspace, Words words) {
  QP_ASSIGN_OR_RETURN(const int64_t count, PopCount(words, kRowsOfTensor));
  QP_ASSIGN_OR_RETURN(const Operand operand, ReadOperand(workspace, First(words)));
  const std::string title = TitleText(workspace.frame(), operand.values, workspace.terminal);
  const std::vector<int64_t> worst = WorstOf(operand, count);
  if (worst.empty()) return title + Paragraph(workspace.terminal, "no element differs");
  return title + ElementsText(workspace.frame(), operand.values, worst, count, workspace.terminal);
}

Text FollowBack(Workspace& workspace, const Words& words) {
  // A finding need not have a tensor.
  if (words.empty() && workspace.frame().listing() != nullptr) {
    return Why(workspace.timeline, workspace.cursor.frame(), workspace.cursor.stop().key,
               std::nullopt, workspace.terminal);
  }
  QP_ASSIGN_OR_RETURN(const Operand operand, ReadOperand(workspace, First(words)));
  std::optional<int64_t> index;
  if (operand.sliced) {
    const std::vector<int64_t> worst = WorstOf(operand, 1);
    index = worst.empty() ? operand.selection.indices[0] : worst[0];
  }
  return Why(workspace.timeline, workspace.cursor.frame(), operand.values.key, index,
             workspace.terminal);
}

// Straight from the dumps where they hold it, which needs no replay and so no data.
absl::StatusOr<Both<std::optional<Tensor>>> TensorsAt(Workspace& workspace, int64_t step,
                                                      const std::string& key) {
  Both<std::optional<Tensor>> tensors;
  for (int side = 0; side < 2 && !workspace.timeline.Computes(step); ++side) {
    const StoredStep* here = workspace.frame().stored();
    const std::string as = here == nullptr ? key : here->StoredKey(side, key);
    absl::StatusOr<Tensor> stored =
        workspace.timeline.recording()->dumps()[side].reader->Read(step, as);
    if (stored.ok()) tensors[side] = *std::move(stored);
  }
  if (tensors[0] || tensors[1] || workspace.frame().stored() != nullptr) return tensors;
  QP_ASSIGN_OR_RETURN(const std::shared_ptr<Frame> frame, workspace.timeline.At(step));
  for (const int side : {0, 1}) {
    if (const Tensor* tensor = frame->records()[side].Find(key)) tensors[side] = *tensor;
  }
  return tensors;
}

// The value itself, or the largest magnitude.
double OneNumber(const Tensor& tensor, const std::vector<int64_t>& indices) {
  if (indices.size() == 1) return indices[0] < tensor.size() ? tensor[indices[0]] : NAN;
  double largest = 0;
  for (const int64_t index : indices) {
    if (index >= tensor.size()) break;
    if (std::isnan(tensor[index])) return NAN;
    largest = std::max<double>(largest, std::abs(tensor[index]));
  }
  return largest;
}

Text History(Workspace& workspace, Words words) {
  constexpr size_t kRowsShown = 5;
  QP_ASSIGN_OR_RETURN(const int64_t count, PopCount(words, kStepsOfHistory));
  QP_ASSIGN_OR_RETURN(const Operand operand, ReadOperand(workspace, First(words)));
  const Frame& frame = workspace.frame();
  const std::string& key = operand.values.key;
  if (frame.probe() || !frame.Holds(key)) {
    return BadInput("only tensors that the engines report in the run's own steps have a history");
  }
  if (const StoredStep* stored = frame.stored();
      stored &&
      (IsCallValue(stored->StoredKey(0, key)) || IsCallValue(stored->StoredKey(1, key)))) {
    return BadInput("a call's values have no history; name a scale, a buffer or a gradient");
  }
  Timeline& timeline = workspace.timeline;
  const Both<std::string> sides = {Printable(frame.sides()[0]), Printable(frame.sides()[1])};
  Both<std::vector<double>> curves;
  std::vector<Row> rows;
  std::string gap;
  const int64_t from = std::max(timeline.first_step(), frame.step() - (count - 1));
  for (std::optional<int64_t> step = from; step && *step <= frame.step() && !interrupted;
       step = timeline.Neighbour(*step, kForwards)) {
    const auto tensors = TensorsAt(workspace, *step, key);
    if (!tensors.ok()) gap = absl::StrCat("steps are left out: ", tensors.status().message());
    if (!tensors.ok() || (!(*tensors)[0] && !(*tensors)[1])) continue;
    Row& row = rows.emplace_back(Row{absl::StrCat(*step)});
    for (const int side : {0, 1}) {
      const std::optional<Tensor>& tensor = (*tensors)[side];
      if (tensor) curves[side].push_back(OneNumber(*tensor, operand.selection.indices));
      row.push_back(tensor ? ValueText(curves[side].back()) : "-");
    }
  }
  const Terminal& terminal = workspace.terminal;
  if (rows.empty()) return absl::CancelledError("interrupted");
  std::vector<Row> lines = {{operand.selection.indices.size() == 1 ? "value" : "max |x|",
                             absl::StrCat("steps ", rows.front()[0], " to ", rows.back()[0])}};
  for (const int side : {0, 1}) {
    lines.push_back({sides[side], Sparkline(curves[side], std::clamp(terminal.width - 16, 8, 60))});
  }
  rows.erase(rows.begin(), rows.end() - std::min(rows.size(), kRowsShown));
  rows.insert(rows.begin(), Row{"step", sides[0], sides[1]});
  return absl::StrCat(Paragraph(terminal, key), Table(terminal, std::move(lines)),
                      Table(terminal, std::move(rows)),
                      gap.empty() ? "" : Paragraph(terminal, gap));
}

Text Save(Workspace& workspace, Words words) {
  const Frame& frame = workspace.frame();
  const Words names = {frame.sides()[0], frame.sides()[1], frame.listing() ? "float64" : "referee"};
  std::string only;
  if (std::find(names.begin(), names.end(), First(words)) != names.end()) {
    only = words[0];
    words.erase(words.begin());
  }
  if (words.size() == 1 && words[0].ends_with(".npy")) words.insert(words.begin(), "");
  if (words.size() > 2) return BadInput("write save [SIDE] [TENSOR] [FILE]");
  QP_ASSIGN_OR_RETURN(const Operand operand, ReadOperand(workspace, First(words)));
  const Values& values = operand.values;
  // Names come from a dump, so they must not choose the folder.
  const auto flat = [](const std::string& name) { return absl::StrReplaceAll(name, {{"/", "."}}); };
  const std::string stem =
      words.size() == 2 ? std::string(absl::StripSuffix(words[1], ".npy")) : flat(values.key);
  const std::vector<const referee::Array*> arrays = {
      values.sides[0] ? &*values.sides[0] : nullptr, values.sides[1] ? &*values.sides[1] : nullptr,
      values.referee() != nullptr ? &values.referee()->value : nullptr};
  std::map<std::string, std::string> files;
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    if (arrays[i] == nullptr || (!only.empty() && only != names[i])) continue;
    const bool named = !only.empty() && words.size() == 2;
    const std::string path = absl::StrCat(stem, named ? "" : "." + flat(names[i]), ".npy");
    if (i < 2 && !values.remainders[i].empty()) {
      return BadInput("`save` writes floats, which cannot hold the integers of ", values.key,
                      "; read them with qparity.open or h5py");
    }
    files[path] = NpyBytes(*arrays[i], operand.selection, i == 2 || IsWide(values.types[i]));
    absl::StrAppend(&text, "Wrote ", Printable(path), "\n");
  }
  if (text.empty()) return BadInput(only, " does not hold ", values.key);
  QP_RETURN_IF_ERROR(WriteNpyFiles(files));
  return text;
}

}  // namespace

absl::StatusOr<Operand> ReadOperand(const Workspace& workspace, const std::string& word) {
  Frame& frame = workspace.frame();
  const int here = workspace.cursor.index();
  // A name may have brackets of its own.
  absl::StatusOr<std::string> key = Resolve(frame, here, word);
  const size_t bracket = key.ok() ? word.size() : std::min(word.rfind('['), word.size());
  if (bracket < word.size()) key = Resolve(frame, here, word.substr(0, bracket));
  QP_RETURN_IF_ERROR(key.status());
  Operand operand{.sliced = bracket < word.size()};
  QP_ASSIGN_OR_RETURN(operand.values, Look(frame, *key));
  QP_ASSIGN_OR_RETURN(operand.selection,
                      At(*key, Select(operand.values.shape, word.substr(bracket))));
  return operand;
}

std::vector<Command> LookCommands() {
  constexpr auto kTensors = Command::Names::kTensors;
  return {
      {.name = "print",
       .aliases = {"p"},
       .arguments = "[TENSOR]",
       .most_words = 1,
       .summary = "Show elements of both sides and the referee",
       .details = "Every command names a tensor in the same ways: by its key, by a layer for its "
                  "output, or by its name within the current layer, with a subscript as in NumPy. "
                  "Without a name it is the current stop's. A quantizer also has input, scaled, "
                  "clipped and level. At a call, its arguments go by their names.",
       .examples = {{"print scale", "The current quantizer's scale"},
                    {"print fc1/weight.grad[3, :8]", "Eight elements of a gradient"},
                    {"print state@before", "The state as this step found it"},
                    {"print fc1.input_quant/rate", "An attribute"}},
       .names = kTensors,
       .run = Print},
      {.name = "stats",
       .arguments = "[TENSOR]",
       .most_words = 1,
       .summary = "Show a tensor's statistics",
       .examples = {{"stats conv1/weight[0]", "Of one output channel"}},
       .names = kTensors,
       .run = Statistics},
      {.name = "hist",
       .aliases = {"histogram"},
       .arguments = "[TENSOR]",
       .most_words = 1,
       .summary = "Draw a histogram, with the quantization grid on it",
       .examples = {{"hist fc1.input_quant/input", "How well the levels cover the data"}},
       .names = kTensors,
       .run = Histogram},
      {.name = "worst",
       .arguments = "[TENSOR] [N]",
       .most_words = 2,
       .summary = "Show the elements that are furthest beyond their bound",
       .examples = {{"worst", "Of the current tensor"}, {"worst fc1/weight.grad 3", "Only three"}},
       .names = kTensors,
       .run = Worst},
      {.name = "why",
       .arguments = "[TENSOR]",
       .most_words = 1,
       .summary = "Follow a differing element back to its first cause",
       .examples = {{"why", "The current tensor's worst element"},
                    {"why fc3/output[0, 7]", "This element"}},
       .names = kTensors,
       .run = FollowBack},
      {.name = "history",
       .arguments = "[TENSOR] [N]",
       .most_words = 2,
       .summary = "Draw a tensor over the last steps",
       .examples = {{"history scale", "The last 50 steps"}, {"history loss 500", "The last 500"}},
       .names = kTensors,
       .run = History},
      {.name = "save",
       .arguments = "[SIDE] [TENSOR] [FILE]",
       .most_words = 3,
       .summary = "Write a tensor as .npy",
       .details = "Without a side it writes one file for each, and the referee's as float64.",
       .examples = {{"save fc1/output out", "out.eager.npy, out.static.npy and out.referee.npy"},
                    {"save static scale s.npy", "One file"}},
       .names = kTensors,
       .keywords = {"referee"},
       .run = Save},
  };
}

}  // namespace qparity::debug
