#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "qparity/core.h"
#include "qparity/static.h"

namespace qparity::compiled {

// Runs a formula over a tensor one tile at a time, so that the results between its terms stay in
// the cache. Each term is one plain loop over the tile.
class TileLoop {
 public:
  TileLoop() = default;
  // The operands' memory must outlive it. The output may be an operand of its own shape.
  TileLoop(Expression expression, absl::Span<const ConstView> operands, const View& output);

  // How many floats Run needs to work in.
  int64_t scratch_size() const;
  void Run(float* scratch);

 private:
  // An operand as seen from the output, with neighbouring axes of one kind joined, the innermost
  // first. The stride is 0 along the axes where it is broadcast.
  struct Operand {
    const float* data = nullptr;
    int64_t count = 0;
    Shape sizes;
    Shape strides;

    void Expand(int64_t start, int64_t length, float* tile) const;
  };

  std::vector<Term> terms_;
  std::vector<Operand> operands_;
  // By term: where its values for the current tile are.
  std::vector<const float*> results_;
  float* output_ = nullptr;
  int64_t count_ = 0;
};

}  // namespace qparity::compiled
