#pragma once

#include <cstdint>

#include "absl/types/span.h"

// Quantization onto levels with a scale and a zero point, in PyTorch's arithmetic. Ties go to
// even, and a NaN goes to the lowest level and counts as clipped.
namespace qparity::kernels {

struct Range {
  float min = 0;
  float max = 0;
};

// Any NaN makes both ends NaN. A zero is +0. No element gives infinity to -infinity.
Range MinMax(const float* x, int64_t count);

// Level q stands for (q - zero_point) * scale.
struct AffineGrid {
  float scale = 1;
  float zero_point = 0;
  // Whole numbers within 2^20 of zero.
  float lowest = 0;
  float highest = 0;
};

// For a whole zero point: q = round(x * (1 / scale)) + zero_point, clipped.
void SnapToGrid(const AffineGrid& grid, const float* x, float* y, int64_t count);
// dy times 0 where q was clipped, and times 1 elsewhere.
void MaskOffGrid(const AffineGrid& grid, const float* x, const float* dy, float* dx, int64_t count);

// For neighbouring blocks of `size` elements, with a range or a grid each. Short blocks are slow
// one at a time, as each would wait for its own divisions.
void MinMaxOfBlocks(const float* x, int64_t size, absl::Span<Range> ranges);
// As autograd takes it through each operation: (dy * scale, or 0 where clipped) * (1 / scale).
void ChainThroughBlocks(absl::Span<const AffineGrid> grids, const float* x, const float* dy,
                        float* dx, int64_t size);

// For any zero point: q = round(fma(x, 1 / scale, zero_point)), clipped, and taken back in float64.
void SnapToFloatGrid(const AffineGrid& grid, const float* x, float* y, int64_t count);
void MaskOffFloatGrid(const AffineGrid& grid, const float* x, const float* dy, float* dx,
                      int64_t count);

struct GridGradient {
  double scale = 0;
  double zero_point = 0;
};

// MaskOffFloatGrid, which also adds each element's gradient of the scale and of the zero point,
// times `factor`, to `sum`. The terms are float32.
void AddGridGradient(const AffineGrid& grid, float factor, GridGradient& sum, const float* x,
                     const float* dy, float* dx, int64_t count);

}  // namespace qparity::kernels
