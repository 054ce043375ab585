#include "compare/judge/diff/named_pair.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "qparity/core.h"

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

}  // namespace

absl::StatusOr<ExactTensor> ReadAllDigits(DumpReader& reader, int64_t step,
                                          const DumpReader::Stored& stored) {
  ExactTensor exact = {stored.shape};
  QP_ASSIGN_OR_RETURN(exact.values, reader.ReadExact(step, stored.key));
  const auto is_large = [](double x) { return std::abs(x) >= 0x1p53; };
  if (stored.epsilon == 0 && std::any_of(exact.values.begin(), exact.values.end(), is_large)) {
    QP_ASSIGN_OR_RETURN(exact.remainders, reader.ReadRemainders(step, stored.key));
  }
  return exact;
}

void RoundToFloat32(ExactTensor& tensor) {
  for (int64_t i = 0; i < std::ssize(tensor.values); ++i) {
    tensor.values[i] = static_cast<float>(tensor.At(i));
  }
  tensor.remainders.clear();
}

void TransposeSecond(NamedPair& pair) {
  Shape& shape = pair.tensors[1].shape;
  const bool complex = pair.stored[1].kind == DumpReader::Stored::Kind::kComplex;
  const int64_t rank = std::ssize(shape) - (complex ? 1 : 0);
  if (rank < 2) return;
  Transpose(shape[rank - 2], shape[rank - 1], complex ? 2 : 1, pair.tensors[1].values);
  Transpose(shape[rank - 2], shape[rank - 1], 1, pair.tensors[1].remainders);
  std::swap(shape[rank - 2], shape[rank - 1]);
}

}  // namespace qparity
