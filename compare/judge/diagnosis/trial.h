#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/oracles/numbers/array.h"

namespace qparity {

// What a hypothesis says that each of a trial's tensors should hold. Empty if it says nothing.
using Prediction = std::vector<referee::Expected>;

// A hypothesis that explains the numbers.
struct Fit {
  // From cause_ids.h.
  std::string cause;
  std::string explanation;
  // Set if it puts the fault into another layer than the one where it showed.
  std::string layer;
};

// Tests hypotheses against the tensors that one side gave in place of the declared ones.
class Trial {
 public:
  // `who` is the subject of the explanations. The tensors must outlive the trial.
  Trial(std::string who, std::vector<const Tensor*> actual, Prediction declared);

  const std::string& who() const { return who_; }
  const Tensor& actual(size_t index = 0) const { return *actual_[index]; }
  const Prediction& declared() const { return declared_; }

  // Whether it explains every element, and would not have explained the declared values as well.
  bool Explains(const Prediction& prediction) const;
  // Keeps the hypothesis if it does. `behaviour` follows the subject: "rounds ties to even".
  bool Test(const char* cause, const Prediction& prediction, const std::string& behaviour);
  // The first fit of each cause is the one that stays.
  void Keep(Fit fit);

  // The roundest number, searched for from `declared`, whose prediction explains every element.
  std::optional<double> FitNumber(const std::function<Prediction(double)>& predict,
                                  double declared) const;

  // One for each cause. More than one means that the numbers cannot tell them apart.
  const std::vector<Fit>& fits() const { return fits_; }

 private:
  std::optional<double> Estimate(const std::function<Prediction(double)>& predict,
                                 double start) const;

  std::string who_;
  std::vector<const Tensor*> actual_;
  Prediction declared_;
  // The first tensor that is not as declared, and how many of its elements are not.
  size_t first_wrong_ = 0;
  int64_t wrong_elements_ = 0;
  std::vector<Fit> fits_;
};

// Whether every element of `actual` is a correct float32 result for `expected`.
bool Matches(const Tensor& actual, const referee::Expected& expected);

// A prediction of one tensor.
Prediction Only(absl::StatusOr<referee::Expected> expected);

// "behaves as if rate were 0.99, not 0.9"
std::string AsIf(const std::string& name, const std::string& fitted, const std::string& declared);
// With as few digits as read back the same.
std::string FittedText(double value);

}  // namespace qparity
