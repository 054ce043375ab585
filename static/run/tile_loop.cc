#include "static/run/tile_loop.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "engine/core/also_for_avx2.h"
#include "engine/kernels/elementwise.h"
#include "engine/kernels/loops.h"

namespace qparity::compiled {
namespace {

constexpr int64_t kTile = 512;

float Clip(float x, float low, float high) {
  const float raised = x < low ? low : x;
  return raised > high ? high : raised;
}

QP_ALSO_FOR_AVX2 void Evaluate(Function function, const float* a, const float* b, const float* c,
                               float* y, int64_t count) {
  // Loading all three first leaves no branch in the loop; the compiler drops the unused ones.
  const auto each = [=](auto formula) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; ++i) y[i] = formula(a[i], b[i], c[i]);
  };
  switch (function) {
    case Function::kOperand:
    case Function::kConstant:
      return;
    case Function::kAdd:
      return each([](float p, float q, float) { return p + q; });
    case Function::kSubtract:
      return each([](float p, float q, float) { return p - q; });
    case Function::kMultiply:
      return each([](float p, float q, float) { return p * q; });
    case Function::kDivide:
      return each([](float p, float q, float) { return p / q; });
    case Function::kSqrt:
      return each([](float x, float, float) { return std::sqrt(x); });
    case Function::kExp:
      return kernels::Exp(a, y, count);
    case Function::kLog:
      return kernels::Log(a, y, count);
    case Function::kTanh:
      return kernels::Tanh(a, y, count);
    case Function::kSigmoid:
      return kernels::Sigmoid(a, y, count);
    case Function::kErf:
      return kernels::Erf(a, y, count);
    case Function::kRelu:
      return each([](float x, float, float) { return x <= 0 ? 0.0F : x; });
    case Function::kLeakyRelu:
      return each([](float x, float slope, float) { return x * kernels::Select(x > 0, 1, slope); });
    case Function::kClip:
      return each([](float x, float low, float high) { return Clip(x, low, high); });
    case Function::kHardSwish:
      return each([](float x, float, float) { return x * Clip(x + 3, 0, 6) / 6; });
    case Function::kLess:
      return each([](float p, float q, float) { return p < q ? 1.0F : 0.0F; });
    case Function::kAtMost:
      return each([](float p, float q, float) { return p <= q ? 1.0F : 0.0F; });
    case Function::kSelect:
      return each([](float condition, float p, float q) { return condition != 0 ? p : q; });
  }
}

}  // namespace

TileLoop::TileLoop(Expression expression, absl::Span<const ConstView> operands, const View& output)
    : terms_(std::move(expression.terms)),
      results_(terms_.size()),
      output_(output.data),
      count_(output.size()) {
  for (const ConstView& view : operands) {
    Operand& operand = operands_.emplace_back(Operand{view.data, view.size()});
    int64_t stride = 1;
    for (size_t back = 1; back <= output.shape.size(); ++back) {
      const int64_t size = output.shape[output.shape.size() - back];
      if (size == 1) continue;
      const bool moves = back <= view.shape.size() && view.shape[view.shape.size() - back] > 1;
      if (operand.sizes.empty() || moves != (operand.strides.back() != 0)) {
        operand.sizes.push_back(1);
        operand.strides.push_back(moves ? stride : 0);
      }
      operand.sizes.back() *= size;
      if (moves) stride *= size;
    }
  }
}

int64_t TileLoop::scratch_size() const { return std::ssize(terms_) * kTile; }

QP_ALSO_FOR_AVX2 void TileLoop::Operand::Expand(int64_t start, int64_t length, float* tile) const {
  std::array<int64_t, kMaxRank> position = {};
  // Of the current run along the innermost axis.
  int64_t offset = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    position[axis] = start % sizes[axis];
    start /= sizes[axis];
    if (axis > 0) offset += position[axis] * strides[axis];
  }
  while (length > 0) {
    const int64_t run = std::min(length, sizes[0] - position[0]);
    if (strides[0] == 0) {
      std::fill_n(tile, run, data[offset]);
    } else {
      std::copy_n(data + offset + position[0], run, tile);
    }
    tile += run;
    length -= run;
    position[0] = 0;
    for (size_t axis = 1; axis < sizes.size(); ++axis) {
      offset += strides[axis];
      if (++position[axis] < sizes[axis]) break;
      offset -= sizes[axis] * strides[axis];
      position[axis] = 0;
    }
  }
}

void TileLoop::Run(float* scratch) {
  if (terms_.empty()) return;
  for (int64_t start = 0; start < count_; start += kTile) {
    const int64_t length = std::min(kTile, count_ - start);
    for (size_t index = 0; index < terms_.size(); ++index) {
      const Term& term = terms_[index];
      float* tile = scratch + index * kTile;
      results_[index] = tile;
      if (term.function == Function::kConstant) {
        if (start == 0) std::fill_n(tile, length, term.constant);
      } else if (term.function == Function::kOperand) {
        const Operand& operand = operands_[term.arguments[0]];
        if (operand.count == count_) {
          results_[index] = operand.data + start;
        } else if (operand.count > 1 || start == 0) {
          operand.Expand(start, length, tile);
        }
      } else {
        if (index + 1 == terms_.size()) results_[index] = tile = output_ + start;
        Evaluate(term.function, results_[term.arguments[0]], results_[term.arguments[1]],
                 results_[term.arguments[2]], tile, length);
      }
    }
    if (results_.back() != output_ + start) std::copy_n(results_.back(), length, output_ + start);
  }
}

}  // namespace qparity::compiled
