#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

namespace qparity {

// NaN against NaN shows nothing. This tells a run that has gone NaN from one with a stray NaN or
// a mask, by the floats on which two sides agreed.
class NanWatch {
 public:
  template <typename Values>
  void Add(int64_t step, const std::string& key, const Values& values) {
    Census census;
    for (const auto value : values) {
      ++(std::isfinite(value) ? census.finite : std::isnan(value) ? census.nans : census.infinite);
    }
    census.ends_in_nans = census.nans > 0 && std::isnan(*(values.end() - 1));
    Count(step, key, census);
  }
  // After the last Add of a step. What lies beside the steps needs none.
  void EndStep();

  // Why the sides cannot be said to agree; empty if they can.
  std::string Reason() const;

 private:
  struct Census {
    int64_t finite = 0;
    int64_t nans = 0;
    int64_t infinite = 0;
    bool ends_in_nans = false;
  };
  struct Place {
    int64_t step;
    std::string key;
  };
  struct Step {
    Census all;
    // Gradients overflow now and then under a loss scaler, which skips the step.
    Census without_gradients;
    // In tensors that have no finite element.
    int64_t blank = 0;
    std::optional<Place> first_gap;
  };

  void Count(int64_t step, const std::string& key, const Census& census);

  Step step_;
  // In the first step that tested nothing.
  std::optional<Place> lost_;
  // The tensors that have been nothing but NaN, or have overflowed, ever since some step.
  std::map<std::string, int64_t> blank_since_;
  std::set<std::string> ever_finite_;
};

}  // namespace qparity
