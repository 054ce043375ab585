#include "compare/oracles/referee/choices.h"

#include <cmath>

#include "compare/oracles/ops/indexing.h"

namespace qparity::referee {
namespace {

template <typename Predicate>
int64_t CountWhere(int64_t size, Predicate holds) {
  int64_t count = 0;
  for (int64_t i = 0; i < size; ++i) count += holds(i) ? 1 : 0;
  return count;
}

Choices QuantizerChoices(const Array& x, const Rounding& rounding) {
  Choices choices;
  if (!rounding.active) return choices;
  choices.rounded = rounding.position.size();
  for (int64_t i = 0; i < rounding.position.size(); ++i) {
    if (x[i] != 0 && rounding.output.value[i] == 0) ++choices.flushed;
    const double position = rounding.position[i];
    // The value that sets a range can land a few roundings past its end, and is not clipped.
    const double slack = 4 * kEpsilon * (rounding.highest[i] - rounding.lowest[i]);
    if (position < rounding.lowest[i] - slack || position > rounding.highest[i] + slack) {
      ++choices.clipped;
    } else if (position - std::floor(position) == 0.5) {
      ++choices.ties;
    }
  }
  return choices;
}

}  // namespace

Choices ChoicesOf(const Node& node, const Operands& operands) {
  if (const auto* pool = std::get_if<ops::MaxPool2d>(&node.op)) {
    const absl::StatusOr<Shape> output = OutputShape(node, operands);
    return {.ties = output.ok() ? FindWinners(*pool, operands.inputs[0], *output).ties : 0};
  }
  const absl::StatusOr<Rounding> rounding = Inside(node, operands);
  return rounding.ok() ? QuantizerChoices(operands.inputs[0], *rounding) : Choices{};
}

int64_t MaskFlips(const Op& rectifier, const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape()) return 0;
  const auto* clip = std::get_if<ops::Clip>(&rectifier);
  const float min = clip != nullptr ? static_cast<float>(clip->min) : 0;
  const float max = clip != nullptr ? static_cast<float>(clip->max) : INFINITY;
  const auto passes = [=](float x) { return x > min && x < max; };
  return CountWhere(a.size(), [&](int64_t i) { return passes(a[i]) != passes(b[i]); });
}

int64_t WinnerFlips(const Node& pool, const Operands& operands, const Tensor& other) {
  const absl::StatusOr<Shape> output = OutputShape(pool, operands);
  if (!output.ok() || other.shape() != operands.inputs[0].shape) return 0;
  const auto& op = std::get<ops::MaxPool2d>(pool.op);
  const Sources a = FindWinners(op, operands.inputs[0], *output).sources;
  const Sources b = FindWinners(op, Array(other), *output).sources;
  return CountWhere(std::ssize(a), [&](int64_t i) { return a[i] != b[i]; });
}

int64_t LevelFlips(const Node& quantizer, const Operands& operands, const Tensor& output) {
  const absl::StatusOr<Rounding> own = Inside(quantizer, operands);
  if (!own.ok() || !own->active || own->output.value.shape != output.shape()) return 0;
  return CountWhere(output.size(), [&](int64_t i) {
    return std::abs(own->output.value[i] - output[i]) > std::abs(own->spacing[i]) / 2;
  });
}

}  // namespace qparity::referee
