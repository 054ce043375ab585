#include "compare/oracles/quantizers/torch_histogram.h"

#include <numeric>

namespace qparity::referee::pytorch {
namespace {

// torch.histc
Array Count(const std::vector<double>& values, int64_t bins, Interval range) {
  if (range.low == range.high) {
    const auto only = static_cast<float>(range.low);
    range = {std::min(only - 1, std::nextafter(only, -HUGE_VALF)),
             std::max(only + 1, std::nextafter(only, HUGE_VALF))};
  }
  Array counts(Shape{bins});
  for (const double value : values) {
    const double at = F32(F32(F32(value - range.low) * bins) / F32(range.high - range.low));
    double& count = counts[static_cast<int64_t>(std::fmin(at, bins - 1))];
    count = F32(count + 1);
  }
  return counts;
}

// torch.linspace
std::vector<double> Linspace(Interval range, int64_t points) {
  const double step = F32(F32(range.high - range.low) / (points - 1));
  std::vector<double> line(points);
  for (int64_t i = 0; i < points; ++i) {
    line[i] = i < points / 2 ? Fma32(step, i, range.low) : Fma32(-step, points - 1 - i, range.high);
  }
  return line;
}

// Adds every `stride`th term from `from` up to `to` onto `sum`.
double Fold(double sum, const Array& terms, int64_t from, int64_t to, int64_t stride) {
  for (int64_t i = from; i < to; i += stride) sum = F32(sum + terms[i]);
  return sum;
}

// torch.sum of 8 to 8192 terms on AVX2. The terms stand in 32 columns, in blocks of 16 rows.
double Sum(const Array& terms) {
  const int64_t n = terms.size();
  const auto column = [&](int64_t k) {
    double blocks = 0;
    for (int64_t start = 0; start < n - n % 32; start += 512) {
      blocks = F32(blocks + Fold(0, terms, start + k, std::min(start + 512, n - n % 32), 32));
    }
    return blocks;
  };
  double sum = Fold(0, terms, n - n % 8, n, 1);
  for (int64_t k = 0; k < 8; ++k) {
    double lane = Fold(column(k), terms, n - n % 32 + k, n - n % 8, 8);
    for (const int64_t offset : {8, 16, 24}) lane = F32(lane + column(k + offset));
    sum = F32(sum + lane);
  }
  return sum;
}

// Each bin is cut in 16, and each piece goes where its middle falls in the wider range.
Array Stretched(const Histogram& old, Interval wider) {
  const int64_t bins = old.counts.size();
  if (old.range.low == old.range.high) {
    Array counts = Count({old.range.low}, bins, wider);
    const double total = Sum(old.counts);
    for (double& count : counts.values) count *= total;
    return counts;
  }
  const int64_t pieces = 16 * bins;
  const std::vector<double> starts = Linspace(old.range, pieces + 1);
  const std::vector<double> edges = Linspace(wider, bins + 1);
  const double half = F32(F32(F32(old.range.high - old.range.low) / pieces) / 2);
  Array counts(Shape{bins});
  for (int64_t i = 0; i < pieces; ++i) {
    const double count = old.counts[i / 16];
    if (count == 0) continue;
    const auto above = std::upper_bound(edges.begin(), edges.end(), F32(starts[i] + half));
    double& target = counts[std::clamp<int64_t>(above - edges.begin() - 1, 0, bins - 1)];
    target = F32(target + F32(count / 16));
  }
  return counts;
}

// The integral of density * t^2 over t from a to b.
double Moment(double a, double b, double density) {
  const auto cube = [](double t) { return F32(F32(t * t) * t); };
  return F32(density * F32(F32(cube(b) - cube(a)) / 3));
}

// The squared error of quantizing the whole histogram with cells laid over bins start..end.
double SquaredError(const Histogram& h, double cells, int64_t start, int64_t end) {
  const double bin_width = (h.range.high - h.range.low) / h.counts.size();
  const double w = F32(bin_width);
  const double cell = F32(bin_width * (end - start + 1) / cells);
  if (cell == 0) return 0;
  const double half = F32(cell / 2);
  Array errors(h.counts.shape);
  for (int64_t i = 0; i < h.counts.size(); ++i) {
    if (h.counts[i] == 0) continue;
    const double from = F32((i - start) * w);
    const double to = F32(from + w);
    const double from_cell = std::clamp(std::floor(from / cell), 0.0, cells - 1);
    const double to_cell = std::clamp(std::floor(to / cell), 0.0, cells - 1);
    const double density = F32(h.counts[i] / w);
    double error = Moment(F32(from - F32((from_cell + 0.5) * cell)), half, density);
    error = F32(error + F32((to_cell - from_cell - 1) * Moment(-half, half, density)));
    errors[i] = F32(error + Moment(-half, F32(to - F32(F32(to_cell * cell) + half)), density));
  }
  return Sum(errors);
}

}  // namespace

void Histogram::Add(const Array& x) {
  std::vector<double> values = x.values;
  std::erase_if(values, [](double value) { return std::isinf(value); });
  Interval wider = range;
  for (const double value : values) wider.Include(value);
  if (std::isfinite(wider.low)) {
    if (range != Interval{} && wider != range) counts = Stretched(*this, wider);
    const Array added = Count(values, counts.size(), wider);
    for (int64_t i = 0; i < counts.size(); ++i) counts[i] = F32(counts[i] + added[i]);
  }
  range = wider;
}

Interval Histogram::Search(double level_count) const {
  if (std::isnan(range.low) || range.low == range.high) return range;
  constexpr double kStep = 1e-5;
  std::vector<double> up_to(counts.size());
  std::partial_sum(counts.values.begin(), counts.values.end(), up_to.begin());
  const double total = Sum(counts);
  double alpha = 0;
  double beta = 1;
  double best = kInf;
  int64_t start = 0;
  int64_t end = counts.size() - 1;
  while (alpha < beta) {
    int64_t l = start;
    int64_t r = end;
    while (l < end && F32(up_to[l]) < F32((alpha + kStep) * total)) ++l;
    while (r > start && F32(up_to[r]) > F32((beta - kStep) * total)) --r;
    const bool from_left = l - start > end - r;
    if (from_left) alpha += kStep;
    if (!from_left) beta -= kStep;
    if (!from_left && r == end) continue;
    const double error =
        SquaredError(*this, level_count, from_left ? l : start, from_left ? end : r);
    if (error > best) break;
    best = error;
    if (from_left) start = l;
    if (!from_left) end = r;
  }
  const double width = F32(F32(range.high - range.low) / counts.size());
  return {F32(range.low + F32(width * start)), F32(range.low + F32(width * (end + 1)))};
}

}  // namespace qparity::referee::pytorch
