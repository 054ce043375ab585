// How convolutions and pools are imported.
#include <algorithm>
#include <limits>

#include "engine/onnx/importer.h"

namespace qparity::onnx {
namespace {

using Result = absl::StatusOr<Value>;

constexpr int64_t kLargestAttribute = int64_t{1} << 24;
constexpr int64_t kWidestPadding = 256;

// The attributes that convolutions and pools share.
struct Window {
  Pair kernel;
  Pair stride;
  Pair dilation;
  Pair before;
  Pair after;
  std::string auto_pad;

  int64_t Reach(int axis) const { return dilation[axis] * (kernel[axis] - 1) + 1; }
  bool same() const { return auto_pad == "SAME_UPPER" || auto_pad == "SAME_LOWER"; }
  void Split(int axis, int64_t total) {
    total = std::max<int64_t>(total, 0);
    before[axis] = auto_pad == "SAME_UPPER" ? total / 2 : total - total / 2;
    after[axis] = total - before[axis];
  }
};

absl::StatusOr<Ints> Sizes(Call& call, const char* name, const Ints& otherwise, int64_t least) {
  Ints sizes = call.Get(name, otherwise);
  const auto fits = [&](int64_t size) { return size >= least && size <= kLargestAttribute; };
  if (sizes.size() == otherwise.size() && std::all_of(sizes.begin(), sizes.end(), fits))
    return sizes;
  return BadInput("its ", name, " must be ", otherwise.size(), " numbers from ", least, " to ",
                  kLargestAttribute);
}

absl::Status CheckImages(const Value& x) {
  if (x.rank() == 4) return absl::OkStatus();
  return BadInput("rank: it takes ", x.rank(), " axes, and the engines' windows slide over ",
                  "[batch, channels, height, width]");
}

absl::StatusOr<Window> ReadWindow(Call& call, const Ints& kernel_otherwise) {
  QP_ASSIGN_OR_RETURN(const Ints kernel, Sizes(call, "kernel_shape", kernel_otherwise, 1));
  QP_ASSIGN_OR_RETURN(const Ints stride, Sizes(call, "strides", {1, 1}, 1));
  QP_ASSIGN_OR_RETURN(const Ints gaps, Sizes(call, "dilations", {1, 1}, 1));
  QP_ASSIGN_OR_RETURN(const Ints pads, Sizes(call, "pads", {0, 0, 0, 0}, 0));
  Window window = {{kernel[0], kernel[1]}, {stride[0], stride[1]},
                   {gaps[0], gaps[1]},     {pads[0], pads[1]},
                   {pads[2], pads[3]},     call.Get<std::string>("auto_pad", "NOTSET")};
  if (window.same() || window.auto_pad == "NOTSET") return window;
  if (window.auto_pad != "VALID") return BadInput("attribute: its auto_pad is unknown");
  if (pads != Ints(4, 0)) return BadInput("attribute: it has pads, and an auto_pad of VALID");
  return window;
}

// Gives x `before` and `after` more rows or columns of `fill`. No op pads, so one edge is pooled
// from x, which gives it x's batch size, and is clipped to the fill.
Result Padded(Call& call, const Value& x, int axis, int64_t before, int64_t after, double fill) {
  if (before + after > kWidestPadding) return BadInput("it pads by over ", kWidestPadding);
  Pair across = {1, 1};
  across[axis] = x.shape()[2 + axis];
  QP_ASSIGN_OR_RETURN(Value edge, call.AddHelper(ops::MaxPool2d{across}, {x}));
  QP_ASSIGN_OR_RETURN(edge, call.AddHelper(ops::Clip{fill, fill}, {edge}));
  std::vector<Value> parts(before + 1 + after, edge);
  parts[before] = x;
  return call.AddHelper(ops::Concat{2 + axis}, parts);
}

// The node's input, and the padding that is left for its layer to do.
struct Fitted {
  Value x;
  Pair padding;
};

// The engines pad both ends alike. Where that would give other windows, x is padded beforehand.
absl::StatusOr<Fitted> FitPadding(Call& call, Window& window, bool ceil_mode, double fill) {
  Fitted fitted;
  QP_ASSIGN_OR_RETURN(fitted.x, call.Float(0));
  for (const int axis : {0, 1}) {
    const int64_t size = fitted.x.shape()[2 + axis];
    const int64_t stride = window.stride[axis];
    if (window.same()) window.Split(axis, (size - 1) / stride * stride + window.Reach(axis) - size);
    const int64_t before = fitted.padding[axis] = window.before[axis];
    const int64_t room = size + before - window.Reach(axis);
    if (room + window.after[axis] < 0) return BadInput("its kernel does not fit its input");
    int64_t last = (room + window.after[axis]) / stride;
    // With ceil_mode a window may hang over the end, unless it would start in the padding.
    const bool overhangs = ceil_mode && (room + window.after[axis]) % stride != 0 &&
                           (last + 1) * stride < size + before;
    last += overhangs ? 1 : 0;
    if (!overhangs && room + before >= 0 && (room + before) / stride == last) continue;
    QP_ASSIGN_OR_RETURN(fitted.x, Padded(call, fitted.x, axis, before,
                                         std::max<int64_t>(last * stride - room, 0), fill));
    fitted.padding[axis] = 0;
  }
  return fitted;
}

template <typename Convolution>
Result AddConvolution(Call& call, Convolution op, const Value& x) {
  // The op's own checks come later, and no more channels than this can pass them.
  const std::optional<Value> bias = call.Bias(std::min(op.out_channels, kLargestAttribute));
  op.bias = bias.has_value();
  QP_ASSIGN_OR_RETURN(Value y, call.AddWeighted(op, x, call[1]));
  if (bias) QP_RETURN_IF_ERROR(call.builder.Give(y, "bias", *bias));
  return y;
}

absl::StatusOr<Window> ReadConvolution(Call& call) {
  QP_RETURN_IF_ERROR(call.Float(0).status());
  QP_RETURN_IF_ERROR(CheckImages(call[0]));
  QP_RETURN_IF_ERROR(CheckImages(call[1]));
  return ReadWindow(call, {call[1].shape()[2], call[1].shape()[3]});
}

Result Conv(Call& call) {
  QP_ASSIGN_OR_RETURN(Window w, ReadConvolution(call));
  QP_ASSIGN_OR_RETURN(const Fitted in, FitPadding(call, w, /*ceil_mode=*/false, 0));
  return AddConvolution(call,
                        ops::Conv2d{call[1].shape()[0], w.kernel, w.stride, in.padding, w.dilation,
                                    call.Int("group", 1)},
                        in.x);
}

Result ConvTranspose(Call& call) {
  QP_ASSIGN_OR_RETURN(Window w, ReadConvolution(call));
  QP_ASSIGN_OR_RETURN(const Ints extra, Sizes(call, "output_padding", {0, 0}, 0));
  QP_ASSIGN_OR_RETURN(const Ints asked, Sizes(call, "output_shape", {0, 0}, 0));
  Pair output_padding;
  for (const int axis : {0, 1}) {
    const int64_t size = call[0].shape()[2 + axis];
    const int64_t full = (size - 1) * w.stride[axis] + w.Reach(axis);
    int64_t output = full + extra[axis] - w.before[axis] - w.after[axis];
    if (asked[axis] > 0 || w.same()) {
      output = asked[axis] > 0 ? asked[axis] : size * w.stride[axis];
      w.Split(axis, full + extra[axis] - output);
    }
    output_padding[axis] = output - (full - 2 * w.before[axis]);
    if (output_padding[axis] < 0) {
      return BadInput("attribute: it cuts more from the end than from the start, and the engines ",
                      "pad both ends alike");
    }
  }
  const int64_t groups = std::clamp<int64_t>(call.Int("group", 1), 0, kLargestAttribute);
  return AddConvolution(call,
                        ops::ConvTranspose2d{call[1].shape()[1] * groups, w.kernel, w.stride,
                                             w.before, output_padding, w.dilation, groups},
                        call[0]);
}

absl::StatusOr<Window> ReadPool(Call& call) {
  QP_RETURN_IF_ERROR(CheckImages(call[0]));
  QP_ASSIGN_OR_RETURN(Window window, ReadWindow(call, {0, 0}));
  if (window.dilation != Pair{1, 1}) return BadInput("attribute: the engines' pools do not dilate");
  return window;
}

Result MaxPool(Call& call) {
  call.Int("storage_order", 0);
  QP_ASSIGN_OR_RETURN(Window w, ReadPool(call));
  QP_ASSIGN_OR_RETURN(const Fitted in, FitPadding(call, w, call.Int("ceil_mode", 0) != 0,
                                                  std::numeric_limits<float>::lowest()));
  return call.Add(ops::MaxPool2d{w.kernel, w.stride, in.padding}, {in.x});
}

Result AveragePool(Call& call) {
  const bool counts_padding = call.Int("count_include_pad", 0) != 0;
  QP_ASSIGN_OR_RETURN(Window w, ReadPool(call));
  QP_ASSIGN_OR_RETURN(const Fitted in, FitPadding(call, w, call.Int("ceil_mode", 0) != 0, 0));
  QP_ASSIGN_OR_RETURN(
      Value y, call.Add(ops::AvgPool2d{w.kernel, w.stride, in.padding, counts_padding}, {in.x}));
  // Zeros that were added beforehand have counted in the mean. Take out those that should not.
  for (const int axis : {0, 1}) {
    const int64_t size = call[0].shape()[2 + axis];
    const int64_t windows = y.shape()[2 + axis];
    if (in.x.shape()[2 + axis] == size) continue;
    if (windows > kLargestAttribute) return BadInput("its output is too large");
    Constant factors = {Type::kFloat, axis == 0 ? Shape{windows, 1} : Shape{windows}};
    for (int64_t i = 0; i < windows; ++i) {
      const int64_t start = i * w.stride[axis] - w.before[axis];
      const int64_t end =
          std::min(start + w.kernel[axis], size + (counts_padding ? w.after[axis] : 0));
      const int64_t counted = end - (counts_padding ? start : std::max<int64_t>(start, 0));
      factors.values.push_back(static_cast<double>(w.kernel[axis]) / static_cast<double>(counted));
    }
    QP_ASSIGN_OR_RETURN(y, call.AddHelper(ops::Multiply{}, {y, Value::Of(std::move(factors))}));
  }
  return y;
}

}  // namespace

RuleTable WindowRules() {
  return {{"AveragePool", {AveragePool}},
          {"Conv", {Conv, 2, 3}},
          {"ConvTranspose", {ConvTranspose, 2, 3}},
          {"MaxPool", {MaxPool}}};
}

}  // namespace qparity::onnx
