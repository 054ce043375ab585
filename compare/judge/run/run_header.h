#pragma once

#include <optional>
#include <string>

#include "compare/judge/pair/pair_judge.h"
#include "compare/storage/dump/dump.h"
#include "qparity/compare.h"

namespace qparity {

// What a dump says of the run that wrote it.
struct RunHeader {
  std::string side;
  // Equal in the two dumps of one run and in no others: their stored bounds are for each other.
  std::string run_id;
  bool lockstep = true;
  // 0 if the writer did not know.
  int64_t planned_steps = 0;
  // Empty for another framework's model, and for a graph with a quantizer that this program lacks.
  std::optional<Graph> graph;
  ElisionsByMode elided;
  Rules rules;
};

// A fresh run_id.
std::string NewRunId();

// `more` are further properties, such as the scenario.
DumpProperties WriteHeader(const RunHeader& header, DumpProperties more = {});
absl::StatusOr<RunHeader> ReadHeader(const DumpProperties& properties);

}  // namespace qparity
