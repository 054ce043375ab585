#include "compare/tools/report/calls_data.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/core/text.h"

namespace qparity::report {
namespace {

constexpr int kCallsAround = 8;
constexpr int kSourceAround = 3;

nlohmann::json SiteJson(const calls::Program& program, const calls::Call* call) {
  if (call == nullptr) return nullptr;
  nlohmann::json around = nlohmann::json::array();
  if (call->file != calls::kNone) {
    for (const auto& [number, text] : program.files[call->file].lines) {
      if (std::abs(number - call->line) <= kSourceAround) around.push_back({number, text});
    }
  }
  return {{"op", Printable(call->site.op)},
          {"source", Printable(call->site.source)},
          {"code", Printable(call->site.code)},
          {"kernel", Printable(call->site.kernel)},
          {"text", Printable(call->text)},
          {"line", call->line},
          {"around", around}};
}

}  // namespace

nlohmann::json CallsJson(const calls::Listing& listing) {
  std::vector<const calls::Stop*> made;
  // Without a call to blame, they are those that lead up to the finding's tensor.
  int64_t centre = -1;
  for (const calls::Stop& stop : listing.stops) {
    if (stop.is_call) made.push_back(&stop);
    if (stop.finding == 0 && centre < 0) centre = std::max<int64_t>(0, std::ssize(made) - 1);
  }
  if (centre < 0 || made.empty()) return nullptr;
  nlohmann::json json = {{"title", Printable(listing.trails[0].title)},
                         {"trail", listing.trails[0].lines},
                         {"stops", nlohmann::json::array()},
                         {"kernels", nlohmann::json::array()}};
  const int64_t end = std::min(centre + kCallsAround + 1, std::ssize(made));
  for (int64_t i = std::max<int64_t>(0, centre - kCallsAround); i < end; ++i) {
    const calls::Stop& stop = *made[i];
    nlohmann::json row = {{"layer", Printable(stop.entry.layer)},
                          {"stage", Printable(stop.stage)},
                          {"blamed", stop.finding == 0},
                          {"notes", stop.notes}};
    for (const int side : {kFollower, kLeader}) {
      const calls::Program& program = listing.sides[side];
      const calls::Call* call = listing.CallAt(stop, side);
      row["sides"].push_back(SiteJson(program, call));
      if (stop.finding == 0 && call != nullptr && program.kernels.contains(call->site.kernel)) {
        json["kernels"].push_back(nlohmann::json::array(
            {Printable(call->site.kernel), program.kernels.at(call->site.kernel)}));
      }
    }
    json["stops"].push_back(std::move(row));
  }
  return json;
}

}  // namespace qparity::report
