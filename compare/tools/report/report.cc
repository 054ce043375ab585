#include "compare/tools/report/report.h"

#include <algorithm>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "compare/judge/diff/audit.h"
#include "compare/judge/run/out_folder.h"
#include "compare/judge/run/stored_verdict.h"
#include "compare/judge/text/local_paths.h"
#include "compare/judge/text/verdict_text.h"
#include "compare/tools/report/page_data.h"
#include "engine/core/text.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity {

// The files in page/, which the build embeds.
extern const char kReportPageHtml[];
extern const char kReportPageCss[];
extern const char kReportPageJs[];

namespace report {
namespace {

// Steps share a column of the map until the page's data fits in this.
constexpr size_t kDataBudget = 4'500'000;
constexpr int64_t kFewestColumns = 100;

std::string Html(absl::string_view text) {
  return absl::StrReplaceAll(Printable(text),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

// A check from Python knows what its verdict is worth, and of any further findings.
absl::StatusOr<LabelledLines> LinesOf(const RunFolder& run) {
  Verdict verdict = WithoutLocalPaths(run.verdict);
  const DumpProperties& properties = run.dumps[0].reader->properties();
  if (!run.OneRun() || !properties.contains(kSummaryProperty)) return VerdictLines(verdict);
  QP_ASSIGN_OR_RETURN(const Verdict own, run.dumps[0].StoredVerdict(verdict.sides));
  verdict.worth = own.worth;
  if (verdict.first) verdict.later = own.later;
  LabelledLines lines = VerdictLines(verdict);
  // The command's flag cannot take a check past the finding that ended it.
  std::erase_if(lines, [](const auto& line) { return line.first == "if meant"; });
  if (verdict.first && own.worth) absl::c_move(WorthLines(*own.worth), std::back_inserter(lines));
  for (const absl::string_view line :
       absl::StrSplit(properties.find(kSummaryProperty)->second, '\n', absl::SkipEmpty())) {
    lines.push_back(absl::StrSplit(line, absl::MaxSplits('\t', 1)));
  }
  return lines;
}

// In the HTML itself, so that a viewer that runs no scripts still shows it.
absl::StatusOr<std::string> VerdictRows(const RunFolder& run, const std::string& next) {
  QP_ASSIGN_OR_RETURN(LabelledLines lines, LinesOf(run));
  const DumpProperties& properties = run.dumps[0].reader->properties();
  if (const auto fault = properties.find("fault"); fault != properties.end()) {
    lines.emplace_back("planted", fault->second);
  }
  std::string rows;
  for (const auto& [label, text] : lines) {
    absl::StrAppend(&rows, "<dt>", Html(label), "</dt><dd>", Html(text), "</dd>\n");
  }
  if (!next.empty()) absl::StrAppend(&rows, "<dt>next</dt><dd><code>", Html(next), "</code></dd>");
  return rows;
}

std::string LayersSection(const Verdict& verdict) {
  if (verdict.layers.empty()) return "";
  std::string rows;
  for (const LayerGap& each : verdict.layers) {
    const auto [layer, levels, sqnr] = CellsOf(each);
    const bool found = verdict.first && verdict.first->layer == layer;
    absl::StrAppend(&rows, found ? "<tr class=\"blamed\">" : "<tr>", "<td class=\"name\">",
                    Html(layer), "</td><td>", levels, "</td><td>", sqnr, "</td></tr>\n");
  }
  return absl::StrCat(
      "<section id=\"layers\"><h2>Each layer, on equal inputs</h2>\n<p class=\"note\">SQNR is the "
      "power of the trained values over that of the difference. Each figure is that of the layer's "
      "worst tensor.</p>\n<div><table><thead><tr><th>layer</th><th>levels off</th><th>SQNR</th>"
      "</tr></thead><tbody>\n",
      rows, "</tbody></table></div></section>");
}

// The first step, the middle one, the last that trains, and the finding's.
std::set<int64_t> StepsInDepth(const std::vector<StepContext>& steps, const Verdict& verdict) {
  if (steps.empty()) return {};
  std::set<int64_t> chosen = {steps.front().step, steps[steps.size() / 2].step};
  const auto trains = [](const StepContext& context) { return context.training(); };
  const auto last = std::find_if(steps.rbegin(), steps.rend(), trains);
  if (last != steps.rend()) chosen.insert(last->step);
  if (verdict.first) chosen.insert(verdict.first->step);
  return chosen;
}

Snapshot InDepth(const ComparedStep& stored, const Comparer& comparer,
                 const ReportOptions& options) {
  const PairJudge* judge = comparer.judge();
  if (stored.whole || judge == nullptr) return TakeSnapshot(stored, judge, "read from the dumps");
  absl::StatusOr<Both<StepRecord>> records = BadInput("the dumps are not of one scenario's run");
  if (options.replay) records = options.replay(stored.context.step);
  if (!records.ok()) {
    return TakeSnapshot(stored, judge,
                        absl::StrCat("stored in part, and it cannot be replayed: ",
                                     WithoutLocalPaths(records.status().message())));
  }
  const bool exact =
      Reproduces((*records)[0], stored.records[0]) && Reproduces((*records)[1], stored.records[1]);
  return TakeSnapshot(comparer.Replayed(*std::move(records)), judge,
                      exact ? "replayed, with the bits of every stored tensor"
                            : "replayed, with other bits than the run stored");
}

absl::StatusOr<std::string> Data(const RunFolder& run, const ReportOptions& options) {
  const Comparer comparer(run);
  const std::vector<StepContext> steps = comparer.Steps();
  const std::set<int64_t> in_depth = StepsInDepth(steps, run.verdict);
  History history(std::ssize(steps));
  std::vector<Snapshot> snapshots;
  LabelledLines modules;
  for (int64_t position = 0; position < std::ssize(steps); ++position) {
    QP_ASSIGN_OR_RETURN(const ComparedStep step, comparer.Stored(steps[position]));
    history.Add(position, step);
    if (run.OneRun() && !step.tensors.empty() && comparer.judge() == nullptr) {
      QP_ASSIGN_OR_RETURN(LabelledLines now,
                          calls::ReadModules(run.dumps[0], steps[position].step));
      if (!now.empty()) modules = std::move(now);
    }
    if (in_depth.contains(steps[position].step)) {
      snapshots.push_back(InDepth(step, comparer, options));
    }
    if (options.on_step) options.on_step(position + 1);
  }
  const Graph* graph = comparer.judge() ? &comparer.judge()->auditor(0).graph() : nullptr;
  for (;; history.Coarsen()) {
    std::string data = PageData(run, graph, modules, steps, history, snapshots);
    const bool few = std::ssize(steps) <= kFewestColumns * history.steps_per_column();
    if (data.size() <= kDataBudget || few) return data;
  }
}

}  // namespace
}  // namespace report

absl::StatusOr<std::string> ReportPage(const RunFolder& run, const ReportOptions& options) {
  QP_ASSIGN_OR_RETURN(const std::string data, report::Data(run, options));
  QP_ASSIGN_OR_RETURN(const std::string rows, report::VerdictRows(run, options.next));
  // One pass, so a name that looks like a placeholder stays as it is.
  return absl::StrReplaceAll(
      kReportPageHtml, {{"{{mark}}", kReportMark},
                        {"{{outcome}}", OutcomeName(run.verdict.outcome)},
                        {"{{headline}}", report::Html(Headline(WithoutLocalPaths(run.verdict)))},
                        {"{{folder}}", report::Html(WithoutLocalPaths(run.path.string()))},
                        {"{{verdict}}", rows},
                        {"{{layers}}", report::LayersSection(run.verdict)},
                        {"{{style}}", kReportPageCss},
                        {"{{data}}", data},
                        {"{{script}}", kReportPageJs}});
}

}  // namespace qparity
