#include "compare/tools/report/history.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace qparity::report {
namespace {

constexpr int64_t kMostColumns = 2000;

// A gradient's mean is near 0 whatever its size.
bool IsGradient(const Entry& entry) {
  return entry.phase == Phase::kBackward || entry.phase == Phase::kSum;
}

float Summary(const ComparedTensor& tensor, int side) {
  const Entry& entry = tensor.entry;
  if (const std::optional<Digest>& digest = tensor.digests[side]) {
    return static_cast<float>(IsGradient(entry) ? digest->rms : digest->mean);
  }
  const std::vector<double>& values = tensor.values[side];
  if (values.empty()) return NAN;
  const auto count = static_cast<double>(values.size());
  if (values.size() == 1 || !IsGradient(entry)) {
    return static_cast<float>(std::reduce(values.begin(), values.end()) / count);
  }
  const double squares = std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0);
  return static_cast<float>(std::sqrt(squares / count));
}

const char* SummaryName(const ComparedTensor& tensor) {
  const bool large = tensor.digests[0] || tensor.digests[1];
  if (!large && tensor.values[0].size() <= 1 && tensor.values[1].size() <= 1) return "value";
  return IsGradient(tensor.entry) ? "root mean square" : "mean";
}

}  // namespace

History::History(int64_t steps)
    : steps_per_column_(std::max<int64_t>(1, (steps + kMostColumns - 1) / kMostColumns)) {}

void History::Add(int64_t position, const ComparedStep& step) {
  for (const ComparedTensor& tensor : step.tensors) {
    const auto [place, is_new] = places_.emplace(tensor.entry.key, series_.size());
    if (is_new) series_.push_back({tensor.entry, SummaryName(tensor)});
    Series& series = series_[place->second];
    series.has_finding = series.has_finding || tensor.is_finding;
    Append({position,
            tensor.standing,
            static_cast<float>(tensor.ratio),
            {Summary(tensor, 0), Summary(tensor, 1)}},
           series.cells);
  }
}

void History::Coarsen() {
  steps_per_column_ *= 2;
  for (Series& series : series_) {
    for (const Cell& cell : std::exchange(series.cells, {})) Append(cell, series.cells);
  }
}

void History::Append(const Cell& cell, std::vector<Cell>& cells) const {
  if (cells.empty() ||
      cells.back().position / steps_per_column_ != cell.position / steps_per_column_) {
    cells.push_back(cell);
  } else if (std::pair(cell.standing, cell.ratio) >
             std::pair(cells.back().standing, cells.back().ratio)) {
    cells.back() = cell;
  }
}

}  // namespace qparity::report
