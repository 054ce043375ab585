#include "compare/judge/diff/nan_watch.h"

#include <array>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

// Not "val_loss" or "best_loss", which may wait for their first value.
bool IsLoss(const std::string& key) {
  constexpr std::array kNames = {"loss", "losses", "train_loss", "training_loss", "total_loss"};
  for (const absl::string_view part : absl::StrSplit(key, absl::ByAnyChar("/:.()"))) {
    if (absl::c_any_of(kNames, [&](auto name) { return SameKeyword(part, name); })) return true;
  }
  return false;
}

}  // namespace

void NanWatch::Count(int64_t step, const std::string& key, const Census& census) {
  const bool gradient = absl::StrContains(key, "grad");
  step_.all.finite += census.finite;
  if (!gradient) {
    step_.without_gradients.finite += census.finite;
    step_.without_gradients.nans += census.nans;
  }
  if (census.finite > 0) {
    blank_since_.erase(key);
    ever_finite_.insert(key);
  }
  if (census.nans + census.infinite == 0) return;

  if (!step_.first_gap || (census.nans > 0 && step_.all.nans == 0)) step_.first_gap = {step, key};
  step_.all.nans += census.nans;
  if (census.finite == 0 && census.nans > 0) {
    if (census.nans + census.infinite > 1 || gradient) blank_since_.try_emplace(key, step);
    if (!gradient) step_.blank += census.nans;
  }
  // A mask, or a range that has seen nothing, is infinite from the start.
  if (census.finite == 0 && census.nans == 0 && (gradient || ever_finite_.contains(key))) {
    blank_since_.try_emplace(key, step);
  }
  // A history of losses ends in NaN once its run has gone there.
  if (!lost_ && !gradient && (census.finite == 0 || census.ends_in_nans) && IsLoss(key)) {
    lost_ = {step, key};
  }
}

void NanWatch::EndStep() {
  const Step ended = std::exchange(step_, {});
  const Census& values = ended.without_gradients;
  if (!lost_ && (ended.all.finite == 0 || values.nans > values.finite ||
                 (ended.blank > 0 && ended.blank >= ended.all.finite))) {
    lost_ = ended.first_gap;
  }
}

std::string NanWatch::Reason() const {
  std::optional<Place> first = lost_;
  for (const auto& [key, step] : blank_since_) {
    if (!first || step < first->step) first = {step, key};
  }
  if (!first) return "";
  return absl::StrCat("in step ", first->step, ", ", Printable(first->key),
                      " is NaN or infinite on both sides, which tests nothing; record a run that "
                      "stays finite, or accept that tensor if it is meant to be so");
}

}  // namespace qparity
