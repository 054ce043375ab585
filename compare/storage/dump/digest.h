#pragma once

#include <string>
#include <vector>

#include "compare/storage/dump/dump.h"

namespace qparity {

// What a dump keeps of a tensor that is too large for it.
struct Digest {
  double size = 0;
  // Of the finite elements; NaN if there are none.
  double min = 0;
  double max = 0;
  double mean = 0;
  double rms = 0;
  double not_finite = 0;
  // Of its bits, shape and type, in halves that a double holds.
  double hash_high = 0;
  double hash_low = 0;

  bool SameTensor(const Digest& other) const {
    return hash_high == other.hash_high && hash_low == other.hash_low;
  }
  // The fields in their order, as a dump holds them.
  std::vector<double> Numbers() const;
};

Digest DigestOf(const TypedView& tensor);

// `key` is the tensor's own. NotFound if the step has no digest of it.
absl::StatusOr<Digest> ReadDigest(DumpReader& reader, int64_t step, absl::string_view key);

}  // namespace qparity
