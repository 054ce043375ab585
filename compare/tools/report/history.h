#pragma once

#include <map>
#include <string>
#include <vector>

#include "compare/tools/report/comparer.h"

namespace qparity::report {

// One tensor in one column of the map: the worst of the column's steps that store it.
struct Cell {
  // The step's place among the run's steps.
  int64_t position = 0;
  Standing standing = Standing::kEqual;
  float ratio = 0;
  // For the curves; NaN for a side that lacks the tensor.
  Both<float> summary = {0, 0};
};

struct Series {
  Entry entry;
  // What a cell's summary is: "value", "mean" or, for a gradient, "root mean square".
  std::string summarized_by;
  // Rising, and only for the columns that store the tensor.
  std::vector<Cell> cells;
  bool has_finding = false;
};

// Every stored tensor's course over a run.
class History {
 public:
  explicit History(int64_t steps);

  // Positions must rise.
  void Add(int64_t position, const ComparedStep& step);
  // Doubles the steps in a column.
  void Coarsen();

  int64_t steps_per_column() const { return steps_per_column_; }
  // In the order of their first appearance.
  const std::vector<Series>& series() const { return series_; }

 private:
  void Append(const Cell& cell, std::vector<Cell>& cells) const;

  int64_t steps_per_column_;
  std::vector<Series> series_;
  std::map<std::string, size_t> places_;
};

}  // namespace qparity::report
