#include "scenario/fit_data.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>
#include <variant>
#include <vector>

#include "engine/core/text.h"

namespace qparity::scenario {
namespace {

constexpr std::pair<const char*, Examples Data::*> kTargets[] = {{"target", &Data::train},
                                                                 {"test_target", &Data::test}};

template <typename... Kinds>
bool IsAnyOf(const Op& op) {
  return (std::holds_alternative<Kinds>(op) || ...);
}

// `shape` is that of one example's labels.
absl::Status ToLabels(const Value& source, const Shape& shape, int64_t classes,
                      Examples& examples) {
  std::vector<float> labels;
  Tensor target(examples.target.shape);
  for (int64_t example = 0; example < examples.count; ++example) {
    examples.target.read(example, target.data());
    for (const float* row = target.begin(); row != target.end(); row += classes) {
      const float* one = std::find(row, row + classes, 1.0F);
      if (one == row + classes || std::count(row, row + classes, 0.0F) != classes - 1) {
        return ArrayError(
            source, absl::StrCat(source.key, " has a value for each of the ", classes,
                                 " classes, but example ", example, " is not one-hot; save labels ",
                                 "with .argmax(-1), or set loss = \"mean_squared_error\""));
      }
      labels.push_back(static_cast<float>(one - row));
    }
  }
  Shape all = shape;
  all.insert(all.begin(), examples.count);
  examples.target = RowsOf(Array::Of(all, labels));
  return absl::OkStatus();
}

}  // namespace

absl::Status TakeOneHot(const Value& table, const Shape& scores, Data& data) {
  const int64_t classes = scores.back();
  if (classes == 1 || Squeezed(data.train.target.shape) != Squeezed(scores)) {
    return absl::OkStatus();
  }
  for (const auto& [key, part] : kTargets) {
    QP_RETURN_IF_ERROR(
        ToLabels(table.Section(key), Shape(scores.begin(), scores.end() - 1), classes, data.*part));
  }
  return absl::OkStatus();
}

absl::Status CheckLabels(const Value& table, int64_t classes, const Data& data) {
  constexpr int64_t kMostChecked = 1 << 20;
  for (const auto& [key, part] : kTargets) {
    const Examples& examples = data.*part;
    Tensor labels(examples.target.shape);
    for (int64_t row = 0; row < examples.count && row * labels.size() < kMostChecked; ++row) {
      examples.target.read(row, labels.data());
      for (const float label : labels) {
        if (label >= 0 && label < static_cast<float>(classes) && label == std::floor(label)) {
          continue;
        }
        return table.Section(key).Error("example ", row, " has the label ", NumberText(label),
                                        ", but the model scores the classes 0 to ", classes - 1,
                                        "; fix the labels, or widen the model's last layer");
      }
    }
  }
  return absl::OkStatus();
}

std::optional<std::string> ChannelsLastNote(const Model& model, const Shape& example) {
  // Grey, with or without alpha, RGB or RGBA.
  constexpr int64_t kMostChannels = 4;
  if (example.size() != 3 || example[2] > kMostChannels ||
      example[2] >= std::min(example[0], example[1])) {
    return std::nullopt;
  }
  std::set<std::string> in_the_datas_order = {"input"};
  for (const Layer& layer : model.layers) {
    const bool reached =
        std::any_of(layer.inputs.begin(), layer.inputs.end(),
                    [&](const auto& name) { return in_the_datas_order.contains(name); });
    if (!reached || IsAnyOf<ops::Transpose, ops::Reshape, ops::Flatten, ops::Linear, ops::MatMul,
                            ops::Embedding>(layer.op)) {
      continue;
    }
    if (IsAnyOf<ops::Conv2d, ops::ConvTranspose2d, ops::BatchNorm, ops::MaxPool2d, ops::AvgPool2d,
                ops::GlobalAvgPool>(layer.op)) {
      return absl::StrCat(
          "layer ", layer.name, " takes an example of ", ShapeText(example), " as ", example[0],
          " channels of ", example[1], " x ", example[2],
          ", but the last axis looks like the channels; if it is, start the layers with ",
          "{ op = \"transpose\", order = [0, 3, 1, 2] }");
    }
    in_the_datas_order.insert(layer.name);
  }
  return std::nullopt;
}

}  // namespace qparity::scenario
