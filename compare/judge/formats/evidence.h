#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "compare/judge/formats/traits.h"
#include "compare/oracles/numbers/array.h"

namespace qparity::formats {

// One call of a quantizer. The input is finite, and the tensors must outlive what is given them.
struct Sample {
  ConstView x;
  ConstView y;
  // What a format with a history took its scale from. If it is 0, the best fit is taken.
  double amax = 0;
};

// How the elements stand to a format.
struct Tally {
  int64_t elements = 0;
  // No rounding error in the quantizer's arithmetic would explain these.
  int64_t misfits = 0;
  // One would, since they or their scale lie near a tie.
  int64_t near_ties = 0;
  // Those that lie on a tie in any arithmetic, and that the format's rule does not explain.
  int64_t ties = 0;
  int64_t ties_missed = 0;
  int64_t overflowed = 0;
  // Other than 0, and made 0.
  int64_t flushed = 0;
  // Zeros that were made NaN.
  int64_t lost_zeros = 0;
  // For a format with a history: what the last call's scale was taken from.
  double amax = 0;
};

// A quantizer's calls, all on one shape. Of a large tensor only a part is looked at.
class Evidence {
 public:
  // `epsilon` is that of the coarsest type that the quantizer computes in. Only one that `draws`
  // random numbers is taken to round stochastically.
  Evidence(const std::vector<Sample>& samples, double epsilon, bool draws);

  bool draws() const { return draws_; }
  const Shape& shape() const { return calls_[0].sample.x.shape; }

  // Also looks at where the other quantizer's answers to the same inputs differ. False if none do.
  bool LookWhereOthersDiffer(const Evidence& other);

  // It stops beyond `most` misfits.
  Tally Count(const Settings& format, int64_t most = kAll) const;
  bool Fits(const Settings& format) const { return Count(format, 0).misfits == 0; }

  // For a search: the misfits among a few telling elements, to which those of a format can be
  // added. That returns false if it has none.
  int64_t QuickMisfits(const Settings& format, int64_t most) const;
  int64_t quick_elements() const;
  bool AddMisfitsOf(const Settings& format);

  // For stochastic rounding, in words: how it leans, if that is beyond chance.
  std::optional<std::string> Bias(const Settings& format) const;
  // Of the ties that are exact in this format, how many the other quantizer rounds another way.
  int64_t TiesApart(const Settings& format, const Evidence& other) const;

 private:
  static constexpr int64_t kAll = std::numeric_limits<int64_t>::max();
  using Indices = std::vector<int64_t>;
  struct Element;

  struct Call {
    const referee::Extremes& RangeOf(const referee::Blocking& blocks, int64_t start) const;

    Sample sample;
    double tensor_amax = 0;
    double largest_output = 0;
    Indices all;
    Indices quick;
    // By the first element of a block.
    using Ranges = std::unordered_map<int64_t, referee::Extremes>;
    mutable std::deque<std::pair<referee::Blocking, Ranges>> ranges;
  };

  // Until `visit` returns false.
  template <typename Visit>
  void Walk(const referee::LowBitFormat& format, const Call& call, const Indices& indices,
            double amax, Visit visit) const;
  int64_t Misfits(const referee::LowBitFormat& format, const Call& call, const Indices& indices,
                  double amax, int64_t most) const;
  double AmaxFor(const referee::LowBitFormat& format, const Call& call,
                 const Indices& indices) const;

  std::vector<Call> calls_;
  double epsilon_;
  bool draws_;
};

}  // namespace qparity::formats
