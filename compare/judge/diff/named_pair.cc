#include "compare/judge/diff/named_pair.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_format.h"
#include "compare/judge/verdict/mismatch.h"

namespace qparity {
namespace {

// Each cell of the matrices has `parts` elements.
template <typename T>
void Transpose(int64_t rows, int64_t columns, int64_t parts, std::vector<T>& values) {
  const std::vector<T> source = values;
  for (int64_t i = 0; i < std::ssize(source); ++i) {
    const int64_t within = i / parts % (rows * columns);
    values[i + (within % columns * rows + within / columns - within) * parts] = source[i];
  }
}

long double Exact(const NamedPair& pair, int side, int64_t index) {
  const std::vector<int64_t>& remainders = pair.remainders[side];
  return static_cast<long double>(pair.values[side][index]) +
         (remainders.empty() ? 0 : remainders[index]);
}

}  // namespace

bool MayBeRounded(const DumpReader::Stored& stored, const std::vector<double>& values) {
  return stored.epsilon == 0 &&
         std::any_of(values.begin(), values.end(), [](double x) { return std::abs(x) >= 0x1p53; });
}

void TransposeSecond(NamedPair& pair) {
  Shape& shape = pair.stored[1].shape;
  const bool complex = pair.stored[1].kind == DumpReader::Stored::Kind::kComplex;
  const int64_t rank = std::ssize(shape) - (complex ? 1 : 0);
  if (rank < 2) return;
  Transpose(shape[rank - 2], shape[rank - 1], complex ? 2 : 1, pair.values[1]);
  Transpose(shape[rank - 2], shape[rank - 1], 1, pair.remainders[1]);
  std::swap(shape[rank - 2], shape[rank - 1]);
}

std::optional<Finding> PairFinding(const StepContext& context, const Entry& entry,
                                   const Both<std::string>& sides, const NamedPair& pair,
                                   const ToleranceOverride& tolerance) {
  const std::vector<double>& a = pair.values[0];
  const std::vector<double>& b = pair.values[1];
  const auto bound_at = [&](int64_t i) { return Allowance(tolerance, a[i], b[i]); };
  if (pair.remainders[0].empty() && pair.remainders[1].empty()) {
    const std::optional<Mismatch> mismatch = FindMismatch(a, b, bound_at);
    if (!mismatch) return std::nullopt;
    return ValueFinding(context, entry, pair.stored[0].shape, *mismatch);
  }
  // A double cannot hold such integers, but it can hold a small gap between two of them.
  std::vector<double> gaps(a.size());
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    gaps[i] = static_cast<double>(Exact(pair, 0, i) - Exact(pair, 1, i));
  }
  std::optional<Mismatch> mismatch = FindMismatch(gaps, std::vector<double>(a.size()), bound_at);
  if (!mismatch) return std::nullopt;
  const int64_t worst = mismatch->worst;
  mismatch->values = {a[worst], b[worst]};
  Finding finding = ValueFinding(context, entry, pair.stored[0].shape, *mismatch);
  finding.detail = absl::StrFormat("%s %.21Lg   %s %.21Lg", sides[0], Exact(pair, 0, worst),
                                   sides[1], Exact(pair, 1, worst));
  return finding;
}

}  // namespace qparity
