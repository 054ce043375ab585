#pragma once

#include <string>

#include "compare/judge/verdict/auditor.h"
#include "compare/judge/verdict/judge.h"

namespace qparity {

// One side of a step in which something was found. With an empty name it stands for no side.
struct SideRun {
  std::string name;
  const Auditor* auditor = nullptr;
  const StepRecord* record = nullptr;
  const Elisions* elided = nullptr;
};

// Completes a finding from the recorded numbers alone: which side is wrong, and why.
Finding Diagnose(Difference difference, const Both<SideRun>& side_runs);

// If several causes fit `open`, and another finding in its layer has just one of them: takes that.
void SettleCause(const Finding& other, Finding& open);

}  // namespace qparity
