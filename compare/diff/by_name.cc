#include "compare/diff/by_name.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "compare/diff/name_map.h"
#include "compare/verdict/judge.h"
#include "compare/verdict/mismatch.h"
#include "engine/core/status.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

using Stored = DumpReader::Stored;

void SwapLastAxes(Shape& shape, std::vector<double>& values) {
  if (shape.size() < 2) return;
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const std::vector<double> source = values;
  for (int64_t i = 0; i < std::ssize(source); ++i) {
    const int64_t within = i % (rows * columns);
    values[i - within + within % columns * rows + within / columns] = source[i];
  }
  std::swap(shape[shape.size() - 2], shape.back());
}

// A tensor under its name in the first dump; a side that lacks it has none.
struct Match {
  std::string key;
  Both<std::optional<Stored>> stored;
};

bool Earlier(const StepContext& a, const StepContext& b) { return a.step < b.step; }

bool SameList(const std::vector<Stored>& a, const std::vector<Stored>& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const Stored& x, const Stored& y) {
    return x.key == y.key && x.shape == y.shape && x.epsilon == y.epsilon && x.text == y.text;
  });
}

class NameDiff {
 public:
  NameDiff(const Both<OpenedDump>& dumps, const DiffOptions& options, Verdict& verdict)
      : dumps_(dumps), options_(options), verdict_(verdict) {}

  absl::Status Run() {
    std::vector<StepContext> steps;
    std::set_union(reader(0).steps().begin(), reader(0).steps().end(), reader(1).steps().begin(),
                   reader(1).steps().end(), std::back_inserter(steps), Earlier);
    QP_RETURN_IF_ERROR(RequireSomethingInCommon());
    if (!OneRun()) {
      verdict_.Note(
          "the files share no graph to derive tolerances from, so each type has its default "
          "(float32: rtol 1.3e-6, atol 1e-5) unless --rtol, --atol or --tolerance say otherwise");
    }
    for (const StepContext& context : steps) {
      // A plain file has no end marker, so a step that it lacks is missing rather than cut off.
      if (!AnyPlain() && !(Has(0, context.step) && Has(1, context.step))) continue;
      ++verdict_.steps;
      QP_RETURN_IF_ERROR(Pair(context.step));
      QP_ASSIGN_OR_RETURN(verdict_.first,
                          OneRun() ? JudgeByStoredBounds(context) : JudgeByType(context));
      if (verdict_.first) break;
    }
    for (const int side : {0, 1}) {
      for (const std::string& note : reader(side).notes()) verdict_.Note(note);
    }
    return absl::OkStatus();
  }

 private:
  DumpReader& reader(int side) const { return *dumps_[side].reader; }

  bool AnyPlain() const { return reader(0).plain() || reader(1).plain(); }

  bool OneRun() const {
    return FromOneRun(dumps_) && options_.renames.empty() && options_.transposed.empty();
  }

  bool Has(int side, int64_t step) const {
    const std::vector<StepContext>& steps = reader(side).steps();
    return std::binary_search(steps.begin(), steps.end(), StepContext{.step = step}, Earlier);
  }

  bool Transposed(const std::string& key) const {
    return std::any_of(options_.transposed.begin(), options_.transposed.end(),
                       [&](const std::string& each) { return MatchesPattern(each, key); });
  }

  std::string NameInSecond(const std::string& key) const {
    for (const auto& [from, to] : options_.renames) {
      if (std::optional<std::string> renamed = Rename(from, to, key)) return *std::move(renamed);
    }
    return key;
  }

  // Without bounds, adopted values and markers, which are no results of the side's own.
  absl::StatusOr<std::vector<Stored>> Results(int side, int64_t step) const {
    if (!Has(side, step)) return std::vector<Stored>();
    QP_ASSIGN_OR_RETURN(std::vector<Stored> stored, reader(side).List(step));
    if (reader(side).plain()) return stored;
    const bool with_state = !reader(1 - side).plain();
    std::erase_if(stored, [&](const Stored& each) {
      const absl::string_view suffix = absl::string_view(each.key).substr(BaseKey(each.key).size());
      // Separate runs may start a later step from states that have drifted apart.
      const bool first_state =
          suffix == kBeforeSuffix && (OneRun() || step == reader(side).steps()[0].step);
      return !suffix.empty() && !(with_state && (first_state || suffix == kAfterSuffix));
    });
    return stored;
  }

  // Makes `matches_` and `entries_` those of `step`. Mostly they are those of the step before.
  absl::Status Pair(int64_t step) {
    Both<std::vector<Stored>> lists;
    for (const int side : {0, 1}) {
      QP_ASSIGN_OR_RETURN(lists[side], Results(side, step));
    }
    if (SameList(lists[0], lists_[0]) && SameList(lists[1], lists_[1])) return absl::OkStatus();
    lists_ = std::move(lists);
    matches_ = Matches(lists_[0], lists_[1]);
    entries_.clear();
    for (const Match& match : matches_) entries_.push_back(EntryFor(match.key));
    return absl::OkStatus();
  }

  std::vector<Match> Matches(const std::vector<Stored>& first,
                             const std::vector<Stored>& second) const {
    std::map<std::string, const Stored*> by_key;
    for (const Stored& each : second) by_key[each.key] = &each;
    std::set<std::string> taken;
    std::vector<Match> matches;
    for (const Stored& each : first) {
      matches.push_back({each.key, {each, std::nullopt}});
      const auto other = by_key.find(NameInSecond(each.key));
      if (other == by_key.end()) continue;
      matches.back().stored[1] = *other->second;
      taken.insert(other->first);
    }
    for (const Stored& each : second) {
      if (!taken.contains(each.key)) matches.push_back({each.key, {std::nullopt, each}});
    }
    return matches;
  }

  absl::Status RequireSomethingInCommon() {
    for (const StepContext& context : reader(0).steps()) {
      QP_RETURN_IF_ERROR(Pair(context.step));
      const auto shared = [](const Match& match) { return match.stored[0] && match.stored[1]; };
      if (std::any_of(matches_.begin(), matches_.end(), shared)) return absl::OkStatus();
    }
    // A dump of ours that was cut off before its first step is inconclusive, not a wrong file.
    for (const int side : {0, 1}) {
      if (!reader(side).plain() && reader(side).steps().empty()) return absl::OkStatus();
    }
    return BadInput(dumps_[0].path.string(), " and ", dumps_[1].path.string(),
                    " have no tensor of the same name in the same step; list them with `qparity "
                    "inspect`, and pair names with --map A=B");
  }

  absl::StatusOr<std::optional<Finding>> JudgeByStoredBounds(const StepContext& context) {
    Both<StepRecord> records;
    Elisions elided;
    for (const int side : {0, 1}) {
      QP_ASSIGN_OR_RETURN(records[side], reader(side).Read(context.step));
      const Elisions& own = dumps_[side].header.elided.In(context.mode);
      elided.insert(own.begin(), own.end());
    }
    std::optional<Difference> found =
        JudgeStep(entries_, elided, records, options_.rules, verdict_);
    if (!found) return std::nullopt;
    return std::move(found->finding);
  }

  absl::StatusOr<std::optional<Finding>> JudgeByType(const StepContext& context) {
    // Our dumps are read fastest a step at a time, and equal bits need no closer look.
    Both<StepRecord> records;
    for (int side = 0; side < 2 && !AnyPlain(); ++side) {
      QP_ASSIGN_OR_RETURN(records[side], reader(side).Read(context.step));
    }
    for (size_t i = 0; i < matches_.size(); ++i) {
      const Match& match = matches_[i];
      const Entry& entry = entries_[i];
      std::optional<Finding> finding;
      if (!SameBits(match, records)) {
        QP_ASSIGN_OR_RETURN(finding, CompareOne(context, entry, match));
      }
      if (finding && Accept(entry, *finding, options_.rules, verdict_)) continue;
      // Two empty tensors are equal, but show nothing.
      if (finding || ElementCount(match.stored[0]->shape) > 0) ++verdict_.compared;
      if (!finding) continue;
      // A plain file's names may hold `@`.
      if (AnyPlain()) finding->tensor = match.key;
      return finding;
    }
    return std::nullopt;
  }

  bool SameBits(const Match& match, const Both<StepRecord>& records) const {
    if (!match.stored[0] || !match.stored[1] || Transposed(match.key)) return false;
    const Tensor* a = records[0].Find(match.stored[0]->key);
    const Tensor* b = records[1].Find(match.stored[1]->key);
    return a != nullptr && b != nullptr && Identical(a->view(), b->view());
  }

  absl::StatusOr<std::optional<Finding>> CompareOne(const StepContext& context, const Entry& entry,
                                                    const Match& match) const {
    Both<Shape> shapes;
    Both<const Shape*> present = {nullptr, nullptr};
    Both<std::vector<double>> values;
    for (const int side : {0, 1}) {
      if (!match.stored[side]) continue;
      shapes[side] = match.stored[side]->shape;
      present[side] = &shapes[side];
      QP_ASSIGN_OR_RETURN(values[side],
                          reader(side).ReadExact(context.step, match.stored[side]->key));
    }
    if (Transposed(match.key)) SwapLastAxes(shapes[1], values[1]);
    if (auto finding = LayoutFinding(context, entry, verdict_.sides, present)) return finding;

    const bool text = match.stored[0]->text || match.stored[1]->text;
    const ToleranceOverride* given = text ? nullptr : options_.rules.ToleranceFor(entry);
    const ToleranceOverride tolerance =
        given != nullptr
            ? *given
            : DefaultTolerance(std::max(match.stored[0]->epsilon, match.stored[1]->epsilon));
    const std::optional<Mismatch> mismatch = FindMismatch(values[0], values[1], [&](int64_t i) {
      return Allowance(tolerance, values[0][i], values[1][i]);
    });
    if (!mismatch) return std::nullopt;
    return ValueFinding(context, entry, shapes[0], *mismatch);
  }

  const Both<OpenedDump>& dumps_;
  const DiffOptions& options_;
  Verdict& verdict_;
  Both<std::vector<Stored>> lists_;
  std::vector<Match> matches_;
  std::vector<Entry> entries_;
};

}  // namespace

// The defaults of torch.testing.assert_close, which people already know.
ToleranceOverride DefaultTolerance(double epsilon) {
  if (epsilon == 0) return {};
  if (epsilon < 0x1p-23) return {.rtol = 1e-7, .atol = 1e-7};
  if (epsilon == 0x1p-23) return {.rtol = 1.3e-6, .atol = 1e-5};
  return {.rtol = epsilon <= 0x1p-10 ? 1e-3 : 1.6e-2, .atol = 1e-5};
}

Entry EntryFor(const std::string& key) {
  const absl::string_view base = BaseKey(key);
  Entry entry{key, std::string(LayerOf(base).empty() ? base : LayerOf(base))};
  if (absl::EndsWith(base, ".grad")) entry.phase = Phase::kBackward;
  if (key.ends_with(kBeforeSuffix)) entry.phase = Phase::kStart;
  if (key.ends_with(kAfterSuffix)) entry.phase = Phase::kEnd;
  return entry;
}

absl::Status DiffByName(const Both<OpenedDump>& dumps, const DiffOptions& options,
                        Verdict& verdict) {
  return NameDiff(dumps, options, verdict).Run();
}

}  // namespace qparity
