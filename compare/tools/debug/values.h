#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compare/tools/debug/frame.h"

namespace qparity::debug {

// One tensor as each side and the referee have it.
struct Values {
  std::string key;
  Shape shape;
  // Empty for a side that lacks it, or that has it in another shape; `absent` says which.
  Both<std::optional<referee::Array>> sides;
  Both<std::string> absent;
  Both<DType> types = {DType::kFloat32, DType::kFloat32};
  // See DumpReader::ReadRemainders.
  Both<std::vector<int64_t>> remainders;
  // What the referee makes of each side's inputs.
  Both<std::optional<referee::Expected>> expected;
  Both<bool> held_to_expected = {true, true};
  // How far apart the sides may be. Empty where nothing is judged.
  std::vector<double> allowed;
  // How it was made, if the engines did not report it.
  std::string note;

  int64_t size() const { return ElementCount(shape); }
  // For the leader's inputs, else for the follower's. Null if there is none.
  const referee::Expected* referee() const;
  // The leader's, else the follower's, else the referee's.
  const referee::Array& any() const;

  // With all its digits. The side must have the tensor.
  long double Exact(int side, int64_t index) const;
  // The sides do not have the same number.
  bool Differs(int64_t index) const;
  // They are further apart than is allowed.
  bool Diverges(int64_t index) const;
  // The referee does not accept this side's value.
  bool Wrong(int side, int64_t index) const;
  // Between the sides, or between them and the referee if they share a wrong value.
  double Gap(int64_t index) const;
  // The elements with a gap, those that are furthest beyond what is allowed first.
  std::vector<int64_t> Worst(int64_t count) const;
};

// `key` is that of a stop, or of any tensor in the frame's records.
absl::StatusOr<Values> Look(Frame& frame, const std::string& key);

// The inside of a quantizer, from one side's inputs. Fails if it does not round in this step.
absl::StatusOr<referee::Rounding> InsideOf(const Frame& frame, const Node& quantizer, int side);
// The elements that lie beyond the first or the last level by more than rounding would move them.
int64_t CountClipped(const referee::Rounding& rounding);

}  // namespace qparity::debug
