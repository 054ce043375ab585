#include "compare/judge/formats/evidence.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_format.h"

namespace qparity::formats {
namespace {

using referee::BlockScale;
using referee::Extremes;
using referee::LowBitFormat;

// Elements are taken in runs, whose blocks then need to be looked through only once.
constexpr int64_t kRun = 32;
constexpr int64_t kMostRuns = 512;
constexpr int64_t kQuickElements = 128;
constexpr int64_t kMostAdded = 32;
constexpr int64_t kMostDiffering = 1024;
// A sound quantizer leans this many standard deviations once in 10^9 tests.
constexpr double kChance = 6;

// What three roundings may do, and at least as much as an epsilon that is added to a scale does.
double SlackFor(double epsilon) { return std::max(1.5 * epsilon, 0x1p-13); }

bool IsPowerOfTwo(double x) { return x > 0 && std::isfinite(x) && x == std::exp2(std::logb(x)); }

bool AreNear(double a, double b, double bound) {
  return a == b || std::abs(a - b) <= bound || (std::isnan(a) && std::isnan(b));
}

std::vector<int64_t> SpreadOver(int64_t size) {
  const int64_t runs = (size + kRun - 1) / kRun;
  const int64_t taken = std::min(runs, kMostRuns);
  const RandomStream stream(0, "runs");
  std::vector<int64_t> indices;
  for (int64_t n = 0; n < taken; ++n) {
    const int64_t run = n * runs / taken + stream.Below(n, runs / taken);
    for (int64_t i = run * kRun; i < std::min(size, (run + 1) * kRun); ++i) indices.push_back(i);
  }
  return indices;
}

}  // namespace

// One element beside a format.
struct Evidence::Element {
  enum class Fit { kExact, kNearTie, kNone };

  // Whether y is what the code of `position` stands for.
  bool IsCodeOf(double position, const BlockScale& own, double draw) const {
    const double value = format.Dequantized(format.Code(position, own, draw), own);
    // A straight-through estimator adds the difference to x, and a zero point a block's end.
    const double size = std::abs(value) + (format.has_zero_point() ? referee::AmaxOf(*range) : 0);
    const double least = epsilon == 0x1p-10 ? 0x1p-24 : 0;
    return AreNear(value, y,
                   std::isfinite(value)
                       ? SlackFor(epsilon) * size + epsilon * std::abs(x - value) + least
                       : 0);
  }

  bool IsRoundingOf(double position, const BlockScale& own) const {
    return IsCodeOf(position, own, 0) || (format.is_stochastic() && IsCodeOf(position, own, 1));
  }

  bool IsNearlyRoundingOf(double position, const BlockScale& own) const {
    const double nudge =
        SlackFor(epsilon) * (format.has_zero_point() ? format.target() : std::abs(position));
    return IsRoundingOf(position - nudge, own) || IsRoundingOf(position + nudge, own);
  }

  Fit Test() const {
    if (IsRoundingOf(scaled, scale)) return Fit::kExact;
    if (IsNearlyRoundingOf(scaled, scale)) return Fit::kNearTie;
    for (const BlockScale& other : Neighbours()) {
      if (IsNearlyRoundingOf(format.Scaled(x, other), other)) return Fit::kNearTie;
    }
    return draws && format.is_stochastic() && IsOneFarther() ? Fit::kNearTie : Fit::kNone;
  }

  // Noise that is off by half a step reaches a third value, and is then to be found biased.
  bool IsOneFarther() const {
    if (!std::isfinite(scaled)) return false;
    const double step = format.grid().StepAt(std::abs(scaled));
    const double below = std::floor(scaled / step) * step;
    // Past a power of two that value is off the grid, whose step has doubled.
    const auto is_near = [&](double code) {
      return AreNear(format.Dequantized(code, scale), y, SlackFor(epsilon) * std::abs(y));
    };
    return is_near(below - step) || is_near(below + 2 * step) ||
           IsRoundingOf(below - step, scale) || IsRoundingOf(below + 2 * step, scale) ||
           IsRoundingOf(scaled - step, scale) || IsRoundingOf(scaled + step, scale);
  }

  // A scale that is itself rounded may lie near a tie too.
  const std::array<BlockScale, 2>& Neighbours() const {
    if (neighbours) return *neighbours;
    double noise = std::max(1.5 * epsilon, 0x1p-20);
    if (format.has_power_of_two_scale()) {
      // The error of a logarithm grows with its size.
      const double log =
          std::log2(format.scales_by_ratio() ? scale.whole() : referee::AmaxOf(*range));
      const double rounding = std::isfinite(log) ? epsilon * (1 + std::abs(log)) / 2 : 0;
      noise = std::clamp(rounding, 0x1p-20, 0.1);
    }
    const auto moved = [&](double by) {
      const double least = range->least * (format.has_zero_point() ? 1 - by : 1 + by);
      return format.ScaleOf({least, range->greatest * (1 + by)}, tensor_amax);
    };
    return neighbours.emplace(std::array{moved(noise), moved(-noise)});
  }

  double Position() const { return format.grid().LevelOf(scaled); }

  bool IsExactTie() const {
    const double position = Position();
    return position - std::floor(position) == 0.5 && scaled > scale.lowest &&
           scaled < scale.highest && IsPowerOfTwo(scale.scale) && IsPowerOfTwo(scale.of_tensor);
  }

  const LowBitFormat& format;
  double epsilon;
  bool draws;
  double tensor_amax;
  const Extremes* range = nullptr;
  BlockScale scale;
  mutable std::optional<std::array<BlockScale, 2>> neighbours;
  int64_t index = 0;
  double x = 0;
  double y = 0;
  double scaled = 0;
};

Evidence::Evidence(const std::vector<Sample>& samples, double epsilon, bool draws)
    : epsilon_(epsilon), draws_(draws) {
  for (const Sample& sample : samples) {
    Call call{.sample = sample, .all = SpreadOver(sample.x.size())};
    for (int64_t i = 0, size = sample.x.size(), lost = 0; i < size; ++i) {
      call.tensor_amax = std::max<double>(call.tensor_amax, std::abs(sample.x[i]));
      if (std::isfinite(sample.y[i])) {
        call.largest_output = std::max<double>(call.largest_output, std::abs(sample.y[i]));
      } else if (size > kRun * kMostRuns && lost++ < kMostAdded) {
        call.all.push_back(i);
      }
    }
    calls_.push_back(std::move(call));
  }
  const auto telling =
      std::ranges::find_if(calls_, [](const Call& each) { return each.tensor_amax > 0; });
  Call& first = telling == calls_.end() ? calls_[0] : *telling;
  const int64_t count = std::min(std::ssize(first.all), kQuickElements);
  for (int64_t n = 0; n < count; ++n) {
    first.quick.push_back(first.all[n * std::ssize(first.all) / count]);
  }
}

const Extremes& Evidence::Call::RangeOf(const referee::Blocking& blocks, int64_t start) const {
  auto known = std::ranges::find(ranges, blocks, &std::pair<referee::Blocking, Ranges>::first);
  Ranges& by_start =
      (known == ranges.end() ? ranges.emplace_back(blocks, Ranges()) : *known).second;
  const auto [found, is_new] = by_start.try_emplace(start);
  Extremes& range = found->second;
  if (is_new) blocks.ForEachIn(start, [&](int64_t i) { range.Include(sample.x[i]); });
  return range;
}

template <typename Visit>
void Evidence::Walk(const LowBitFormat& format, const Call& call, const Indices& indices,
                    double amax, Visit visit) const {
  const referee::Blocking blocks = format.BlocksOf(shape());
  const Extremes given = {amax, amax};
  Element element{format, epsilon_, draws_, call.tensor_amax};
  int64_t block = -1;
  for (const int64_t i : indices) {
    if (const int64_t start = blocks.StartOf(i); start != block) {
      block = start;
      element.range = amax != 0 ? &given : &call.RangeOf(blocks, start);
      element.scale = format.ScaleOf(*element.range, call.tensor_amax);
      element.neighbours.reset();
    }
    element.index = i;
    element.x = call.sample.x[i];
    element.y = call.sample.y[i];
    element.scaled = format.Scaled(element.x, element.scale);
    if (!visit(element)) return;
  }
}

int64_t Evidence::Misfits(const LowBitFormat& format, const Call& call, const Indices& indices,
                          double amax, int64_t most) const {
  int64_t misfits = 0;
  Walk(format, call, indices, amax, [&](const Element& each) {
    if (each.Test() == Element::Fit::kNone) ++misfits;
    return misfits <= most;
  });
  return misfits;
}

// A scale that the input does not give is found from the largest output, which is one of the codes.
double Evidence::AmaxFor(const LowBitFormat& format, const Call& call,
                         const Indices& indices) const {
  if (format.history() == 0 || !format.has_one_block()) return 0;
  if (call.sample.amax != 0 || call.largest_output == 0) return call.sample.amax;
  const referee::ElementGrid& grid = format.grid();
  const auto top = static_cast<int>(grid.LevelOf(grid.highest));
  // The codes of a quantizer that does not clamp go on beyond the largest.
  const int beyond = 7 << grid.mantissa_bits;
  double best = 0;
  // The more that are allowed, the longer each wrong code takes.
  for (const int64_t allowed :
       {int64_t{0}, std::min<int64_t>(std::ssize(indices), kQuickElements)}) {
    int64_t fewest = allowed + 1;
    for (int n = 0; n < top + beyond && fewest > 0; ++n) {
      const double amax =
          call.largest_output / grid.ValueOf(n < top ? top - n : n + 1) * format.target();
      if (best == 0) best = amax;
      const int64_t misfits = Misfits(format, call, indices, amax, fewest - 1);
      if (misfits < fewest) std::tie(fewest, best) = std::pair(misfits, amax);
    }
    if (fewest == 0) break;
  }
  return best;
}

bool Evidence::LookWhereOthersDiffer(const Evidence& other) {
  bool any = false;
  for (size_t n = 0; n < calls_.size(); ++n) {
    const ConstView& y = calls_[n].sample.y;
    const ConstView& theirs = other.calls_[n].sample.y;
    const double slack = SlackFor(std::max(epsilon_, other.epsilon_));
    Indices differing;
    for (int64_t i = 0, size = y.size(); i < size && std::ssize(differing) < kMostDiffering; ++i) {
      const double bound = slack * std::min(std::abs(y[i]), std::abs(theirs[i]));
      if (!AreNear(y[i], theirs[i], bound)) differing.push_back(i);
    }
    any |= !differing.empty();
    Indices& all = calls_[n].all;
    all.insert(all.end(), differing.begin(), differing.end());
    std::ranges::sort(all);
    all.erase(std::unique(all.begin(), all.end()), all.end());
  }
  return any;
}

Tally Evidence::Count(const Settings& settings, int64_t most) const {
  const LowBitFormat format = Parsed(settings);
  Tally tally;
  if (most != kAll && (tally.misfits = QuickMisfits(settings, most)) > most) return tally;
  tally.misfits = 0;
  for (const Call& call : calls_) {
    tally.amax = AmaxFor(format, call, call.all);
    Walk(format, call, call.all, tally.amax, [&](const Element& each) {
      const Element::Fit fit = each.Test();
      const bool tie = each.IsExactTie();
      ++tally.elements;
      tally.misfits += fit == Element::Fit::kNone ? 1 : 0;
      tally.ties += tie ? 1 : 0;
      (tie ? tally.ties_missed : tally.near_ties) += fit == Element::Fit::kNearTie ? 1 : 0;
      // The value that sets a scale can land a few roundings past the end.
      const double slack = SlackFor(epsilon_) * format.target();
      const bool within =
          !(each.scaled > each.scale.highest + slack || each.scaled < each.scale.lowest - slack);
      tally.overflowed += within ? 0 : 1;
      tally.flushed += each.x != 0 && each.y == 0 ? 1 : 0;
      tally.lost_zeros += each.x == 0 && std::isnan(each.y) ? 1 : 0;
      return tally.misfits <= most;
    });
    if (tally.misfits > most) break;
  }
  return tally;
}

int64_t Evidence::QuickMisfits(const Settings& settings, int64_t most) const {
  const LowBitFormat format = Parsed(settings);
  int64_t misfits = 0;
  for (auto call = calls_.rbegin(); call != calls_.rend() && misfits <= most; ++call) {
    if (call->quick.empty()) continue;
    misfits +=
        Misfits(format, *call, call->quick, AmaxFor(format, *call, call->quick), most - misfits);
  }
  return misfits;
}

int64_t Evidence::quick_elements() const {
  int64_t count = 0;
  for (const Call& call : calls_) count += std::ssize(call.quick);
  return count;
}

bool Evidence::AddMisfitsOf(const Settings& settings) {
  const LowBitFormat format = Parsed(settings);
  bool any = false;
  for (Call& call : calls_) {
    Indices misfits;
    Walk(format, call, call.all, AmaxFor(format, call, call.all), [&](const Element& each) {
      if (each.Test() == Element::Fit::kNone) misfits.push_back(each.index);
      return true;
    });
    if (misfits.empty()) continue;
    any = true;
    // A scale that is fitted needs sound elements too, or it would fit the misfits alone.
    if (format.history() > 0 && call.quick.empty()) {
      call.quick.assign(call.all.begin(), call.all.begin() + std::min(std::ssize(call.all), kRun));
    }
    const int64_t count =
        std::min(std::ssize(misfits), std::max(kMostAdded / std::ssize(calls_), kMostAdded / 4));
    for (int64_t n = 0; n < count; ++n) {
      call.quick.insert(call.quick.begin(), misfits[n * std::ssize(misfits) / count]);
    }
  }
  return any;
}

std::optional<std::string> Evidence::Bias(const Settings& settings) const {
  const LowBitFormat format = Parsed(settings);
  // The rounding errors in steps, weighted to show a lean in each of three directions.
  struct Lean {
    const char* positive;
    const char* negative;
    double sum = 0;
  };
  std::array leans = {Lean{"up", "down"}, Lean{"away from zero", "toward zero"},
                      Lean{"toward the nearest value", "toward the farther value"}};
  double count = 0;
  double squares = 0;
  for (const Call& call : calls_) {
    Walk(format, call, call.all, AmaxFor(format, call, call.all), [&](const Element& each) {
      const referee::ElementGrid& grid = format.grid();
      const double position = each.Position();
      // The ends clip noise that is wider than a step.
      if (!(position > grid.LevelOf(each.scale.lowest) + 1 &&
            position < grid.LevelOf(each.scale.highest) - 1))
        return true;
      const double step = each.scale.whole() * grid.StepAt(std::abs(each.scaled));
      const double error = (each.y - each.x) / step;
      if (!std::isfinite(error)) return true;
      const std::array weights = {1.0, std::copysign(1.0, position),
                                  std::copysign(1.0, std::round(position) - position)};
      for (size_t i = 0; i < leans.size(); ++i) leans[i].sum += weights[i] * error;
      squares += error * error;
      ++count;
      return true;
    });
  }
  // Noise that is added in a half type is itself rounded.
  const double rounding = SlackFor(epsilon_) * (format.grid().is_integer() ? 4 : 8) * count;
  const Lean& worst =
      *std::ranges::max_element(leans, {}, [](const Lean& each) { return std::abs(each.sum); });
  if (std::abs(worst.sum) <= kChance * (std::sqrt(squares) + 1) + rounding) {
    return std::nullopt;
  }
  return absl::StrFormat("rounds stochastically, but leans %s by %.2g of a step",
                         worst.sum > 0 ? worst.positive : worst.negative,
                         std::abs(worst.sum) / count);
}

int64_t Evidence::TiesApart(const Settings& settings, const Evidence& other) const {
  const LowBitFormat format = Parsed(settings);
  int64_t apart = 0;
  for (size_t n = 0; n < calls_.size(); ++n) {
    const Call& call = calls_[n];
    Walk(format, call, call.all, AmaxFor(format, call, call.all), [&](const Element& each) {
      const double step = each.scale.whole() * format.grid().StepAt(std::abs(each.scaled));
      const double gap = std::abs(each.y - other.calls_[n].sample.y[each.index]);
      apart += each.IsExactTie() && gap > step / 2 && gap < 1.5 * step ? 1 : 0;
      return true;
    });
  }
  return apart;
}

}  // namespace qparity::formats
