#include "cli/commands/run_output.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/commands/verdict_flags.h"
#include "compare/judge/text/verdict_json.h"
#include "engine/core/text.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string SidesText(const Verdict& check) { return check.sides[0] + " and " + check.sides[1]; }

Json StageJson(const StageResult& stage) {
  const auto or_null = [](std::optional<double> number) { return number ? Json(*number) : Json(); };
  Json json = {{"name", stage.name},
               {"verdict", OutcomeName(stage.verdict().outcome)},
               {"accuracy", or_null(stage.accuracy)},
               {"out", stage.out.string()},
               {"decisions", std::vector<std::string>(
                                 absl::StrSplit(stage.decisions, '\n', absl::SkipEmpty()))}};
  if (stage.int8_accuracy) json["int8_accuracy"] = *stage.int8_accuracy;
  if (stage.loss) json["loss"] = {{"first", (*stage.loss)[0]}, {"last", (*stage.loss)[1]}};
  if (!stage.exported.empty()) json["file"] = stage.exported.string();
  for (const Verdict& check : stage.checks) {
    json["checks"].push_back(Json::parse(VerdictJson(check)));
    json["checks"].back()["sides"] = check.sides;
  }
  return json;
}

std::string WithStages(const std::string& object, const std::vector<StageResult>& stages) {
  if (stages.empty()) return object;
  Json json = Json::parse(object);
  if (stages.back().verdict().first) json["first"]["stage"] = stages.back().name;
  for (const StageResult& stage : stages) json["stages"].push_back(StageJson(stage));
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// One row for each stage, and one more for each further check of it.
std::string StagesText(const std::vector<StageResult>& stages) {
  if (stages.empty()) return "";
  const auto row = [](absl::string_view name, absl::string_view verdict, absl::string_view steps,
                      absl::string_view accuracy, absl::string_view sides) {
    return absl::StrFormat("%-13s %-12s %6s  %8s  %s\n", name, verdict, steps, accuracy, sides);
  };
  std::string text = row("stage", "verdict", "steps", "accuracy", "compared");
  for (const StageResult& stage : stages) {
    for (const Verdict& check : stage.checks) {
      const bool first = &check == &stage.checks.front();
      std::optional<double> accuracy = first ? stage.accuracy : std::nullopt;
      if (check.sides[0] == kInt8Side) accuracy = stage.int8_accuracy;
      text += row(first ? stage.name : "", OutcomeName(check.outcome), absl::StrCat(check.steps),
                  accuracy ? absl::StrFormat("%.2f%%", 100 * *accuracy) : "", SidesText(check));
    }
  }
  return text + "\n";
}

std::string EntryJson(const SuiteEntry& entry) {
  const std::string scenario = entry.scenario.string();
  if (!entry.result.ok()) {
    return TextsJson(
        {{"scenario", scenario}, {"error", std::string(entry.result.status().message())}});
  }
  const RunResult& result = *entry.result;
  JsonFigures figures;
  if (result.loss) figures["loss"] = {{"first", (*result.loss)[0]}, {"last", (*result.loss)[1]}};
  if (const auto& accuracy = result.accuracy) {
    figures["accuracy"] = {{kEagerSide, (*accuracy)[0]}, {kStaticSide, (*accuracy)[1]}};
  }
  return WithStages(
      VerdictJson(result.verdict, figures, {{"scenario", scenario}, {"out", entry.out.string()}},
                  result.conventions),
      result.stages);
}

std::string ResultText(const RunResult& result, const std::string& out) {
  LabelledLines lines;
  for (const Convention& each : result.conventions) {
    lines.emplace_back(lines.empty() ? "follows" : "", ConventionText(each));
  }
  if (result.loss && !result.verdict.first) {
    lines.emplace_back("loss", absl::StrFormat("%.4g at the start, %.4g at the end",
                                               (*result.loss)[0], (*result.loss)[1]));
  }
  if (const auto& accuracy = result.accuracy) {
    lines.emplace_back("accuracy", absl::StrFormat("eager %.2f%%   static %.2f%%",
                                                   100 * (*accuracy)[0], 100 * (*accuracy)[1]));
  }
  // Only the engines' own check can be stepped through.
  const std::string next =
      result.verdict.sides == EngineNames() ? DebugCommandLine(result.verdict, out) : "";
  for (const StageResult& stage : result.stages) {
    for (const absl::string_view line : absl::StrSplit(stage.decisions, '\n')) {
      if (absl::StrContains(line, ": not fused")) lines.emplace_back("fusion", line);
    }
    if (!stage.exported.empty()) lines.emplace_back("exported", stage.exported.string());
    if (stage.verdict().first) lines.emplace_back("stage", stage.name);
  }
  if (!result.verdict.first && result.verdict.steps > 0) lines.emplace_back("dumps", out);
  return StagesText(result.stages) + VerdictText(result.verdict, Terminal::Output(), lines, next);
}

// One line for each scenario that agrees, the whole verdict for the others, then the counts.
std::string SuiteText(const std::vector<SuiteEntry>& entries) {
  std::map<std::string, int> counts;
  std::string agreeing;
  std::string others;
  for (const SuiteEntry& entry : entries) {
    const std::string name = Terminal::Output().Paint(Style::kBold, Printable(entry.name)) + ": ";
    ++counts[entry.result.ok() ? OutcomeName(entry.result->verdict.outcome) : "could not run"];
    if (!entry.result.ok()) {
      absl::StrAppend(&others, "\n", name, Printable(entry.result.status().message()), "\n");
    } else if (entry.result->verdict.outcome == Outcome::kAgree) {
      absl::StrAppend(&agreeing, name, Headline(entry.result->verdict), "\n");
    } else {
      absl::StrAppend(&others, "\n", name, ResultText(*entry.result, entry.out.string()));
    }
  }
  const auto count_text = [](std::string* out, const auto& count) {
    absl::StrAppend(out, count.second, " ", count.first);
  };
  return absl::StrCat(agreeing, others, "\n", Counted(std::ssize(entries), "scenario"), ": ",
                      absl::StrJoin(counts, ", ", count_text), "\n");
}

// Bad input comes first, then a divergence, then the lack of a verdict.
int SuiteExitCode(const std::vector<SuiteEntry>& entries) {
  for (const int code : {kBadInput, kDiverge, kInconclusive}) {
    const auto gives_it = [&](const SuiteEntry& entry) {
      return code == (entry.result.ok() ? ExitCode(entry.result->verdict.outcome) : kBadInput);
    };
    if (std::any_of(entries.begin(), entries.end(), gives_it)) return code;
  }
  return kAgree;
}

}  // namespace

absl::StatusOr<int> PrintSuite(const Arguments& arguments, const std::vector<SuiteEntry>& entries) {
  std::vector<CheckedCase> cases;
  std::vector<std::string> objects;
  for (const SuiteEntry& entry : entries) {
    cases.push_back(
        {entry.name, entry.scenario.string(),
         entry.result.ok() ? absl::StatusOr<Verdict>(entry.result->verdict) : entry.result.status(),
         entry.seconds});
    objects.push_back(EntryJson(entry));
  }
  QP_RETURN_IF_ERROR(TellCi(arguments, cases));
  const bool json = arguments.Has("--json");
  if (entries.size() > 1) {
    std::cout << (json ? "[" + absl::StrJoin(objects, ",\n") + "]\n" : SuiteText(entries));
  } else {
    const SuiteEntry& only = entries.front();
    QP_RETURN_IF_ERROR(only.result.status());
    std::cout << (json ? objects.front() + "\n" : ResultText(*only.result, only.out.string()));
  }
  return SuiteExitCode(entries);
}

}  // namespace qparity::cli
