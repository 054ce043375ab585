#include "compare/judge/run/run_header.h"

#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_format.h"
#include "engine/core/json.h"
#include "engine/model/graph_json.h"
#include "qparity/core.h"

namespace qparity {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ToleranceOverride, pattern, rtol, atol)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(AcceptedDifference, pattern, reason, cause)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rules, tolerances, accepted)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ElisionsByMode, train, eval)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(RunHeader, side, run_id, lockstep, planned_steps,
                                                elided, rules)

std::string NewRunId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

DumpProperties WriteHeader(const RunHeader& header, DumpProperties more) {
  more["run"] =
      nlohmann::json(header).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  if (header.graph) more["graph"] = GraphToJson(*header.graph);
  return more;
}

absl::StatusOr<RunHeader> ReadHeader(const DumpProperties& properties) {
  RunHeader header;
  if (const auto run = properties.find("run"); run != properties.end()) {
    try {
      const nlohmann::json json = nlohmann::json::parse(run->second);
      if (json.contains("planned_steps")) WholeFromJson(json.at("planned_steps"));
      header = json.get<RunHeader>();
    } catch (const std::exception& error) {
      return BadInput("its description of the run cannot be read (", error.what(),
                      "); record it again");
    }
  }
  if (const auto text = properties.find("graph"); text != properties.end()) {
    if (absl::StatusOr<Graph> graph = GraphFromJson(text->second); graph.ok()) {
      header.graph = *std::move(graph);
    }
  }
  return header;
}

}  // namespace qparity
