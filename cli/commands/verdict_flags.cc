#include "cli/commands/verdict_flags.h"

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "cli/commands/output_file.h"
#include "compare/judge/text/local_paths.h"
#include "compare/judge/text/terminal.h"
#include "compare/judge/text/verdict_json.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

constexpr char kToleranceForm[] = "PATTERN=RTOL[,ATOL]";
constexpr char kAcceptForm[] = "PATTERN[CAUSE]=REASON";

absl::StatusOr<ToleranceOverride> ParseTolerance(const std::string& text) {
  QP_ASSIGN_OR_RETURN(const auto pair, SplitPair("--tolerance", text, kToleranceForm));
  const std::vector<std::string> numbers = absl::StrSplit(pair.second, ',');
  ToleranceOverride tolerance{pair.first};
  const auto read = [](const std::string& number, double& into) {
    return absl::SimpleAtod(number, &into) && into >= 0 && std::isfinite(into);
  };
  if (numbers.size() <= 2 && read(numbers[0], tolerance.rtol) &&
      (numbers.size() == 1 || read(numbers[1], tolerance.atol))) {
    return tolerance;
  }
  return BadInput("--tolerance ", text, ": write ", kToleranceForm, " with numbers of 0 or more");
}

CheckedCase Portable(const CheckedCase& local) {
  const absl::Status& status = local.verdict.status();
  return {WithoutLocalPaths(local.name), WithoutLocalPaths(local.file),
          status.ok() ? absl::StatusOr<Verdict>(WithoutLocalPaths(*local.verdict))
                      : absl::Status(status.code(), WithoutLocalPaths(status.message())),
          local.seconds};
}

}  // namespace

std::vector<Parameter> WithRuleFlags(std::vector<Parameter> own) {
  own.push_back({"--rtol", "Use this relative tolerance for every tensor", Takes::kNumber, "X"});
  own.push_back({"--atol", "Use this absolute tolerance for every tensor", Takes::kNumber, "X"});
  own.push_back({.name = "--tolerance",
                 .help = "Use a tolerance for the tensors or layers that match",
                 .takes = Takes::kText,
                 .placeholder = kToleranceForm,
                 .repeated = true});
  own.push_back(
      {.name = "--accept",
       .help =
           "Accept a known difference in the tensors or layers that match; without [CAUSE], any",
       .takes = Takes::kText,
       .placeholder = kAcceptForm,
       .repeated = true});
  return own;
}

absl::StatusOr<Rules> RulesFrom(const Arguments& arguments) {
  Rules rules;
  if (arguments.Has("--rtol") || arguments.Has("--atol")) {
    rules.tolerances.push_back({.rtol = arguments.Number("--rtol").value_or(0),
                                .atol = arguments.Number("--atol").value_or(0)});
  }
  for (const std::string& text : arguments.All("--tolerance")) {
    QP_ASSIGN_OR_RETURN(ToleranceOverride tolerance, ParseTolerance(text));
    rules.tolerances.push_back(std::move(tolerance));
  }
  for (const std::string& text : arguments.All("--accept")) {
    QP_ASSIGN_OR_RETURN(const auto pair, SplitPair("--accept", text, kAcceptForm));
    QP_ASSIGN_OR_RETURN(rules.accepted.emplace_back(),
                        At("--accept " + text, ParseAccepted(pair.first, pair.second)));
  }
  return rules;
}

absl::StatusOr<std::pair<std::string, std::string>> SplitPair(const std::string& flag,
                                                              const std::string& text,
                                                              const std::string& form) {
  std::pair<std::string, std::string> pair = absl::StrSplit(text, absl::MaxSplits('=', 1));
  if (pair.first.empty() || pair.second.empty()) return BadInput(flag, " ", text, ": write ", form);
  return pair;
}

std::string DebugCommandLine(const Verdict& verdict, const std::string& folder) {
  if (!verdict.first) return "";
  // Either would be taken for a flag.
  const std::string& layer = verdict.first->layer;
  return absl::StrCat("qparity debug ", ShellWord(folder.starts_with('-') ? "./" + folder : folder),
                      layer.starts_with('-') ? " --layer=" : " --layer ", ShellWord(layer),
                      " --step ", verdict.first->step);
}

Parameter JUnitFlag() { return {"--junit", "Also write a JUnit XML report", Takes::kPath, "FILE"}; }

absl::Status CheckCiFlags(const Arguments& arguments) {
  const std::optional<std::string> path = arguments.Text("--junit");
  std::error_code ignored;
  if (!path || !std::filesystem::is_regular_file(*path, ignored)) return absl::OkStatus();
  return CheckReplaceable(*path, "<testsuite name=\"qparity\"");
}

absl::Status TellCi(const Arguments& arguments, const std::vector<CheckedCase>& cases) {
  if (const char* actions = std::getenv("GITHUB_ACTIONS");
      actions && actions == std::string("true")) {
    for (const CheckedCase& each : cases) std::cerr << GitHubAnnotation(each);
  }
  const std::optional<std::string> path = arguments.Text("--junit");
  if (!path) return absl::OkStatus();
  QP_RETURN_IF_ERROR(CheckCiFlags(arguments));
  std::vector<CheckedCase> portable;
  portable.reserve(cases.size());
  for (const CheckedCase& each : cases) portable.push_back(Portable(each));
  return WriteOutput(*path, JUnitXml(portable));
}

absl::Status TellCiOfFailure(const Arguments& arguments, const std::string& file,
                             const absl::Status& failure) {
  const absl::Status told = TellCi(arguments, {{file, file, failure}});
  return told.ok() ? failure : At(failure.message(), told);
}

absl::Status TellCiOfBadUsage(const std::vector<std::string>& words, const absl::Status& failure) {
  std::vector<std::string> files;
  for (size_t i = 0; i < words.size() && words[i] != "--"; ++i) {
    absl::string_view word = words[i];
    if (absl::ConsumePrefix(&word, "--junit=")) files = {std::string(word)};
    if (i > 0 && words[i - 1] == "--junit" && !words[i].starts_with('-')) files = {words[i]};
  }
  if (files.empty()) return failure;
  return TellCiOfFailure(Arguments({{"--junit", files}}), "the command line", failure);
}

absl::StatusOr<int> PrintVerdict(const Arguments& arguments, const std::string& file,
                                 const Verdict& verdict, const std::string& next) {
  QP_RETURN_IF_ERROR(TellCi(arguments, {{file, file, verdict}}));
  std::cout << (arguments.Has("--json") ? VerdictJson(verdict) + "\n"
                                        : VerdictText(verdict, Terminal::Output(), {}, next));
  return ExitCode(verdict.outcome);
}

}  // namespace qparity::cli
