#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "qparity/core.h"
#include "scenario/data/array.h"

namespace qparity {

// The inputs, or the targets, of a data set.
struct Column {
  // Of one example.
  Shape shape;
  // Writes one example. It is a pure function of the index.
  std::function<void(int64_t example, float* into)> read;

  // The examples named, along a new first axis.
  Tensor Gather(const std::vector<int64_t>& examples) const;
};

struct Examples {
  int64_t count = 0;
  Column input;
  Column target;

  // `length` examples from `first` on.
  Examples Slice(int64_t first, int64_t length) const;
};

// One example for each index of the first axis, which the array must have.
Column RowsOf(Array array);

// (x - subtract) / divide, in float32.
Column Normalized(Column column, float subtract, float divide);

// Classes that can be learned: each has a random pattern of variance 1, and an example is its
// class's pattern plus noise.
struct Generator {
  Shape shape;
  int64_t classes = 10;
  // The noise's standard deviation.
  double noise = 1;
  // Makes every input element this value instead.
  std::optional<float> constant;
};
Examples Generate(const Generator& generator, int64_t count, uint64_t seed);

// Every run of `window` bytes, with the byte after it as its target. `text` must be longer.
Examples TextWindows(std::string text, int64_t window);

}  // namespace qparity
