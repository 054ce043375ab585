#pragma once

#include "absl/types/span.h"
#include "qparity/core.h"
#include "qparity/kernels.h"

// Leaf kernels that move and select values. None allocates; outputs overlap no input.
namespace qparity::kernels {

// `winners`, if not null, gets for each output the index of its input within its own H x W plane.
void MaxPool(const PoolWindow& window, const ConstView& x, const View& y, int32_t* winners);
void AvgPool(const PoolWindow& window, bool count_padding, const ConstView& x, const View& y);

// Axis i of y is axis order[i] of x.
void Permute(const ConstView& x, absl::Span<const int64_t> order, const View& y);

// to[j * to_pitch + i] = from[i * from_pitch + j], for each row i and column j.
void Transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t columns, float* to,
               int64_t to_pitch);

// Copies `length` slices along `axis`, from x at `x_start` to y at `y_start`.
void CopySlices(int64_t axis, int64_t length, const ConstView& x, int64_t x_start, const View& y,
                int64_t y_start);

}  // namespace qparity::kernels
