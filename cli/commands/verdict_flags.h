#pragma once

#include <string>
#include <vector>

#include "cli/frame/command.h"
#include "compare/judge/text/ci_formats.h"
#include "qparity/compare.h"

// What the commands that give a verdict have in common.
namespace qparity::cli {

// `own`, then --rtol, --atol, --tolerance and --accept.
std::vector<Parameter> WithRuleFlags(std::vector<Parameter> own);
absl::StatusOr<Rules> RulesFrom(const Arguments& arguments);

// Splits "A=B" at its first `=`. `form` shows what was wanted, for the error.
absl::StatusOr<std::pair<std::string, std::string>> SplitPair(const std::string& flag,
                                                              const std::string& text,
                                                              const std::string& form);

// The command that opens a run's folder at its finding; empty if there is no finding.
std::string DebugCommandLine(const Verdict& verdict, const std::string& folder);

Parameter JUnitFlag();
// Fails if --junit names a file that is no JUnit report, before any time is spent.
absl::Status CheckCiFlags(const Arguments& arguments);
// Writes --junit's file, and under GitHub Actions an annotation on standard error.
absl::Status TellCi(const Arguments& arguments, const std::vector<CheckedCase>& cases);

// Gives `failure` back once CI has been told of it, or an earlier pass would stand for this check.
absl::Status TellCiOfFailure(const Arguments& arguments, const std::string& file,
                             const absl::Status& failure);

// The same for a command line that could not be parsed, as far as it shows --junit's file.
absl::Status TellCiOfBadUsage(const std::vector<std::string>& words, const absl::Status& failure);

// TellCi, then the verdict on `file` as text, or with --json as JSON. Returns the exit code.
absl::StatusOr<int> PrintVerdict(const Arguments& arguments, const std::string& file,
                                 const Verdict& verdict, const std::string& next = "");

}  // namespace qparity::cli
