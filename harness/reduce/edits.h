#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/reduce/case.h"

// The ways in which a case may get smaller. None knows whether it keeps the finding.
namespace qparity::reduce {

// A case that gives the finding, and what its run showed.
struct FailingCase {
  Case found_in;
  // The graph's node that the finding is in.
  std::string layer;
  // For each step, the outputs of the graph's nodes.
  std::vector<TensorMap> outputs;
};

struct Edit {
  // Takes a copy of the failing case, and leaves it to be fitted.
  std::function<void(Case&)> apply;
  Keep keep = Keep::kFirst;
};

// Lists edits of one kind, the boldest first. They may refer to the failing case.
using EditKind = std::vector<Edit> (*)(const FailingCase&);

// In the order in which they save most work.
std::vector<EditKind> EditKinds();

}  // namespace qparity::reduce
