// How QuantizeLinear and DequantizeLinear are imported.
#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "engine/onnx/importer.h"
#include "engine/onnx/own_metadata.h"

namespace qparity::onnx {
namespace {

using Result = absl::StatusOr<Value>;

// ONNX's blocks run along one axis, and the last may be short.
absl::Status SpreadBlocks(const Value& x, const Shape& scales, int64_t axis, int64_t size,
                          Qparams& qparams) {
  if (x.constant == nullptr)
    return BadInput("attribute: only a weight's scales can come in blocks");
  Shape wanted = x.shape();
  if (size > 0) wanted[axis] = (wanted[axis] - 1) / size + 1;
  if (size < 0 || scales != wanted || qparams.zero_point.size() != qparams.scale.size()) {
    return BadInput("its blocks of ", size, " need scales and zero points of ", ShapeText(wanted));
  }
  const int64_t stride = StrideOf(wanted, axis);
  const int64_t length = x.shape()[axis];
  ElementQparams each = {{Type::kFloat, x.shape()}, {Type::kFloat, x.shape()}};
  for (int64_t i = 0; i < std::ssize(x.constant->values); ++i) {
    const int64_t row = i / stride;
    const int64_t block = (row / length * wanted[axis] + row % length / size) * stride + i % stride;
    each.scale.values.push_back(qparams.scale[block]);
    each.zero_point.values.push_back(qparams.zero_point[block]);
  }
  each.CompactInto(qparams);
  return absl::OkStatus();
}

absl::StatusOr<Qparams> ReadQparams(Call& call, Type levels) {
  const std::optional<Pair> range = RangeOf(levels);
  if (!range) {
    return BadInput("data type: its levels are ", TypeName(levels), ", and only integers are read");
  }
  QP_RETURN_IF_ERROR(call.Float(1).status());
  QP_ASSIGN_OR_RETURN(const Value scale, call.Known(1));
  // Only some files tell a learned scale from a fixed one.
  if (scale.origin.elsewhere == Origin::Trains::kYes) call.builder.TakeAsFixed(scale);
  Qparams qparams = {.scale = scale.constant->values,
                     .zero_point = std::vector<double>(scale.constant->values.size()),
                     .lowest = (*range)[0],
                     .highest = (*range)[1]};
  if (call.Has(2)) {
    QP_ASSIGN_OR_RETURN(const Value zero, call.Known(2));
    qparams.zero_point = zero.constant->values;
  }
  constexpr char kMisfit[] = "it needs one positive scale and zero point, or one for each channel";
  const auto usable = [](double each) { return each > 0 && std::isfinite(each); };
  if (qparams.scale.empty() || !std::all_of(qparams.scale.begin(), qparams.scale.end(), usable)) {
    return BadInput(kMisfit);
  }
  const int64_t given_axis = call.Int("axis", 1);
  const int64_t block = call.Int("block_size", 0);
  int64_t channels = 1;
  if (qparams.scale.size() != 1) {
    QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(given_axis, call[0].rank()));
    if (block != 0) {
      QP_RETURN_IF_ERROR(SpreadBlocks(call[0], scale.shape(), axis, block, qparams));
      return qparams;
    }
    qparams.axis = axis;
    channels = call[0].shape()[axis];
  }
  if (std::ssize(qparams.scale) != channels || std::ssize(qparams.zero_point) != channels) {
    return BadInput(kMisfit);
  }
  return qparams;
}

// Gives each element of a constant apply(element, scale, zero point).
template <typename Apply>
Value Mapped(const Value& x, const Qparams& qparams, Type type, const Apply& apply) {
  Constant y = {type, x.shape(), x.constant->values};
  const int64_t run = RunLength(qparams, x.shape());
  for (int64_t i = 0; i < std::ssize(y.values); ++i) {
    const int64_t channel = i / run % std::ssize(qparams.scale);
    y.values[i] =
        apply(y.values[i], static_cast<float>(qparams.scale[channel]), qparams.zero_point[channel]);
  }
  return x.With(std::move(y));
}

Result Quantize(Call& call) {
  call.Int("saturate", 1);
  const int64_t asked = std::clamp<int64_t>(call.Int("output_dtype", 0), 0, 1000);
  const Type unstated = asked == 0 ? Type::kUint8 : static_cast<Type>(asked);
  const Type type = call.Has(2) ? call[2].type : unstated;
  QP_ASSIGN_OR_RETURN(Value x, call.Float(0));
  QP_ASSIGN_OR_RETURN(const Qparams qparams, ReadQparams(call, type));
  // A weight has one quantizer, so a second is a layer.
  if (x.constant != nullptr && x.qparams && qparams.block == 0 && call.builder.training.wanted()) {
    QP_ASSIGN_OR_RETURN(x, call.builder.AsLayer(x.AsWeight(), call.name + "_constant"));
  }
  if (x.constant == nullptr) {
    return Value{.type = type, .shapes = x.shapes, .layer = x.layer, .qparams = qparams};
  }
  if (x.qparams) call.builder.TakeAsFixed(x.AsWeight());
  Value levels = Mapped(x, qparams, type, [&](double value, float scale, double zero) {
    const double level = std::nearbyint(static_cast<float>(value) / scale) + zero;
    return std::fmin(std::fmax(level, qparams.lowest), qparams.highest);
  });
  levels.qparams = qparams;
  levels.unrounded = x.constant;
  return levels;
}

// The range that our export has noted for these levels, unless they have been changed since.
std::optional<Pair> NotedRange(const Call& call) {
  const auto noted = call.builder.metadata.find(LevelsKey(call[1].source));
  if (noted == call.builder.metadata.end()) return std::nullopt;
  const std::pair<std::string, std::string> ends = absl::StrSplit(noted->second, ' ');
  Pair range = {0, 0};
  const auto within = [&](double level) {
    return level >= static_cast<double>(range[0]) && level <= static_cast<double>(range[1]);
  };
  const std::vector<double>& levels = call[0].constant->values;
  if (absl::SimpleAtoi(ends.first, range.data()) && absl::SimpleAtoi(ends.second, &range[1]) &&
      std::all_of(levels.begin(), levels.end(), within)) {
    return range;
  }
  return std::nullopt;
}

Value DequantizeConstant(const Call& call, Qparams qparams) {
  const Value& x = call[0];
  Value y = Mapped(x, qparams, Type::kFloat, [](double level, float scale, double zero) {
    return static_cast<float>(level - zero) * scale;
  });
  if (x.qparams && x.qparams->SameGrid(qparams)) y.unrounded = x.unrounded;
  // Runtimes keep a bias in int32, which is as good as a float.
  if (x.type == Type::kInt32 && !x.clipped_to) return y;
  if (const std::optional<Pair> range = x.clipped_to ? x.clipped_to : NotedRange(call)) {
    qparams.lowest = (*range)[0];
    qparams.highest = (*range)[1];
  }
  y.qparams = std::move(qparams);
  return y;
}

Result Dequantize(Call& call) {
  Value x = call[0];
  QP_ASSIGN_OR_RETURN(const Qparams qparams, ReadQparams(call, x.type));
  if (x.constant != nullptr) return DequantizeConstant(call, qparams);
  std::optional<Qparams> asked = std::exchange(x.qparams, std::nullopt);
  if (!asked || !asked->SameGrid(qparams)) {
    return BadInput("it must follow a QuantizeLinear with the same scale and zero point");
  }
  if (x.clipped_to) {
    asked->lowest = (*x.clipped_to)[0];
    asked->highest = (*x.clipped_to)[1];
  }
  // The layer's name, which its state is kept under, is known only once it is added.
  QP_ASSIGN_OR_RETURN(Value y, call.Add(ops::Identity{}, {x}));
  QP_ASSIGN_OR_RETURN(QuantizerPtr quantizer, call.builder.MakeQdq(y.layer, *asked));
  call.builder.LayerGiving(y).op = ops::Quantize{std::move(quantizer)};
  return y;
}

}  // namespace

RuleTable QuantizeRules() {
  return {{"DequantizeLinear", {Dequantize, 2, 3}}, {"QuantizeLinear", {Quantize, 2, 3}}};
}

}  // namespace qparity::onnx
