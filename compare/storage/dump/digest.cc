#include "compare/storage/dump/digest.h"

#include <algorithm>
#include <cmath>

#include "compare/storage/dump/format.h"
#include "compare/storage/dump/suffixes.h"
#include "qparity/core.h"

namespace qparity {

std::vector<double> Digest::Numbers() const {
  return {size, min, max, mean, rms, not_finite, hash_high, hash_low};
}

Digest DigestOf(const TypedView& tensor) {
  constexpr int64_t kChunk = 1 << 13;
  const int64_t size = ElementCount(tensor.shape);
  double low = INFINITY;
  double high = -INFINITY;
  double sum = 0;
  double squares = 0;
  int64_t finite = 0;
  for (int64_t first = 0; first < size; first += kChunk) {
    const char* bytes = static_cast<const char*>(tensor.data) + first * ElementBytes(tensor.type);
    const ExactTensor chunk = ToExact({tensor.type, bytes, {std::min(kChunk, size - first)}});
    for (const double value : chunk.values) {
      if (!std::isfinite(value)) continue;
      low = std::min(low, value);
      high = std::max(high, value);
      sum += value;
      squares += value * value;
      ++finite;
    }
  }
  const std::string layout = absl::StrCat(ShapeText(tensor.shape), DTypeName(tensor.type));
  const uint64_t hash =
      dump::HashBytes(tensor.data, tensor.bytes(), dump::HashBytes(layout.data(), layout.size()));
  const double count = finite > 0 ? static_cast<double>(finite) : NAN;
  return {.size = static_cast<double>(size),
          .min = finite > 0 ? low : NAN,
          .max = finite > 0 ? high : NAN,
          .mean = sum / count,
          .rms = std::sqrt(squares / count),
          .not_finite = static_cast<double>(size - finite),
          .hash_high = static_cast<double>(hash >> 32U),
          .hash_low = static_cast<double>(hash & 0xFFFFFFFFU)};
}

absl::StatusOr<Digest> ReadDigest(DumpReader& reader, int64_t step, absl::string_view key) {
  const std::string stored = absl::StrCat(key, kDigestSuffix);
  QP_ASSIGN_OR_RETURN(const std::vector<double> x, reader.ReadExact(step, stored));
  if (x.size() != Digest().Numbers().size()) {
    return BadInput(stored, " in step ", step, " is no digest; record the run again");
  }
  return Digest{x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
}

}  // namespace qparity
