#pragma once  // Public API.

#include <string>
#include <vector>

#include "engine/model/graph.h"

namespace qparity {

// The part of a step that makes a tensor.
enum class Phase {
  kStart,      // state as the step finds it
  kObserve,    // a buffer after its op updated it
  kForward,    // an op's output
  kBackward,   // a gradient that one op gives
  kSum,        // the sum of a value's gradient parts
  kOptimizer,  // a slot or parameter after its update
  kEnd,        // state as the step leaves it
};

const char* PhaseName(Phase phase);

// One tensor that an engine reports in a step.
struct Entry {
  std::string key;
  // The layer whose arithmetic made it.
  std::string layer;
  Phase phase = Phase::kForward;
  // kObserve, kForward, kBackward: an index into Graph::nodes.
  int node = -1;
  // kObserve: an index into Node::buffers. kBackward: an index into Node::inputs.
  int port = -1;
  // kBackward, kSum: the value that it is a gradient of. kOptimizer: the parameter.
  std::string subject;
};

// Every tensor that an engine reports in a step of this mode, causes before effects.
std::vector<Entry> Outline(const Graph& graph, Mode mode);

}  // namespace qparity
