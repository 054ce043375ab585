#include "compare/judge/diagnosis/trial.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "compare/judge/verdict/mismatch.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using referee::Expected;
using referee::kEpsilon;

constexpr int kMostIterations = 16;
// Some number explains any one element. With few of them, only a round number is evidence.
constexpr int64_t kManyElements = 8;
constexpr int kRoundDigits = 3;
constexpr int kFloatDigits = 9;

double ToDigits(double value, int digits) {
  return std::strtod(absl::StrFormat("%.*g", digits, value).c_str(), nullptr);
}

}  // namespace

Trial::Trial(std::string who, std::vector<const Tensor*> actual, Prediction declared)
    : who_(std::move(who)), actual_(std::move(actual)), declared_(std::move(declared)) {
  if (declared_.size() != actual_.size()) return;
  for (size_t i = 0; i < actual_.size(); ++i) {
    if (actual_[i]->shape() != declared_[i].value.shape) return;
    const std::optional<Mismatch> mismatch = FindMismatch(*actual_[i], declared_[i]);
    if (!mismatch) continue;
    first_wrong_ = i;
    wrong_elements_ = mismatch->count;
    return;
  }
}

bool Trial::Explains(const Prediction& prediction) const {
  if (wrong_elements_ == 0 || prediction.size() != actual_.size()) return false;
  for (size_t i = 0; i < actual_.size(); ++i) {
    if (!Matches(*actual_[i], prediction[i])) return false;
  }
  const referee::Array& right = declared_[first_wrong_].value;
  for (int64_t i = 0; i < right.size(); ++i) {
    if (!Meets(static_cast<float>(right[i]), prediction[first_wrong_], i)) return true;
  }
  return false;
}

bool Trial::Test(const char* cause, const Prediction& prediction, const std::string& behaviour) {
  if (!Explains(prediction)) return false;
  Keep({cause, absl::StrCat(who_, " ", behaviour)});
  return true;
}

void Trial::Keep(Fit fit) {
  const auto same = [&](const Fit& each) { return each.cause == fit.cause; };
  if (std::none_of(fits_.begin(), fits_.end(), same)) fits_.push_back(std::move(fit));
}

// Gauss-Newton on the first wrong tensor, with each element weighted by how well it is known.
std::optional<double> Trial::Estimate(const std::function<Prediction(double)>& predict,
                                      double start) const {
  const Tensor& actual = *actual_[first_wrong_];
  const Expected& declared = declared_[first_wrong_];
  const auto usable = [&](const Prediction& prediction) {
    return prediction.size() == actual_.size() &&
           prediction[first_wrong_].value.shape == actual.shape();
  };
  double value = start;
  double last_usable = start;
  for (int iteration = 0; iteration < kMostIterations; ++iteration) {
    const double nudge = value == 0 ? 1e-3 : -value / 100;
    const Both<Prediction> at = {predict(value), predict(value + nudge)};
    double along = 0;
    double length = 0;
    for (int64_t i = 0; usable(at[0]) && usable(at[1]) && i < actual.size(); ++i) {
      const double here = at[0][first_wrong_].value[i];
      const double doubt = declared.bound[i] + kEpsilon * (std::abs(actual[i]) + std::abs(here));
      const double slope = (at[1][first_wrong_].value[i] - here) / nudge / doubt;
      const double residual = (actual[i] - here) / doubt;
      if (!std::isfinite(slope) || !std::isfinite(residual)) continue;
      along += slope * residual;
      length += slope * slope;
    }
    if (length == 0) {
      // The search has left the values that the op accepts, or the number does not matter.
      if (value == last_usable) return std::nullopt;
      value = value < 0 ? last_usable / 8 : (value + last_usable) / 2;
      continue;
    }
    last_usable = value;
    value += along / length;
    if (std::abs(value - last_usable) <= 1e-9 * std::abs(value)) break;
  }
  return value;
}

std::optional<double> Trial::FitNumber(const std::function<Prediction(double)>& predict,
                                       double declared) const {
  if (wrong_elements_ == 0) return std::nullopt;
  const std::optional<double> estimate = Estimate(predict, declared);
  if (!estimate || !std::isfinite(*estimate)) return std::nullopt;
  std::vector<double> candidates;
  if (std::abs(*estimate) < std::abs(declared) / 100) candidates.push_back(0);
  const int most_digits = wrong_elements_ >= kManyElements ? kFloatDigits : kRoundDigits;
  for (int digits = 1; digits <= most_digits; ++digits) {
    candidates.push_back(ToDigits(*estimate, digits));
    // 0.9999 and 1.0001 are as round as 0.1.
    if (std::abs(*estimate - 1) < 0.1) {
      candidates.push_back(ToDigits(1 + ToDigits(*estimate - 1, digits), 12));
    }
  }
  for (const double candidate : candidates) {
    if (candidate != declared && Explains(predict(candidate))) return candidate;
  }
  return std::nullopt;
}

bool Matches(const Tensor& actual, const Expected& expected) {
  if (actual.shape() != expected.value.shape) return false;
  for (int64_t i = 0; i < actual.size(); ++i) {
    if (!Meets(actual[i], expected, i)) return false;
  }
  return true;
}

Prediction Only(absl::StatusOr<Expected> expected) {
  Prediction prediction;
  if (expected.ok()) prediction.push_back(*std::move(expected));
  return prediction;
}

std::string AsIf(const std::string& name, const std::string& fitted, const std::string& declared) {
  return absl::StrCat("behaves as if ", name, " were ", fitted, ", not ", declared);
}

std::string FittedText(double value) {
  for (int digits = 1; digits < 17; ++digits) {
    if (ToDigits(value, digits) == value)
      return absl::StrFormat("%.*g", std::max(digits, 6), value);
  }
  return SettingText(value);
}

}  // namespace qparity
