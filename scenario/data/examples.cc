#include "scenario/data/examples.h"

#include <memory>
#include <utility>

#include "qparity/core.h"

namespace qparity {
namespace {

Column From(int64_t first, const Column& column) {
  return {column.shape, [first, read = column.read](int64_t example, float* into) {
            read(first + example, into);
          }};
}

}  // namespace

Tensor Column::Gather(const std::vector<int64_t>& examples) const {
  Shape batch_shape = shape;
  batch_shape.insert(batch_shape.begin(), std::ssize(examples));
  Tensor batch = Tensor::Uninitialized(batch_shape);
  const int64_t size = ElementCount(shape);
  for (int64_t row = 0; row < std::ssize(examples); ++row) {
    read(examples[row], batch.data() + row * size);
  }
  return batch;
}

Examples Examples::Slice(int64_t first, int64_t length) const {
  return {length, From(first, input), From(first, target)};
}

Column RowsOf(Array array) {
  const Shape shape(array.shape.begin() + 1, array.shape.end());
  return {shape,
          [rows = std::make_shared<const Array>(std::move(array)), size = ElementCount(shape)](
              int64_t example, float* into) { rows->Read(example * size, size, into); }};
}

Column Normalized(Column column, float subtract, float divide) {
  if (subtract == 0 && divide == 1) return column;
  const int64_t size = ElementCount(column.shape);
  return {column.shape, [=, read = std::move(column.read)](int64_t example, float* into) {
            read(example, into);
            for (int64_t i = 0; i < size; ++i) into[i] = (into[i] - subtract) / divide;
          }};
}

Examples Generate(const Generator& generator, int64_t count, uint64_t seed) {
  const auto label = [labels = RandomStream(seed, "data/target"), classes = generator.classes](
                         int64_t example) { return labels.Below(example, classes); };
  const auto input = [=, size = ElementCount(generator.shape)](int64_t example, float* into) {
    const RandomStream pattern(seed, "data/pattern", label(example));
    const RandomStream noise(seed, "data/noise", example);
    const auto spread = static_cast<float>(generator.noise);
    for (int64_t i = 0; i < size; ++i) {
      into[i] = generator.constant.value_or(pattern.Normal(i) + spread * noise.Normal(i));
    }
  };
  const auto target = [=](int64_t example, float* into) {
    *into = static_cast<float>(label(example));
  };
  return {count, {generator.shape, input}, {Shape{}, target}};
}

Examples TextWindows(std::string text, int64_t window) {
  const int64_t length = std::ssize(text);
  const auto bytes = std::make_shared<const Array>(Array{{length}, {}, std::move(text)});
  return {length - window,
          {{window}, [=](int64_t example, float* into) { bytes->Read(example, window, into); }},
          {Shape{}, [=](int64_t example, float* into) { bytes->Read(example + window, 1, into); }}};
}

}  // namespace qparity
