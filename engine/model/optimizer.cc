#include <cmath>

#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/model.h"

namespace qparity {
namespace {

absl::Status CheckRanges(const Settings& settings) {
  for (const auto& [name, setting] : settings) {
    const double value = std::get<double>(setting);
    const bool fraction = name == "momentum" || name == "beta1" || name == "beta2";
    if (value >= 0 && value < (fraction ? 1 : INFINITY)) continue;
    return BadSetting(name, absl::StrCat(name, " must be 0 or more",
                                         fraction ? ", and below 1" : "", "; it is ", value));
  }
  return absl::OkStatus();
}

}  // namespace

const char* OptimizerType(const Optimizer& optimizer) {
  return std::visit([](const auto& each) -> const char* { return each.kType; }, optimizer);
}

Settings OptimizerSettings(const Optimizer& optimizer) {
  return std::visit([](const auto& each) { return WriteFields(each); }, optimizer);
}

absl::StatusOr<Optimizer> MakeOptimizer(absl::string_view type, const Settings& settings) {
  for (Optimizer optimizer : {Optimizer(Sgd{}), Optimizer(Adam{})}) {
    if (!SameKeyword(type, OptimizerType(optimizer))) continue;
    QP_RETURN_IF_ERROR(
        std::visit([&](auto& each) { return ReadFields(settings, each); }, optimizer));
    QP_RETURN_IF_ERROR(CheckRanges(OptimizerSettings(optimizer)));
    return optimizer;
  }
  return BadSetting("kind", absl::StrCat("unknown optimizer \"", type, "\"; ",
                                         Suggestion(type, {Sgd::kType, Adam::kType})));
}

std::vector<OptimizerSlot> OptimizerSlots(const Optimizer& optimizer) {
  if (const auto* sgd = std::get_if<Sgd>(&optimizer)) {
    if (sgd->momentum > 0) return {{"momentum"}};
    return {};
  }
  return {{"step", /*scalar=*/true}, {"exp_avg"}, {"exp_avg_sq"}};
}

}  // namespace qparity
