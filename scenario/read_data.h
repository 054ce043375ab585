#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "scenario/data/examples.h"
#include "scenario/value.h"

namespace qparity::scenario {

struct Data {
  Examples train;
  // Its count is 0 if there is no test data.
  Examples test;
};

// `table` is the scenario's [data].
absl::StatusOr<Data> ReadData(const Value& table, uint64_t seed);

// From a file's path, a number, or nested lists of numbers.
absl::StatusOr<Array> ReadArray(const Value& value);

// An error about an array's values. It names the file that they came from, if there is one.
absl::Status ArrayError(const Value& value, absl::string_view message);

// Without its axes of size 1.
Shape Squeezed(Shape shape);

}  // namespace qparity::scenario
