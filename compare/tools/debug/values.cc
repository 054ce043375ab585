#include "compare/tools/debug/values.h"

#include <algorithm>
#include <cmath>

#include "compare/judge/verdict/mismatch.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

using referee::Array;

// `used` takes the values that the sides went on from, in place of their own.
Values FromRecords(const Frame& frame, const std::string& key, bool used) {
  Values values{key};
  for (const int side : {kLeader, kFollower}) {
    const Tensor* tensor = used ? frame.records()[side].Used(key) : frame.TensorOf(side, key);
    if (tensor == nullptr) {
      values.absent[side] = frame.elided().contains(key) ? "fused away" : "missing";
    } else if (values.sides[kLeader] && tensor->shape() != values.shape) {
      values.absent[side] = "shape " + ShapeText(tensor->shape());
    } else {
      values.shape = tensor->shape();
      Array& array = values.sides[side].emplace(*tensor);
      values.types[side] = frame.TypeOf(side, key);
      if (const auto wide = frame.wide()[side].find(key); wide != frame.wide()[side].end()) {
        array.values = wide->second.values;
        values.remainders[side] = wide->second.remainders;
      }
    }
  }
  return values;
}

void AddExpected(const Frame& frame, const Entry& entry, Values& values) {
  if (frame.judge() == nullptr) return;
  for (const int side : {kLeader, kFollower}) {
    absl::StatusOr<referee::Expected> expected = frame.judge()->auditor(side).Expect(
        frame.records()[side], entry, frame.judge()->Elided(side, frame.context().mode));
    if (!expected.ok()) continue;
    if (!values.sides[0] && !values.sides[1]) values.shape = expected->value.shape;
    if (expected->value.shape == values.shape) values.expected[side] = *std::move(expected);
  }
}

// As JudgeStep decides it.
void AddAllowed(const Frame& frame, const Entry& entry, Values& values) {
  const ToleranceOverride* tolerance = frame.rules().ToleranceFor(entry);
  frame.TensorOf(kFollower, BoundKey(entry.key));
  const std::vector<double> bounds =
      FindExactBound(frame.records(), frame.wide(), entry.key).value_or(ExactTensor()).values;
  values.allowed.assign(values.size(), 0);
  for (int64_t i = 0; i < values.size(); ++i) {
    if (tolerance != nullptr && values.sides[0] && values.sides[1]) {
      values.allowed[i] = Allowance(*tolerance, (*values.sides[0])[i], (*values.sides[1])[i]);
      for (std::optional<referee::Expected>& expected : values.expected) {
        if (expected) expected->bound[i] += values.allowed[i];
      }
    } else if (std::ssize(bounds) == values.size() || bounds.size() == 1) {
      values.allowed[i] = bounds[bounds.size() == 1 ? 0 : i];
    } else if (values.referee() != nullptr) {
      values.allowed[i] = values.referee()->bound[i];
    }
  }
}

// The oracles' bounds are not stored. So only a call that the check found wrong is held to float64,
// with the bound of its worst element.
absl::StatusOr<Values> LookAtCall(Frame& frame, int at) {
  const Stop& stop = frame.stops()[at];
  Values values = FromRecords(frame, stop.key, /*used=*/false);
  const Values wide = FromRecords(frame, ExpectedKey(stop.key), /*used=*/false);
  const std::optional<Finding>& finding = frame.FindingAt(at);
  for (const int side : {kFollower, kLeader}) {
    if (stop.listed->calls[side] == calls::kNone) values.absent[side] = "no such call";
    if (!values.sides[side] || !wide.sides[side] || frame.Changed(stop.key)) continue;
    if (wide.size() != values.size()) continue;
    // The column shows what the wrong side should have had.
    if (finding && finding->judged_alone.value_or(side) != side) continue;
    referee::Expected& expected = values.expected[side].emplace(values.shape);
    expected.value.values = wide.sides[side]->values;
    values.held_to_expected[side] = finding && finding->judged_alone;
    for (int64_t i = 0; finding && i < values.size(); ++i) {
      expected.bound[i] =
          finding->bound + EpsilonOf(values.types[side]) * std::abs(expected.value[i]) / 2;
    }
  }
  if (values.sides[0] || values.sides[1]) return values;
  return BadInput(
      "its values are not stored, since the step is large and this call lies far from "
      "the finding");
}

const Array& Scaled(const referee::Rounding& inside) {
  return inside.has_blocks() ? inside.scaled : inside.position;
}

Array Clipped(const referee::Rounding& inside) {
  Array clipped = Scaled(inside);
  for (int64_t i = 0; i < clipped.size(); ++i) {
    const double position = inside.position[i];
    if (position < inside.lowest[i])
      clipped[i] = inside.has_blocks() ? inside.code[i] : inside.lowest[i];
    if (position > inside.highest[i])
      clipped[i] = inside.has_blocks() ? inside.code[i] : inside.highest[i];
  }
  return clipped;
}

// The levels that `output` lies on. One that is between two levels keeps its fraction.
Array LevelsOf(const Tensor& output, const referee::Rounding& inside) {
  Array levels = inside.has_blocks() ? inside.code : inside.level;
  const Array& units = inside.has_blocks() ? inside.block_scale : inside.spacing;
  for (int64_t i = 0; i < levels.size(); ++i) {
    if (Meets(output[i], inside.output, i)) continue;
    const double away = (output[i] - inside.output.value[i]) / units[i];
    const bool whole = std::abs(away - std::round(away)) < 1e-3 && !inside.has_blocks();
    levels[i] += whole ? std::round(away) : away;
    levels[i] = static_cast<float>(levels[i]);
  }
  return levels;
}

absl::StatusOr<Values> LookInside(const Frame& frame, const Stop& stop) {
  const Node& node = *frame.Quantizer(stop.entry.layer);
  if (stop.stage == Stage::kObserve) {
    const std::string source = frame.judge()->auditor(kLeader).referee().Inputs(stop.entry)[0];
    Values values = FromRecords(frame, source, /*used=*/true);
    values.key = stop.key;
    values.note = frame.probe() ? "built by the probe" : "read from " + source;
    return values;
  }
  Values values{stop.key};
  values.note =
      stop.stage == Stage::kRound
          ? absl::StrCat("each side's ", NameOf(stop.key), " is worked out from its output")
          : "no engine reports this; the referee works it out from each side's inputs";
  for (const int side : {kLeader, kFollower}) {
    QP_ASSIGN_OR_RETURN(const referee::Rounding inside, InsideOf(frame, node, side));
    values.shape = inside.level.shape;
    Array& expected = values.expected[side].emplace(values.shape).value;
    if (stop.stage != Stage::kRound) {
      expected = stop.stage == Stage::kBlockScale ? inside.block_scale : Scaled(inside);
      if (stop.stage == Stage::kClip) expected = Clipped(inside);
      values.sides[side] = expected;
      continue;
    }
    expected = inside.has_blocks() ? inside.code : inside.level;
    const Tensor* output = frame.records()[side].Find(node.output());
    if (output != nullptr && output->shape() == values.shape) {
      values.sides[side] = LevelsOf(*output, inside);
    } else {
      values.absent[side] = "missing";
    }
  }
  return values;
}

}  // namespace

const referee::Expected* Values::referee() const {
  if (expected[kLeader]) return &*expected[kLeader];
  return expected[kFollower] ? &*expected[kFollower] : nullptr;
}

const Array& Values::any() const {
  if (sides[kLeader]) return *sides[kLeader];
  return sides[kFollower] ? *sides[kFollower] : referee()->value;
}

long double Values::Exact(int side, int64_t index) const {
  const long double rounded = sides[side] ? (*sides[side])[index] : NAN;
  return rounded + (remainders[side].empty() ? 0 : remainders[side][index]);
}

bool Values::Differs(int64_t index) const {
  return sides[0] && sides[1] && !WithinExactly(Exact(0, index), Exact(1, index), 0);
}

bool Values::Diverges(int64_t index) const {
  return !allowed.empty() && Differs(index) &&
         !WithinExactly(Exact(0, index), Exact(1, index), allowed[index]);
}

bool Values::Wrong(int side, int64_t index) const {
  return sides[side] && expected[side] && held_to_expected[side] &&
         !Meets(static_cast<float>((*sides[side])[index]), *expected[side], index);
}

double Values::Gap(int64_t index) const {
  double gap = 0;
  if (Differs(index)) gap = static_cast<double>(Exact(0, index) - Exact(1, index));
  for (const int side : {0, 1}) {
    if (gap == 0 && Wrong(side, index)) gap = (*sides[side])[index] - expected[side]->value[index];
  }
  return std::isnan(gap) ? INFINITY : std::abs(gap);
}

std::vector<int64_t> Values::Worst(int64_t count) const {
  std::vector<std::pair<double, int64_t>> ranked;
  for (int64_t i = 0; i < size(); ++i) {
    const double gap = Gap(i);
    if (gap == 0) continue;
    const double bound = allowed.empty() || !std::isfinite(allowed[i]) ? 0 : allowed[i];
    // Elements within their bound come last, by the share of it that they use.
    ranked.emplace_back(gap > bound ? bound - gap : bound / gap, i);
  }
  count = std::min<int64_t>(count, std::ssize(ranked));
  std::partial_sort(ranked.begin(), ranked.begin() + count, ranked.end());
  std::vector<int64_t> worst(count);
  for (int64_t i = 0; i < count; ++i) worst[i] = ranked[i].second;
  return worst;
}

absl::StatusOr<Values> Look(Frame& frame, const std::string& key) {
  const std::optional<int> at = frame.Find(key);
  if (at && frame.stops()[*at].is_call()) return LookAtCall(frame, *at);
  Values values;
  if (at && !frame.stops()[*at].reported()) {
    QP_ASSIGN_OR_RETURN(values, LookInside(frame, frame.stops()[*at]));
  } else {
    values = FromRecords(frame, key, /*used=*/false);
    if (at) {
      frame.FindingAt(*at, /*audit=*/false);  // Derives the bound.
      AddExpected(frame, frame.stops()[*at].entry, values);
      if (!frame.Changed(key) || frame.judge()) AddAllowed(frame, frame.stops()[*at].entry, values);
    }
  }
  if (values.sides[0] || values.sides[1] || values.referee() != nullptr) return values;
  return BadInput("neither side holds ", key, " in this step");
}

absl::StatusOr<referee::Rounding> InsideOf(const Frame& frame, const Node& quantizer, int side) {
  const auto index = static_cast<int>(&quantizer - frame.graph()->nodes.data());
  QP_ASSIGN_OR_RETURN(referee::Rounding inside,
                      frame.judge()->auditor(side).referee().Inside(frame.records()[side], index));
  if (inside.active) return inside;
  return BadInput(quantizer.name, " does not round in this step");
}

int64_t CountClipped(const referee::Rounding& rounding) {
  int64_t count = 0;
  for (int64_t i = 0; i < rounding.position.size(); ++i) {
    const double position = rounding.position[i];
    count += position < rounding.lowest[i] - 0.5 || position > rounding.highest[i] + 0.5 ? 1 : 0;
  }
  return count;
}

}  // namespace qparity::debug
