#include "static/run/loops.h"

#include <algorithm>
#include <cmath>

#include "engine/core/text.h"
#include "engine/kernels/movement.h"
#include "qparity/core.h"

namespace qparity::compiled {
namespace {

bool IsIndex(float index, int64_t limit) {
  return index >= 0 && index < static_cast<float>(limit) && index == std::floor(index);
}

// Calls visit(offset in the table, offset in the gathered tensor, length) for each index. Indices
// were checked before, but a faulty plan may since have written over them.
template <typename Visit>
void ForEachPick(bool within_rows, const Shape& table, const ConstView& indices, Visit visit) {
  const int64_t width = table.back();
  const int64_t limit = within_rows ? width : table.front();
  const int64_t count = indices.size();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = IsIndex(indices[i], limit) ? static_cast<int64_t>(indices[i]) : 0;
    if (within_rows) {
      visit(i * width + index, i, 1);
    } else {
      visit(index * width, i * width, width);
    }
  }
}

// The part of a pooling window that lies inside the image, along one axis.
struct Extent {
  Extent(const kernels::PoolWindow& window, int axis, int64_t position, int64_t size) {
    const int64_t start = position * window.stride[axis] - window.padding[axis];
    begin = std::max<int64_t>(start, 0);
    end = std::min(start + window.kernel[axis], size);
  }

  int64_t begin;
  int64_t end;
};

}  // namespace

void RunMax(const prim::Max& op, const ConstView& x, const View& y) {
  const int64_t length = x.shape[op.axis];
  const int64_t inner = ElementCount(Shape(x.shape.begin() + op.axis + 1, x.shape.end()));
  const int64_t outer = y.size() / inner;
  for (int64_t block = 0; block < outer; ++block) {
    for (int64_t i = 0; i < inner; ++i) {
      const float* line = x.data + block * length * inner + i;
      float largest = line[0];
      for (int64_t k = 1; k < length; ++k) largest = std::max(largest, line[k * inner]);
      y[block * inner + i] = largest;
    }
  }
}

void RunMaxPoolGradient(const prim::Pooling& op, const ConstView& dy, const ConstView& x,
                        const View& dx, float* scratch, int32_t* winners) {
  const int64_t channels = x.shape[1];
  const int64_t in_plane = x.shape[2] * x.shape[3];
  const int64_t out_plane = dy.shape[2] * dy.shape[3];
  ConstView image = {x.data, {1, channels, x.shape[2], x.shape[3]}};
  const View pooled = {scratch, {1, channels, dy.shape[2], dy.shape[3]}};
  for (int64_t n = 0; n < x.shape[0]; ++n) {
    image.data = x.data + n * channels * in_plane;
    kernels::MaxPool(op.window, image, pooled, winners);
    for (int64_t c = 0; c < channels; ++c) {
      const float* from = dy.data + (n * channels + c) * out_plane;
      float* to = dx.data + (n * channels + c) * in_plane;
      std::fill_n(to, in_plane, 0.0F);
      for (int64_t i = 0; i < out_plane; ++i) to[winners[c * out_plane + i]] += from[i];
    }
  }
}

void RunAvgPoolGradient(const prim::Pooling& op, const ConstView& dy, const View& dx) {
  const int64_t height = dx.shape[2];
  const int64_t width = dx.shape[3];
  std::fill(dx.begin(), dx.end(), 0.0F);
  const float* from = dy.data;
  for (int64_t plane = 0; plane < dx.shape[0] * dx.shape[1]; ++plane) {
    float* to = dx.data + plane * height * width;
    for (int64_t row = 0; row < dy.shape[2]; ++row) {
      const Extent rows(op.window, 0, row, height);
      for (int64_t column = 0; column < dy.shape[3]; ++column) {
        const Extent columns(op.window, 1, column, width);
        const int64_t divisor = op.kind == prim::Pooling::Kind::kAverage
                                    ? op.window.kernel[0] * op.window.kernel[1]
                                    : (rows.end - rows.begin) * (columns.end - columns.begin);
        const float share = *from++ / static_cast<float>(divisor);
        for (int64_t h = rows.begin; h < rows.end; ++h) {
          for (int64_t w = columns.begin; w < columns.end; ++w) to[h * width + w] += share;
        }
      }
    }
  }
}

absl::Status RunCheckIndices(const prim::CheckIndices& op, const ConstView& indices) {
  const float* bad = std::find_if(indices.begin(), indices.end(),
                                  [&](float index) { return !IsIndex(index, op.limit); });
  if (bad == indices.end()) return absl::OkStatus();
  return BadInput(
      "the ", op.noun, " at ", ShapeText(Coordinates(indices.shape, bad - indices.data)), " is ",
      NumberText(*bad), "; each ", op.noun, " must be a whole number from 0 to ", op.limit - 1);
}

void RunGather(const prim::Gather& op, const ConstView& table, const ConstView& indices,
               const View& y) {
  ForEachPick(op.within_rows, table.shape, indices, [&](int64_t from, int64_t to, int64_t length) {
    std::copy_n(table.data + from, length, y.data + to);
  });
}

void RunScatter(const prim::Scatter& op, const ConstView& dy, const ConstView& indices,
                const View& table) {
  std::fill(table.begin(), table.end(), 0.0F);
  ForEachPick(op.within_rows, table.shape, indices, [&](int64_t to, int64_t from, int64_t length) {
    for (int64_t i = 0; i < length; ++i) table[to + i] += dy[from + i];
  });
}

void RunDropoutMask(const prim::DropoutMask& op, const StepContext& context, const View& mask) {
  const RandomStream stream(context.seed, op.stream, context.step);
  const auto rate = static_cast<float>(op.rate);
  const int64_t count = mask.size();
  for (int64_t i = 0; i < count; ++i) mask[i] = static_cast<float>(stream.Uniform(i) >= rate);
}

}  // namespace qparity::compiled
