#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "compare/storage/dump/dump.h"

namespace qparity {

struct InspectQuery {
  // A tensor, a layer, or a pattern with `*` and `?`. Without it, no values are read.
  std::optional<std::string> tensors;
  // Both ends count.
  std::optional<int64_t> first_step;
  std::optional<int64_t> last_step;
  // Keep every element, and not only the statistics.
  bool values = false;
  // See DumpReader::ReadAsBfloat16.
  std::vector<std::string> bfloat16;
};

// One tensor at one step.
struct TensorSample {
  StepContext context;
  Shape shape;
  // Of the finite elements. NaN if there are none.
  double min = 0;
  double max = 0;
  double mean = 0;
  int64_t nans = 0;
  int64_t infinities = 0;
  // If the query asked for them, or there is just one.
  std::vector<double> values;
  // See DumpReader::ReadRemainders.
  std::vector<int64_t> remainders;
  std::optional<DType> type;

  long double Exact(size_t index) const {
    return static_cast<long double>(values[index]) + (remainders.empty() ? 0 : remainders[index]);
  }
};

// Fills in the sample's statistics.
void Summarize(const std::vector<double>& values, TensorSample& sample);

struct InspectedTensor {
  std::string key;
  // As first seen.
  Shape shape;
  std::optional<DType> type;
  bool shape_varies = false;
  bool type_varies = false;
  int64_t steps = 0;
  int64_t first_step = 0;
  int64_t last_step = 0;
  std::vector<TensorSample> history;
};

// What a dump holds within a query's steps.
struct Inspection {
  std::string path;
  InspectQuery query;
  bool plain = false;
  bool finished = false;
  DumpProperties properties;
  std::vector<std::string> notes;
  std::vector<StepContext> steps;
  // In the order of first appearance.
  std::vector<InspectedTensor> tensors;
};

// A query that selects nothing is an error.
absl::StatusOr<Inspection> Inspect(const std::filesystem::path& path, const InspectQuery& query);

}  // namespace qparity
