#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/compare.h"

// Verdicts as CI systems read them.
namespace qparity {

// One scenario or pair of dumps that was checked.
struct CheckedCase {
  std::string name;
  std::string file;
  // An error stands for a case that could not run.
  absl::StatusOr<Verdict> verdict;
  double seconds = 0;
};

// A divergence is a <failure>. No verdict is an <error>, never a skip, so that it cannot pass.
std::string JUnitXml(const std::vector<CheckedCase>& cases);

// A workflow command of GitHub Actions, with its line break. Empty for a case that agrees.
std::string GitHubAnnotation(const CheckedCase& checked);

}  // namespace qparity
