#include "engine/kernels/movement.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "engine/core/also_for_avx2.h"
#include "engine/kernels/loops.h"

namespace qparity::kernels {
namespace {

// The part of one window that lies inside the plane.
struct Patch {
  int64_t top, bottom, left, right;
};

// Calls visit(plane, patch, output index) for each output.
template <typename Visit>
void ForEachPatch(const PoolWindow& window, const ConstView& x, const Shape& output,
                  const Visit& visit) {
  const int64_t height = x.shape[2];
  const int64_t width = x.shape[3];
  const int64_t rows = output[2];
  const int64_t columns = output[3];
  int64_t index = 0;
  for (const float *plane = x.begin(), *end = x.end(); plane != end; plane += height * width) {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t top = row * window.stride[0] - window.padding[0];
      for (int64_t column = 0; column < columns; ++column) {
        const int64_t left = column * window.stride[1] - window.padding[1];
        const Patch patch = {std::max<int64_t>(top, 0), std::min(top + window.kernel[0], height),
                             std::max<int64_t>(left, 0), std::min(left + window.kernel[1], width)};
        visit(plane, patch, index++);
      }
    }
  }
}

struct Winner {
  float value;
  int32_t index;

  void Meet(float rival, int32_t rival_index) {
    const bool loses = !(rival <= value) & !std::isnan(value);
    value = Select(loses, rival, value);
    index += (rival_index - index) & -static_cast<int32_t>(loses);
  }
};

// Vectors of four, which every CPU has.
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
constexpr int32_t kLanes = 4;

Floats Load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

template <typename Vector, typename Element>
void Store(Vector values, Element* to) {
  std::memcpy(to, &values, sizeof(values));
}

// The usual 2x2 pool of stride 2, for rows of kLanes outputs or more. It picks as Winner does.
QP_ALSO_FOR_AVX2 void MaxPoolByTwo(const ConstView& x, const View& y, int32_t* winners) {
  const auto width = static_cast<int32_t>(x.shape[3]);
  const auto columns = static_cast<int32_t>(y.shape[3]);
  const int64_t plane_size = x.shape[2] * width;
  const int64_t rows = y.shape[2];
  float* const out = y.data;
  int64_t row_start = 0;
  for (const float *plane = x.begin(), *end = x.end(); plane != end; plane += plane_size) {
    for (int32_t row = 0; row < rows; ++row, row_start += columns) {
      for (int32_t next = 0; next < columns; next += kLanes) {
        // A row's last vector overlaps the one before it.
        const int32_t column = std::min(next, columns - kLanes);
        const int32_t corner = 2 * (row * width + column);
        const Floats upper[] = {Load(plane + corner), Load(plane + corner + kLanes)};
        const Floats lower[] = {Load(plane + corner + width),
                                Load(plane + corner + width + kLanes)};
        Floats best = __builtin_shufflevector(upper[0], upper[1], 0, 2, 4, 6);
        Ints offset = {};
        const auto meet = [&](Floats rival, int32_t rival_offset) {
          const Floats held = best;
          const Ints loses = ~(rival <= best) & (held == best);
          best = loses ? rival : best;
          offset = loses ? rival_offset : offset;
        };
        meet(__builtin_shufflevector(upper[0], upper[1], 1, 3, 5, 7), 1);
        meet(__builtin_shufflevector(lower[0], lower[1], 0, 2, 4, 6), width);
        meet(__builtin_shufflevector(lower[0], lower[1], 1, 3, 5, 7), width + 1);
        Store(best, out + row_start + column);
        if (winners == nullptr) continue;
        Store(corner + Ints{0, 2, 4, 6} + offset, winners + row_start + column);
      }
    }
  }
}

[[gnu::always_inline]] inline void TransposeFour(const float* from, int64_t from_pitch, float* to,
                                                 int64_t to_pitch) {
  const Floats a = Load(from), b = Load(from + from_pitch);
  const Floats c = Load(from + 2 * from_pitch), d = Load(from + 3 * from_pitch);
  const Floats ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  const Floats ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
  const Floats cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
  const Floats cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
  Store(__builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5), to);
  Store(__builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7), to + to_pitch);
  Store(__builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5), to + 2 * to_pitch);
  Store(__builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7), to + 3 * to_pitch);
}

}  // namespace

void MaxPool(const PoolWindow& window, const ConstView& x, const View& y, int32_t* winners) {
  if (window.kernel == Pair{2, 2} && window.stride == Pair{2, 2} && window.padding == Pair{0, 0} &&
      y.shape[3] >= kLanes) {
    return MaxPoolByTwo(x, y, winners);
  }
  const int64_t width = x.shape[3];
  ForEachPatch(window, x, y.shape, [&](const float* plane, const Patch& patch, int64_t index) {
    const auto corner = static_cast<int32_t>(patch.top * width + patch.left);
    Winner best = {plane[corner], corner};
    for (int64_t row = patch.top; row < patch.bottom; ++row) {
      for (int64_t at = row * width + patch.left; at < row * width + patch.right; ++at) {
        best.Meet(plane[at], static_cast<int32_t>(at));
      }
    }
    y[index] = best.value;
    if (winners != nullptr) winners[index] = best.index;
  });
}

void AvgPool(const PoolWindow& window, bool count_padding, const ConstView& x, const View& y) {
  const int64_t width = x.shape[3];
  ForEachPatch(window, x, y.shape, [&](const float* plane, const Patch& patch, int64_t index) {
    float sum = 0;
    for (int64_t row = patch.top; row < patch.bottom; ++row) {
      for (int64_t at = patch.left; at < patch.right; ++at) sum += plane[row * width + at];
    }
    const int64_t count = count_padding ? window.kernel[0] * window.kernel[1]
                                        : (patch.bottom - patch.top) * (patch.right - patch.left);
    y[index] = sum / static_cast<float>(count);
  });
}

void Permute(const ConstView& x, absl::Span<const int64_t> order, const View& y) {
  const Shape strides = BroadcastStrides(x.shape, x.shape);
  LoopNest<1> nest;
  for (const int64_t axis : order) nest.AddInner(x.shape[axis], {strides[axis]});
  const LoopNest<1>::Loop run = nest.TakeInner();
  float* out = y.data;
  nest.ForEach([&](const LoopNest<1>::Offsets& at) {
    const float* from = x.data + at[0];
    if (run.strides[0] == 1) {
      out = std::copy_n(from, run.size, out);
    } else {
      for (int64_t i = 0; i < run.size; ++i) *out++ = from[i * run.strides[0]];
    }
  });
}

QP_ALSO_FOR_AVX2 void Transpose(const float* from, int64_t from_pitch, int64_t rows,
                                int64_t columns, float* to, int64_t to_pitch) {
  if (rows < kLanes || columns < kLanes) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
    }
    return;
  }
  // One pass along the longer side. The last block of a side overlaps the one before it.
  const bool wide = columns > rows;
  const int64_t longer = wide ? columns : rows;
  const int64_t shorter = wide ? rows : columns;
  const Pair from_steps = wide ? Pair{1, from_pitch} : Pair{from_pitch, 1};
  const Pair to_steps = wide ? Pair{to_pitch, 1} : Pair{1, to_pitch};
  for (int64_t along = 0; along < longer; along += kLanes) {
    const int64_t i = std::min(along, longer - kLanes);
    for (int64_t across = 0; across < shorter; across += kLanes) {
      const int64_t j = std::min(across, shorter - kLanes);
      TransposeFour(from + i * from_steps[0] + j * from_steps[1], from_pitch,
                    to + i * to_steps[0] + j * to_steps[1], to_pitch);
    }
  }
}

void CopySlices(int64_t axis, int64_t length, const ConstView& x, int64_t x_start, const View& y,
                int64_t y_start) {
  const int64_t blocks = ElementCount(Shape(x.shape.begin(), x.shape.begin() + axis));
  const int64_t slice = ElementCount(Shape(x.shape.begin() + axis + 1, x.shape.end()));
  for (int64_t block = 0; block < blocks; ++block) {
    std::copy_n(x.data + (block * x.shape[axis] + x_start) * slice, length * slice,
                y.data + (block * y.shape[axis] + y_start) * slice);
  }
}

}  // namespace qparity::kernels
