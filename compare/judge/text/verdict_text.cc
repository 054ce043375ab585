#include "compare/judge/text/verdict_text.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "compare/judge/text/terminal.h"
#include "compare/judge/verdict/cause_ids.h"
#include "engine/core/text.h"
#include "qparity/compare.h"

namespace qparity {
namespace {

constexpr int kLabelWidth = 8;

std::string ValueText(double value) {
  const auto narrow = static_cast<float>(value);
  return narrow == value || std::isnan(value) ? NumberText(narrow)
                                              : absl::StrFormat("%.17g", value);
}

const char* PhaseText(Phase phase) {
  switch (phase) {
    case Phase::kStart:
      return "before the step";
    case Phase::kObserve:
      return "state update";
    case Phase::kForward:
      return "forward pass";
    case Phase::kBackward:
      return "backward pass";
    case Phase::kSum:
      return "sum of gradients";
    case Phase::kOptimizer:
      return "optimizer update";
    case Phase::kEnd:
      return "after the step";
  }
  return "";
}

std::string ValuesText(const Verdict& verdict, const Finding& finding) {
  if (!finding.detail.empty()) return finding.detail;
  std::vector<std::string> parts;
  for (const int side : {0, 1}) {
    if (verdict.sides[side].empty() || finding.judged_alone.value_or(side) != side) continue;
    parts.push_back(absl::StrCat(verdict.sides[side], " ", ValueText(finding.values[side])));
  }
  if (finding.kind == Finding::Kind::kAudit && finding.expected) {
    const char* oracle = finding.judged_alone ? "float64 " : "referee ";
    parts.push_back(oracle + ValueText(static_cast<float>(*finding.expected)));
  }
  const bool loose = finding.bound > 0 && std::isfinite(finding.bound);
  parts.push_back(loose ? absl::StrFormat("may differ by %.2g", finding.bound) : "must be equal");
  return absl::StrJoin(parts, "   ");
}

std::string WhereText(const Finding& finding) {
  std::string where = absl::StrCat(finding.tensor, ", ", PhaseText(finding.phase));
  if (finding.probe) absl::StrAppend(&where, ", on a probe's built input");
  if (finding.size > 1) {
    absl::StrAppend(&where, "; ", finding.differing, " of ", finding.size,
                    " elements, the worst at ", ShapeText(finding.element));
  }
  return where;
}

std::string CountsText(const Verdict& verdict, int64_t compared) {
  std::string counts = Counted(compared, "tensor");
  if (verdict.coverage)
    absl::StrAppend(&counts, "; ", Counted(verdict.near_ties, "near-tie"), " excused");
  if (verdict.elided > 0) absl::StrAppend(&counts, "; ", verdict.elided, " fused away");
  return counts;
}

std::string PlaceText(const Finding& finding) {
  return absl::StrCat("step ", finding.step, " (", ModeName(finding.mode), "), layer ",
                      finding.layer, finding.rank ? absl::StrCat(", rank ", *finding.rank) : "");
}

void AddCalls(const Finding& finding, LabelledLines& lines) {
  const std::string call = CallText(finding.call);
  if (!call.empty()) lines.emplace_back("op", call);
  if (!finding.other_call.op.empty()) lines.emplace_back("against", CallText(finding.other_call));
}

void AddLater(const Finding& finding, LabelledLines& lines) {
  lines.emplace_back("also", absl::StrCat(PlaceText(finding), ": ", WhereText(finding)));
  const std::string call = CallText(finding.call);
  if (!call.empty()) lines.emplace_back("", call);
  if (!finding.cause.empty()) {
    lines.emplace_back("", absl::StrCat(finding.explanation, " [", finding.cause, "]"));
  }
}

void AddFinding(const Verdict& verdict, const Finding& finding, LabelledLines& lines) {
  AddCalls(finding, lines);
  const absl::string_view name = NameOf(finding.tensor);
  lines.emplace_back(name.size() <= kLabelWidth ? name : "values", ValuesText(verdict, finding));
  if (!finding.scale.empty()) lines.emplace_back("", finding.scale);
  lines.emplace_back("where", WhereText(finding));
  absl::c_move(BlameLines(finding), std::back_inserter(lines));
  if (const int64_t before = verdict.steps - verdict.steps_after - 1; before > 0) {
    lines.emplace_back("before", absl::StrCat(Counted(before, "step"), " agreed (",
                                              CountsText(verdict, verdict.compared - 1), ")"));
  }
  if (verdict.steps_after > 0) {
    const bool searched = verdict.worth || verdict.outputs;
    const char* how = searched ? " searched for other findings" : " ran on, with no verdict";
    lines.emplace_back("after", Counted(verdict.steps_after, "step") + how);
  }
  // Other settings are no difference of one layer's.
  if (!finding.cause.empty() && finding.cause != cause::kSettingsDiffer) {
    const std::string rule = absl::StrCat(finding.layer, "[", finding.cause, "]=REASON");
    lines.emplace_back("if meant", "--accept " + ShellWord(rule));
  }
}

void AddRule(const RuleUse& use, LabelledLines& lines) {
  constexpr size_t kMostTensors = 24;
  const char* effect = use.let_through.empty() ? " replaced bounds" : " let through";
  lines.emplace_back("rule", use.rule + (use.matched ? effect : " matched nothing"));
  std::map<std::string, std::vector<std::string>> by_cause;
  for (const auto& [difference, step] : use.let_through) {
    by_cause[difference.first].push_back(absl::StrCat(difference.second, " from step ", step));
  }
  for (auto& [cause, tensors] : by_cause) {
    if (const size_t count = tensors.size(); count > kMostTensors) {
      tensors.resize(kMostTensors);
      tensors.push_back(absl::StrCat("and ", count - kMostTensors, " more, which the JSON lists"));
    }
    lines.emplace_back("", absl::StrCat("[", cause.empty() ? "cause unknown" : cause, "] ",
                                        absl::StrJoin(tensors, ", ")));
  }
  if (use.narrower.empty()) return;
  lines.emplace_back("", "it would hide any other fault there; accept only the cause you mean: " +
                             absl::StrJoin(use.narrower, " or "));
}

void AddCoverage(const Coverage& coverage, LabelledLines& lines) {
  std::vector<std::string> tested;
  std::vector<std::string> untested;
  const auto sort = [&](int64_t count, const char* noun) {
    if (count > 0) {
      tested.push_back(Counted(count, noun));
    } else {
      untested.push_back(absl::StrCat(noun, "s"));
    }
  };
  sort(coverage.eval_steps, "eval step");
  if (coverage.audited_steps > 0) {
    sort(coverage.ties, "exact tie");
    sort(coverage.clipped, "clipped value");
  }
  lines.emplace_back("referee", coverage.audited_steps == 0
                                    ? "switched off: a fault that both sides share would pass"
                                    : "checked scales and states in every step, and every op in " +
                                          Counted(coverage.audited_steps, "step"));
  if (!tested.empty()) lines.emplace_back("covered", absl::StrJoin(tested, ", "));
  if (!untested.empty()) {
    lines.emplace_back("gaps", "not tested on the data: " + absl::StrJoin(untested, ", "));
  }
  if (coverage.probed_quantizers > 0) {
    lines.emplace_back("probes", absl::StrCat(Counted(coverage.probed_quantizers, "quantizer"),
                                              " also fed built inputs, in training and in eval"));
  }
}

// Of each format's quantizers, those that lose the most.
void AddFormats(const std::vector<QuantizerUse>& quantizers, LabelledLines& lines) {
  constexpr size_t kMostShown = 3;
  std::map<std::string, std::vector<QuantizerUse>> by_format;
  for (const QuantizerUse& each : quantizers) {
    if (each.values > 0)
      by_format[each.format.empty() ? "integer levels" : each.format].push_back(each);
  }
  const auto percent = [](const QuantizerUse& use, int64_t count) {
    return 100 * static_cast<double>(count) / static_cast<double>(use.values);
  };
  for (auto& [format, uses] : by_format) {
    lines.emplace_back("format",
                       absl::StrCat(format, ": ", Counted(std::ssize(uses), "quantizer")));
    std::ranges::stable_sort(uses, std::greater(), [&](const QuantizerUse& use) {
      return percent(use, use.overflowed + use.flushed);
    });
    for (const QuantizerUse& use : absl::MakeConstSpan(uses).subspan(0, kMostShown)) {
      lines.emplace_back("",
                         absl::StrFormat("%s: %.3g%% overflow, %.3g%% flush to zero", use.layer,
                                         percent(use, use.overflowed), percent(use, use.flushed)));
    }
    if (uses.size() > kMostShown) lines.emplace_back("", "the others lose less; the JSON has each");
  }
}

std::string DriftText(const Drift& drift) {
  return absl::StrFormat(
      "at step %d the weights are %.2g%% apart, the gradients %.2g%% and the loss %.2g%%; drift "
      "alone is no fault",
      drift.step, 100 * drift.weights, 100 * drift.gradients, 100 * drift.loss);
}

std::string DecibelText(double sqnr_db) {
  return sqnr_db == INFINITY ? "equal" : absl::StrFormat("%.1f dB", sqnr_db);
}

std::string OutputGapText(const OutputGap& gap) {
  std::string text = "when each model runs on its own they are ";
  if (gap.sqnr_db == INFINITY) return text + "equal";
  absl::StrAppendFormat(&text, "up to %.3g apart (SQNR %s)", gap.largest, DecibelText(gap.sqnr_db));
  if (gap.predictions == 0) return text;
  return absl::StrCat(text, ", and the top class is the same in ", gap.same_class, " of ",
                      gap.predictions);
}

// Of a long table, the rows that are furthest apart and that of the finding.
std::vector<LayerGap> ShownLayers(const Verdict& verdict) {
  constexpr size_t kMostRows = 24;
  std::vector<size_t> order(verdict.layers.size());
  absl::c_iota(order, 0);
  const auto rank = [&](size_t index) {
    const LayerGap& gap = verdict.layers[index];
    const bool found = verdict.first && verdict.first->layer == gap.layer;
    return found || std::isnan(gap.sqnr_db) ? -INFINITY : gap.sqnr_db;
  };
  absl::c_stable_sort(order, [&](size_t a, size_t b) { return rank(a) < rank(b); });
  order.resize(std::min(order.size(), kMostRows));
  absl::c_sort(order);
  std::vector<LayerGap> shown;
  shown.reserve(order.size());
  for (const size_t index : order) shown.push_back(verdict.layers[index]);
  return shown;
}

std::string LayerTable(const Verdict& verdict) {
  const std::vector<LayerGap> shown = ShownLayers(verdict);
  std::vector<LayerCells> rows = {{"layer", "levels off", "SQNR"}};
  absl::c_transform(shown, std::back_inserter(rows), CellsOf);
  int width = 0;
  for (const LayerCells& row : rows) width = std::max(width, DisplayWidth(Printable(row[0])));
  std::string text;
  for (const auto& [layer, levels, sqnr] : rows) {
    absl::StrAppendFormat(&text, "  %s  %10s  %9s\n", Padded(Printable(layer), width), levels,
                          sqnr);
  }
  if (const size_t rest = verdict.layers.size() - shown.size(); rest > 0) {
    absl::StrAppend(&text, "  and ", rest, " more that are no further apart\n");
  }
  return text;
}

std::string Line(const Terminal& terminal, const std::string& label, const std::string& text) {
  const std::string padded = Padded(Printable(label), kLabelWidth);
  return absl::StrCat("  ", terminal.Paint(Style::kDim, padded), " ", text, "\n");
}

}  // namespace

std::string CallText(const CallSite& call) {
  std::vector<std::string> parts = {call.op, call.source, call.code};
  if (!call.kernel.empty()) absl::StrAppend(&parts[0], ", in kernel ", call.kernel);
  std::erase(parts, "");
  return absl::StrJoin(parts, "   ");
}

LayerCells CellsOf(const LayerGap& gap) {
  return {gap.layer, gap.quantized ? absl::StrFormat("%.3g%%", 100 * gap.levels_off) : "-",
          DecibelText(gap.sqnr_db)};
}

LabelledLines BlameLines(const Finding& finding) {
  LabelledLines lines;
  if (!finding.side_reason.empty()) {
    const std::string side = finding.side.empty() ? "unknown" : finding.side;
    lines.emplace_back("wrong", absl::StrCat(side, ": ", finding.side_reason));
  }
  if (!finding.cause.empty()) {
    lines.emplace_back("cause", absl::StrCat(finding.explanation, " [", finding.cause, "]"));
  } else if (!finding.explanation.empty()) {
    lines.emplace_back("cause", "unknown: " + finding.explanation);
  }
  if (!finding.pass_reason.empty()) {
    lines.emplace_back("pass", absl::StrCat(finding.pass, ": ", finding.pass_reason));
  } else if (!finding.pass.empty()) {
    lines.emplace_back("pass", absl::StrCat("the difference goes away without the compiler's \"",
                                            finding.pass, "\" pass"));
  }
  return lines;
}

LabelledLines WorthLines(const Worth& worth) {
  LabelledLines lines;
  int64_t total = 0;
  for (const auto& [oracle, count] : worth.calls) total += count;
  if (total == 0) return lines;
  std::vector<std::string> shares;
  for (const auto& [oracle, count] : worth.calls) {
    const double share = 100.0 * static_cast<double>(count) / static_cast<double>(total);
    shares.push_back(absl::StrFormat("%s %.3g%%", oracle, share));
  }
  lines.emplace_back("calls",
                     absl::StrCat(total, " examined in ", Counted(worth.examined_steps, "step"),
                                  ", by oracle: ", absl::StrJoin(shares, ", ")));
  if (!worth.without_oracle.empty()) {
    lines.emplace_back("", "no oracle knows " + absl::StrJoin(worth.without_oracle, ", "));
  }
  if (worth.op.empty()) return lines;
  lines.emplace_back(
      "finest", absl::StrFormat("a relative error of %.2g would have shown in half of them, "
                                "and one of %.2g in the least telling: %s in %s",
                                worth.median_error, worth.smallest_error, worth.op, worth.layer));
  return lines;
}

std::string Headline(const Verdict& verdict) {
  if (verdict.first) {
    return "DIVERGE at " + Printable(PlaceText(*verdict.first));
  }
  const std::string steps = Counted(verdict.steps, "step");
  if (verdict.outcome == Outcome::kInconclusive) return "INCONCLUSIVE after " + steps;
  const std::string second = verdict.sides[1].empty() ? "the referee" : verdict.sides[1];
  return Printable(absl::StrCat("AGREE over ", steps, ": ", verdict.sides[0], " and ", second));
}

LabelledLines VerdictLines(const Verdict& verdict) {
  LabelledLines lines;
  if (verdict.first) {
    AddFinding(verdict, *verdict.first, lines);
    for (const Finding& each : verdict.later) AddLater(each, lines);
  } else {
    if (!verdict.reason.empty()) lines.emplace_back("why", verdict.reason);
    lines.emplace_back("compared", CountsText(verdict, verdict.compared));
    if (verdict.coverage) AddCoverage(*verdict.coverage, lines);
    if (verdict.worth) absl::c_move(WorthLines(*verdict.worth), std::back_inserter(lines));
    AddFormats(verdict.quantizers, lines);
    if (verdict.drift) lines.emplace_back("drift", DriftText(*verdict.drift));
  }
  if (verdict.outputs) lines.emplace_back("outputs", OutputGapText(*verdict.outputs));
  for (const RuleUse& use : verdict.rules) AddRule(use, lines);
  for (const std::string& note : verdict.notes) lines.emplace_back("note", note);
  return lines;
}

std::string VerdictText(const Verdict& verdict, const Terminal& terminal, const LabelledLines& more,
                        const std::string& next) {
  LabelledLines lines = VerdictLines(verdict);
  lines.insert(lines.end(), more.begin(), more.end());

  Style style = verdict.outcome == Outcome::kAgree ? Style::kGood : Style::kWarning;
  if (verdict.first) style = Style::kBad;
  std::string text = terminal.Paint(style, Headline(verdict)) + "\n\n";
  for (const auto& [label, line] : lines) {
    text += Line(terminal, label, Wrap(Printable(line), terminal.width, kLabelWidth + 3));
  }
  if (!verdict.layers.empty()) absl::StrAppend(&text, "\n", LayerTable(verdict));
  // A command is never wrapped, so that it can be pasted.
  if (!next.empty()) absl::StrAppend(&text, "\n", Line(terminal, "next", Printable(next)));
  return text;
}

}  // namespace qparity
