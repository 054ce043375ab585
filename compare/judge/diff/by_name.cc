#include "compare/judge/diff/by_name.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <set>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "compare/judge/diff/by_digest.h"
#include "compare/judge/diff/default_tolerance.h"
#include "compare/judge/diff/name_map.h"
#include "compare/judge/diff/named_pair.h"
#include "compare/judge/diff/nan_watch.h"
#include "compare/judge/verdict/judge.h"
#include "compare/judge/verdict/mismatch.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

using Stored = DumpReader::Stored;
using Kind = Stored::Kind;

// A tensor under its name in the first dump; a side that lacks it has none.
struct Match {
  std::string key;
  Both<std::optional<Stored>> stored;
};

bool Earlier(const StepContext& a, const StepContext& b) { return a.step < b.step; }

bool Shared(const Match& match) { return match.stored[0] && match.stored[1]; }

// Only a check from Python that stored everything has it.
constexpr char kCaptureProperty[] = "captured_all";

class NameDiff {
 public:
  NameDiff(const Both<OpenedDump>& dumps, const DiffOptions& options, Verdict& verdict)
      : dumps_(dumps), options_(options), verdict_(verdict) {}

  absl::Status Run() {
    for (const int side : {0, 1}) reader(side).ReadAsBfloat16(options_.bfloat16);
    QP_RETURN_IF_ERROR(RequireSomethingInCommon());
    std::vector<StepContext> steps;
    std::set_union(reader(0).steps().begin(), reader(0).steps().end(), reader(1).steps().begin(),
                   reader(1).steps().end(), std::back_inserter(steps), Earlier);
    if (!OneRun()) {
      verdict_.Note(
          "the files share no graph to derive tolerances from, so each type has its default "
          "(float32: rtol 1.3e-6, atol 7.6e-6 of the tensor's size) unless --rtol, --atol or "
          "--tolerance say otherwise");
    }
    if (StoresMore(0) || StoresMore(1)) {
      verdict_.reason =
          "only one of the checks had capture=\"all\", so a tensor that the other lacks may be "
          "missing or not stored; give it to both";
    }
    for (const StepContext& context : steps) {
      // A plain file has no end marker, so a step that it lacks is missing rather than cut off.
      if (!AnyPlain() && !(reader(0).Holds(context.step) && reader(1).Holds(context.step)))
        continue;
      ++verdict_.steps;
      QP_RETURN_IF_ERROR(Pair(context.step));
      QP_ASSIGN_OR_RETURN(verdict_.first,
                          OneRun() ? JudgeByStoredBounds(context) : JudgeByType(context));
      if (verdict_.first) break;
      QP_RETURN_IF_ERROR(JudgeDigests(dumps_, digested_, context.step, options_.rules, verdict_));
      if (OneIsRounded(dumps_)) QP_RETURN_IF_ERROR(DoubtRoundedIntegers(context.step));
      nans_.EndStep();
    }
    if (!verdict_.first && AnyPlain()) {
      QP_RETURN_IF_ERROR(PairBeside());
      QP_ASSIGN_OR_RETURN(verdict_.first, JudgeByType(steps.back()));
    }
    if (!verdict_.first && verdict_.reason.empty()) verdict_.reason = nans_.Reason();
    for (const int side : {0, 1}) {
      for (const std::string& note : reader(side).notes()) verdict_.Note(note);
    }
    return absl::OkStatus();
  }

 private:
  DumpReader& reader(int side) const { return *dumps_[side].reader; }

  bool AnyPlain() const { return reader(0).plain() || reader(1).plain(); }

  bool StoresMore(int side) const {
    const auto all = [&](int each) { return reader(each).properties().contains(kCaptureProperty); };
    return !AnyPlain() && all(side) && !all(1 - side);
  }

  bool OneRun() const {
    return FromOneRun(dumps_) && options_.renames.empty() && options_.transposed.empty();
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
  absl::StatusOr<std::vector<Stored>> Results(int side, int64_t step, bool beside) {
    if (!reader(side).Holds(step)) return std::vector<Stored>();
    QP_ASSIGN_OR_RETURN(std::vector<Stored> stored, reader(side).List(step));
    std::erase_if(stored, [&](const Stored& each) {
      return each.beside != beside || digested_.contains(each.key);
    });
    if (reader(side).plain()) {
      const auto is_attribute = [](const Stored& each) { return each.attribute; };
      if (!reader(1 - side).plain() && std::erase_if(stored, is_attribute) > 0) {
        verdict_.Note("attributes are not compared, as a dump of qparity's has none");
      }
      return stored;
    }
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

  absl::Status Pair(int64_t step) { return PairFrom({step, step}, /*beside=*/false); }

  absl::Status PairBeside() {
    Both<int64_t> last = {0, 0};
    for (const int side : {0, 1}) {
      if (!reader(side).steps().empty()) last[side] = reader(side).steps().back().step;
    }
    return PairFrom(last, /*beside=*/true);
  }

  // Makes `matches_` and `entries_` those of `steps`. Mostly they are those of the step before.
  absl::Status PairFrom(const Both<int64_t>& steps, bool beside) {
    paired_ = steps;
    QP_ASSIGN_OR_RETURN(digested_, DigestedKeys(dumps_, steps[0]));
    Both<std::vector<Stored>> lists;
    for (const int side : {0, 1}) {
      QP_ASSIGN_OR_RETURN(lists[side], Results(side, steps[side], beside));
    }
    for (const int side : {0, 1}) {
      if (!StoresMore(side)) continue;
      std::set<std::string> theirs;
      for (const Stored& each : lists[1 - side]) theirs.insert(each.key);
      std::erase_if(lists[side], [&](const Stored& each) { return !theirs.contains(each.key); });
    }
    if (lists == lists_) return absl::OkStatus();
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

  absl::StatusOr<bool> StepsShareATensor() {
    for (const StepContext& context : reader(0).steps()) {
      QP_RETURN_IF_ERROR(Pair(context.step));
      if (absl::c_any_of(matches_, Shared) || !digested_.empty()) return true;
    }
    return false;
  }

  absl::Status RequireSomethingInCommon() {
    QP_ASSIGN_OR_RETURN(bool shared, StepsShareATensor());
    if (shared) return absl::OkStatus();
    // A dump of ours that was cut off before its first step is inconclusive, not a wrong file.
    for (const int side : {0, 1}) {
      if (!reader(side).plain() && reader(side).steps().empty()) return absl::OkStatus();
    }
    if (AnyPlain()) {
      // A tensor that one file lacks in one step is enough to make its steps look like layers.
      for (const int side : {0, 1}) QP_RETURN_IF_ERROR(reader(side).TakeTopGroupsAsSteps());
      QP_ASSIGN_OR_RETURN(shared, StepsShareATensor());
      if (shared) return absl::OkStatus();
      // What cannot be opened may be the group that holds them.
      for (const Match& match : matches_) {
        for (const int side : {0, 1}) {
          if (!match.stored[side] || match.stored[side]->kind != Kind::kRefused) continue;
          QP_RETURN_IF_ERROR(
              reader(side).ReadExact(paired_[side], match.stored[side]->key).status());
        }
      }
      QP_RETURN_IF_ERROR(PairBeside());
      if (absl::c_any_of(matches_, Shared)) return absl::OkStatus();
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
    QP_ASSIGN_OR_RETURN(const Both<ExactTensors> wide, ReadWide(dumps_, context.step));
    std::optional<Difference> found =
        JudgeStep(entries_, elided, records, options_.rules, verdict_, nullptr, wide);
    if (found) return std::move(found->finding);
    for (size_t i = 0; i < matches_.size(); ++i) {
      const std::string& key = matches_[i].key;
      if (elided.contains(key)) continue;
      if (const auto exact = wide[0].find(key); exact != wide[0].end()) {
        Watch(i, exact->second.values);
      } else if (const Tensor* tensor = records[0].Find(key)) {
        Watch(i, *tensor);
      }
    }
    return std::nullopt;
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
      if (Shared(match)) UseTolerance(entry, options_.rules, verdict_);
      if (SameBits(match, records)) {
        Watch(i, *records[0].Find(match.key));
      } else {
        absl::StatusOr<std::optional<Finding>> compared = CompareOne(context, i);
        // What is accepted need not be readable: it may be of a type that is refused.
        if (!compared.ok() && AnyPlain() &&
            Accept(entry, FindingAt(context, entry), options_.rules, verdict_))
          continue;
        QP_ASSIGN_OR_RETURN(finding, std::move(compared));
      }
      if (finding && Accept(entry, *finding, options_.rules, verdict_)) continue;
      // Two empty tensors are equal, but show nothing.
      if (finding || ElementCount(match.stored[0]->shape) > 0) ++verdict_.compared;
      if (!finding) continue;
      // A plain file's names may hold `@`.
      if (AnyPlain()) finding->tensor = match.key;
      NoteHowToRead(match);
      return finding;
    }
    return std::nullopt;
  }

  bool SameBits(const Match& match, const Both<StepRecord>& records) const {
    if (!match.stored[0] || !match.stored[1] || Transposed(match.key)) return false;
    if (match.stored[0]->wide() || match.stored[1]->wide()) return false;
    const Tensor* a = records[0].Find(match.stored[0]->key);
    const Tensor* b = records[1].Find(match.stored[1]->key);
    return a != nullptr && b != nullptr && Identical(a->view(), b->view());
  }

  absl::StatusOr<std::optional<Finding>> CompareOne(const StepContext& context, size_t position) {
    const Match& match = matches_[position];
    const Entry& entry = entries_[position];
    NamedPair pair = {.step = paired_[0]};
    Both<const Shape*> shapes = {nullptr, nullptr};
    for (const int side : {0, 1}) {
      if (!match.stored[side]) continue;
      pair.stored[side] = *match.stored[side];
      ExactTensor& tensor = pair.tensors[side];
      QP_ASSIGN_OR_RETURN(tensor, ReadAllDigits(reader(side), paired_[side], pair.stored[side]));
      if (OneIsRounded(dumps_)) RoundToFloat32(tensor);
      shapes[side] = &tensor.shape;
    }
    if (Transposed(match.key)) TransposeSecond(pair);
    if (auto finding = LayoutFinding(context, entry, verdict_.sides, shapes)) return finding;

    std::optional<Finding> finding;
    const ExactTensor& a = pair.tensors[0];
    const ExactTensor& b = pair.tensors[1];
    if (a.values != b.values || a.remainders != b.remainders) {
      const ToleranceOverride tolerance =
          ToleranceOf(pair, options_.rules.ToleranceFor(entry), reader(0));
      finding = ExactFinding(context, entry, verdict_.sides, a, b, [&](int64_t i) {
        return Allowance(tolerance, a.values[i], b.values[i]);
      });
    }
    if (!finding) Watch(position, a.values);
    return finding;
  }

  // Integers that are equal as float32 may still differ, and format 1 has kept no more of them.
  absl::Status DoubtRoundedIntegers(int64_t step) {
    const int old = reader(0).rounded() ? 0 : 1;
    for (size_t i = 0; i < matches_.size() && verdict_.reason.empty(); ++i) {
      const std::optional<Stored>& stored = matches_[i].stored[1 - old];
      if (!stored || !stored->wide() || stored->epsilon != 0) continue;
      if (options_.rules.AcceptedFor(entries_[i]) != nullptr) continue;
      QP_ASSIGN_OR_RETURN(const std::vector<double> values,
                          reader(1 - old).ReadExact(step, stored->key));
      if (absl::c_all_of(values, [](double x) { return std::abs(x) <= 0x1p24; })) continue;
      verdict_.reason = absl::StrCat(
          dumps_[old].path.string(), " has dump format 1, which has rounded the large integers of ",
          Printable(stored->key), " to float32; record it again, or accept that tensor");
    }
    return absl::OkStatus();
  }

  template <typename Values>
  void Watch(size_t position, const Values& values) {
    const Match& match = matches_[position];
    const Entry& entry = entries_[position];
    if (match.stored[0]->epsilon == 0) return;
    if (options_.rules.AcceptedFor(entry) == nullptr)
      return nans_.Add(paired_[0], match.key, values);
    if (std::any_of(values.begin(), values.end(), [](auto value) { return std::isnan(value); })) {
      Accept(entry, FindingAt({.step = paired_[0]}, entry), options_.rules, verdict_);
    }
  }

  // What the reader of a finding in `match` should know.
  void NoteHowToRead(const Match& match) {
    if (absl::c_any_of(lists_[0], [](const Stored& each) { return each.sorted; })) {
      verdict_.Note(absl::StrCat(
          dumps_[0].path.filename().string(),
          " keeps no order of writing, so the tensors of a step are taken by name, and one that "
          "was computed earlier may differ too; create its groups with track_order=True"));
    }
    if (!Shared(match)) return;
    if (absl::c_any_of(match.stored, [](const std::optional<Stored>& each) {
          return each->kind == Kind::kShorts && each->epsilon == 0 && !each->attribute;
        })) {
      verdict_.Note(
          "no relative tolerance applies to integers; if these are the bits of bfloat16, name "
          "them with --bfloat16");
    }
  }

  const Both<OpenedDump>& dumps_;
  const DiffOptions& options_;
  Verdict& verdict_;
  NanWatch nans_;
  // The step of each side that the lists are from. They differ for what lies beside the steps.
  Both<int64_t> paired_ = {0, 0};
  Both<std::vector<Stored>> lists_;
  // What the lists leave out, since a dump has only its digest.
  std::set<std::string> digested_;
  std::vector<Match> matches_;
  std::vector<Entry> entries_;
};

}  // namespace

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
