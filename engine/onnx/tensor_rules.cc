// How the ops that move values or work out shapes are imported. On constants each is done
// at once, which is how weights get their layout and a Reshape gets its sizes.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "engine/onnx/importer.h"
#include "qparity/ops.h"

namespace qparity::onnx {
namespace {

using Result = absl::StatusOr<Value>;

// Far above any shape or table, and small enough that a file of a few bytes cannot fill memory.
constexpr double kLargestComputed = 0x1p24;

int64_t SizeFrom(const Shape& shape, int64_t axis) {
  return ElementCount(Shape(shape.begin() + axis, shape.end()));
}

int64_t SizeBefore(const Shape& shape, int64_t axis) {
  return ElementCount(Shape(shape.begin(), shape.begin() + axis));
}

absl::Status CheckComputed(const Shape& shape) {
  double count = 1;
  for (const int64_t size : shape) count *= std::max(static_cast<double>(size), 1.0);
  if (shape.size() <= kMaxRank && count <= kLargestComputed) return absl::OkStatus();
  return BadInput("it would make a constant of shape ", ShapeText(shape), "; store it instead");
}

bool NamesBatch(int64_t size) { return static_cast<double>(size) >= kBatchUnit / 2; }

Value IntsValue(const std::vector<double>& values) {
  return Value::Of({Type::kInt64, {std::ssize(values)}, values});
}

// A layer that only moves values keeps their type, so ids can pass through it.
Result Move(Call& call, const Op& op, const std::vector<Value>& inputs) {
  QP_ASSIGN_OR_RETURN(Value y, call.Add(op, inputs));
  y.type = inputs[0].type;
  return y;
}

Result MakeConstant(Call& call) {
  if (call.HasAttribute("value")) return Value::Of(call.Get("value", Constant{.shape = {0}}));
  if (call.HasAttribute("value_float"))
    return Value::Of({Type::kFloat, {}, {call.Get("value_float", 0.0)}});
  if (call.HasAttribute("value_int")) {
    return Value::Of({Type::kInt64, {}, {static_cast<double>(call.Int("value_int", 0))}});
  }
  if (call.HasAttribute("value_floats")) {
    const auto values = call.Get<std::vector<double>>("value_floats", {});
    return Value::Of({Type::kFloat, {std::ssize(values)}, values});
  }
  const auto values = call.Get<Ints>("value_ints", {});
  return IntsValue({values.begin(), values.end()});
}

Result PassOn(Call& call) {
  return call.IsConstant(0) ? call[0] : Move(call, ops::Identity{}, {call[0]});
}

// Ids and labels are floats in the engines, so between those types a cast has nothing to do.
Result CastTo(Call& call, Type to) {
  call.Int("saturate", 1);
  const auto is_usual = [](Type type) {
    return type == Type::kFloat || type == Type::kInt64 || type == Type::kInt32;
  };
  Value x = call[0];
  if (!is_usual(to) || !(is_usual(x.type) || (x.constant && x.type == Type::kDouble))) {
    return BadInput("data type: it casts ", TypeName(x.type), " to ", TypeName(to));
  }
  if (x.type == to) return x;
  if (x.constant == nullptr) {
    if (to == Type::kFloat && call.builder.truncates) {
      return BadInput("data type: the engines cannot cut floats to whole numbers and back");
    }
    call.builder.truncates |= x.type == Type::kFloat;
    x.takes_bias = false;
    x.type = to;
    return x;
  }
  Constant cast = {to, x.shape(), x.constant->values};
  for (double& value : cast.values) {
    if (x.type == Type::kInt64 && to == Type::kFloat && std::abs(value) >= kBatchUnit / 2) {
      return BadInput("it computes with the batch size, which the engines cannot");
    }
    if (to != Type::kFloat && !std::isfinite(value)) return BadInput("no integer holds its input");
    value = to == Type::kFloat ? static_cast<float>(value) : std::trunc(value);
  }
  call.builder.TakeAsFixed(x);
  return x.With(std::move(cast));
}

Result Cast(Call& call) {
  return CastTo(call, static_cast<Type>(std::clamp<int64_t>(call.Int("to", 0), 0, 1000)));
}

Result CastLike(Call& call) { return CastTo(call, call[1].type); }

// It is how PyTorch writes the zeros and ones of a layer that lacks a bias or a weight.
Result Expand(Call& call) {
  QP_ASSIGN_OR_RETURN(const Value x, call.Known(0));
  QP_ASSIGN_OR_RETURN(const Ints sizes, call.Whole("shape", 1));
  const auto is_empty = [](int64_t size) { return size < 1; };
  if (x.constant->values.empty() || std::any_of(sizes.begin(), sizes.end(), is_empty)) {
    return BadInput("its output is empty; every size must be 1 or more");
  }
  if (std::any_of(sizes.begin(), sizes.end(), NamesBatch)) {
    return BadInput("it computes with the batch size, which the engines cannot");
  }
  QP_ASSIGN_OR_RETURN(const Shape shape, Broadcast(x.shape(), Shape(sizes.begin(), sizes.end())));
  QP_RETURN_IF_ERROR(CheckComputed(shape));
  if (ElementCount(shape) == ElementCount(x.shape())) return call.Reshape(x, {shape, shape});
  call.builder.TakeAsFixed(x);
  return Value::Of(Expanded(*x.constant, shape));
}

Result ShapeOf(Call& call) {
  const Value& x = call[0];
  const auto place = [&](int64_t axis) {
    return std::clamp<int64_t>(FromStart(axis, x.rank()), 0, x.rank());
  };
  const int64_t end = place(call.Int("end", x.rank()));
  std::vector<double> sizes;
  for (int64_t axis = place(call.Int("start", 0)); axis < end; ++axis) {
    // The two batch sizes are 1 apart.
    const int64_t per_example = x.shapes[1][axis] - x.shapes[0][axis];
    sizes.push_back(static_cast<double>(per_example) * kBatchUnit +
                    static_cast<double>(x.shapes[0][axis] - per_example * call.builder.batch[0]));
  }
  return IntsValue(sizes);
}

// `shape` with ONNX's 0 and -1 resolved, and with the batch size put in.
absl::StatusOr<Shape> Resolved(Ints shape, const Shape& input, int64_t batch) {
  constexpr auto kUnit = static_cast<int64_t>(kBatchUnit);
  for (int64_t& size : shape) {
    const int64_t per_example = size < 0 ? 0 : (size + kUnit / 2) / kUnit;
    size += per_example * (batch - kUnit);
  }
  QP_ASSIGN_OR_RETURN(const Signature signature, SignatureOf(ops::Reshape{shape}, {input}));
  return signature.output;
}

// A file with a fixed batch size has it written into its shapes. It is on the first axis that has
// as many elements before it as the input's batch axis has.
absl::StatusOr<Shape> AtOtherBatch(Shape shape, const Value& x,
                                   const std::array<int64_t, 2>& batch) {
  const auto from = std::mismatch(x.shapes[0].begin(), x.shapes[0].end(), x.shapes[1].begin());
  const int64_t before = SizeBefore(x.shape(), from.first - x.shapes[0].begin());
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (SizeBefore(shape, axis) != before || shape[axis] % batch[0] != 0) continue;
    shape[axis] = shape[axis] / batch[0] * batch[1];
    return shape;
  }
  return BadInput("its shape ", ShapeText(shape), " fits one batch size only; export the model ",
                  "with a dynamic batch axis");
}

Result Reshape(Call& call) {
  QP_ASSIGN_OR_RETURN(const Ints shape, call.Whole("shape", 1));
  if (call.Int("allowzero", 0) != 0 && std::count(shape.begin(), shape.end(), 0) > 0) {
    return BadInput("its output is empty; every size must be 1 or more");
  }
  const Value& x = call[0];
  const std::array<int64_t, 2>& batch = call.builder.batch;
  const bool names_batch = std::any_of(shape.begin(), shape.end(), NamesBatch);
  const bool written_in = call.builder.fixed_batch && !names_batch && x.shapes[0] != x.shapes[1];
  Shapes to;
  QP_ASSIGN_OR_RETURN(to[0], Resolved(shape, x.shapes[0], batch[0]));
  QP_ASSIGN_OR_RETURN(
      to[1], written_in ? AtOtherBatch(to[0], x, batch) : Resolved(shape, x.shapes[1], batch[1]));
  return call.Reshape(x, to, /*own=*/true);
}

Result Flatten(Call& call) {
  const Value& x = call[0];
  int64_t axis = call.Int("axis", 1);
  if (axis != x.rank()) {
    QP_ASSIGN_OR_RETURN(axis, CheckedAxis(axis, x.rank()));
  }
  if (x.constant == nullptr) return Move(call, ops::Flatten{axis}, {x});
  const Shape to = {SizeBefore(x.shape(), axis), SizeFrom(x.shape(), axis)};
  return call.Reshape(x, {to, to});
}

// For each axis, whether the node's `axes` name it.
absl::StatusOr<std::vector<bool>> Marked(const Ints& axes, int64_t rank) {
  std::vector<bool> marked(rank);
  for (const int64_t each : axes) {
    QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(each, rank));
    if (marked[axis]) return BadInput("it names axis ", axis, " twice");
    marked[axis] = true;
  }
  return marked;
}

Result Squeeze(Call& call) {
  const Value& x = call[0];
  QP_ASSIGN_OR_RETURN(const Ints axes, call.Whole("axes", 1));
  QP_ASSIGN_OR_RETURN(const std::vector<bool> marked, Marked(axes, x.rank()));
  Shapes to;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const bool single = x.shapes[0][axis] == 1 && x.shapes[1][axis] == 1;
    if (marked[axis] && !single) return BadInput("the size of its axis ", axis, " is not always 1");
    if (axes.empty() ? single : marked[axis]) continue;
    for (const int which : {0, 1}) to[which].push_back(x.shapes[which][axis]);
  }
  return call.Reshape(x, to, /*own=*/true);
}

Result Unsqueeze(Call& call) {
  const Value& x = call[0];
  QP_ASSIGN_OR_RETURN(const Ints axes, call.Whole("axes", 1));
  QP_ASSIGN_OR_RETURN(const std::vector<bool> marked, Marked(axes, x.rank() + std::ssize(axes)));
  Shapes to;
  for (const int which : {0, 1}) {
    const int64_t* size = x.shapes[which].data();
    for (const bool is_new : marked) to[which].push_back(is_new ? 1 : *size++);
  }
  return call.Reshape(x, to, /*own=*/true);
}

Result Transpose(Call& call) {
  const Value& x = call[0];
  Ints reversed(x.rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const ops::Transpose op = {call.Get("perm", reversed)};
  if (x.constant == nullptr) return Move(call, op, {x});
  QP_RETURN_IF_ERROR(SignatureOf(op, {x.shape()}).status());
  return Transposed(x, op.order);
}

Result Concat(Call& call) {
  QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(call.Int("axis", 1), call[0].rank()));
  std::vector<Value> parts;
  bool constant = true;
  for (size_t input = 0; input < call.input_count(); ++input) {
    if (!call.Has(input)) return BadInput("its input ", input, " is missing");
    parts.push_back(call[input]);
    constant &= call.IsConstant(input) &&
                !(call.builder.training.wanted() && call.builder.Trains(call[input]));
  }
  if (!constant) return Move(call, ops::Concat{axis}, parts);
  Constant joined = {parts[0].type, parts[0].shape()};
  joined.shape[axis] = 0;
  for (size_t input = 0; input < parts.size(); ++input) {
    QP_RETURN_IF_ERROR(call.Known(input).status());
    Shape next = parts[input].shape();
    if (next.size() == joined.shape.size()) next[axis] = joined.shape[axis] += next[axis];
    if (next != joined.shape || parts[input].type != joined.type) {
      return BadInput("its inputs must differ only along its axis");
    }
  }
  QP_RETURN_IF_ERROR(CheckComputed(joined.shape));
  for (int64_t row = 0; row < SizeBefore(joined.shape, axis); ++row) {
    for (const Value& part : parts) {
      const int64_t length = SizeFrom(part.shape(), axis);
      const auto first = part.constant->values.begin() + row * length;
      joined.values.insert(joined.values.end(), first, first + length);
    }
  }
  return Value::Of(std::move(joined));
}

// The slices `picks` of a constant along `axis`, which `sizes` replaces in its shape.
absl::StatusOr<Constant> Take(const Constant& from, int64_t axis, const Ints& picks,
                              const Shape& sizes) {
  Constant taken = {from.type, from.shape};
  taken.shape.insert(taken.shape.erase(taken.shape.begin() + axis), sizes.begin(), sizes.end());
  QP_RETURN_IF_ERROR(CheckComputed(taken.shape));
  const int64_t size = from.shape[axis];
  const int64_t length = SizeFrom(from.shape, axis + 1);
  for (int64_t row = 0; row < SizeBefore(from.shape, axis); ++row) {
    for (const int64_t pick : picks) {
      if (pick < -size || pick >= size) return BadInput("its index ", pick, " is out of range");
      const auto first = from.values.begin() + (row * size + FromStart(pick, size)) * length;
      taken.values.insert(taken.values.end(), first, first + length);
    }
  }
  return taken;
}

// Training a part of a parameter on its own is right as long as nothing reads another.
Result PartOf(Call& call, const Value& x, int64_t axis, const Ints& picks, const Shape& sizes) {
  QP_ASSIGN_OR_RETURN(Value part, x.Rearranged([&](const Constant& from) {
    return Take(from, axis, picks, sizes);
  }));
  std::set<int64_t> distinct;
  for (const int64_t pick : picks) distinct.insert(FromStart(pick, x.shape()[axis]));
  if (distinct.size() < picks.size()) call.builder.TakeAsFixed(x.AsWeight());
  absl::StrAppend(&part.origin.part, axis, ":", absl::StrJoin(picks, ","), ";");
  return part;
}

Result Gather(Call& call) {
  QP_ASSIGN_OR_RETURN(const Value table, call.Known(0));
  QP_ASSIGN_OR_RETURN(const int64_t axis, CheckedAxis(call.Int("axis", 0), table.rank()));
  if (call.IsConstant(1)) {
    QP_ASSIGN_OR_RETURN(const Ints picks, call.Whole("indices", 1));
    return PartOf(call, table.rank() == 2 ? table.AsWeight() : table, axis, picks, call[1].shape());
  }
  if (axis != 0 || table.rank() != 2) return BadInput("rank: an embedding picks rows of a matrix");
  return call.AddWeighted(ops::Embedding{table.shape()[0], table.shape()[1]}, call[1], table);
}

Result Slice(Call& call) {
  QP_ASSIGN_OR_RETURN(const Value x, call.Known(0));
  QP_ASSIGN_OR_RETURN(const Ints starts, call.Whole("starts", 1));
  QP_ASSIGN_OR_RETURN(const Ints ends, call.Whole("ends", 2));
  Ints first_axes(starts.size());
  std::iota(first_axes.begin(), first_axes.end(), 0);
  QP_ASSIGN_OR_RETURN(const Ints axes, call.Whole("axes", 3, first_axes));
  QP_ASSIGN_OR_RETURN(const Ints steps, call.Whole("steps", 4, Ints(starts.size(), 1)));
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    return BadInput("it needs as many ends, axes and steps as starts");
  }
  QP_RETURN_IF_ERROR(Marked(axes, x.rank()).status());
  QP_RETURN_IF_ERROR(CheckComputed(x.shape()));
  Value sliced = x;
  for (size_t i = 0; i < starts.size(); ++i) {
    const int64_t axis = FromStart(axes[i], x.rank());
    const int64_t size = x.shape()[axis];
    const int64_t step = std::clamp(steps[i], -size, size);
    for (const int64_t end : {starts[i], ends[i]}) {
      const double distance = std::abs(static_cast<double>(end));
      if (distance < kBatchUnit / 2 || distance >= 0x1p62) continue;
      return BadInput("it computes with the batch size, which the engines cannot");
    }
    if (step == 0 || size == 0) return BadInput("its step is 0, or its input is empty");
    const int64_t last = step > 0 ? size : size - 1;
    const int64_t end = std::clamp<int64_t>(FromStart(ends[i], size), step > 0 ? 0 : -1, last);
    Ints picks;
    for (int64_t at = std::clamp<int64_t>(FromStart(starts[i], size), 0, last);
         step > 0 ? at < end : at > end; at += step) {
      picks.push_back(at);
    }
    QP_ASSIGN_OR_RETURN(sliced, PartOf(call, sliced, axis, picks, {std::ssize(picks)}));
  }
  return sliced;
}

}  // namespace

RuleTable TensorRules() {
  return {{"Cast", {Cast}},
          {"CastLike", {CastLike, 2, 2}},
          {"Concat", {Concat, 1, SIZE_MAX}},
          {"Constant", {MakeConstant, 0, 0}},
          {"Expand", {Expand, 2, 2}},
          {"Flatten", {Flatten}},
          {"Gather", {Gather, 2, 2}},
          {"Identity", {PassOn}},
          {"Reshape", {Reshape, 1, 2}},
          {"Shape", {ShapeOf}},
          {"Slice", {Slice, 1, 5}},
          {"Squeeze", {Squeeze, 1, 2}},
          {"Transpose", {Transpose}},
          {"Unsqueeze", {Unsqueeze, 1, 2}}};
}

}  // namespace qparity::onnx
