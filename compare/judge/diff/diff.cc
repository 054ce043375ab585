#include <algorithm>

#include "compare/judge/diff/by_graph.h"
#include "compare/judge/diff/by_name.h"
#include "compare/judge/diff/diff_opened.h"
#include "compare/judge/diff/run_verdict.h"
#include "engine/core/text.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity {
namespace {

Both<std::string> SideNames(const Both<OpenedDump>& dumps) {
  if (dumps[0].header.side != dumps[1].header.side) {
    return {dumps[0].header.side, dumps[1].header.side};
  }
  if (dumps[0].path != dumps[1].path) return {dumps[0].path.string(), dumps[1].path.string()};
  return {"first", "second"};
}

// Only a Recorder that was told to follow its leader from a later step has it.
constexpr char kBeginsLateProperty[] = "begins_late";

// Each dump's number of steps, without the leader's before such a beginning.
Both<int64_t> LengthsToCover(const Both<OpenedDump>& dumps, Verdict& verdict) {
  Both<int64_t> lengths = {std::ssize(dumps[0].reader->steps()),
                           std::ssize(dumps[1].reader->steps())};
  for (const int side : {0, 1}) {
    const std::vector<StepContext>& own = dumps[side].reader->steps();
    if (!FromOneRun(dumps) || own.empty()) continue;
    if (!dumps[side].reader->properties().contains(kBeginsLateProperty)) continue;
    lengths[1 - side] -= std::ranges::count_if(
        dumps[1 - side].reader->steps(), [&](const auto& each) { return each.step < own[0].step; });
    verdict.Note(absl::StrCat("this covers steps ", own[0].step, " to ", own.back().step, ", as ",
                              verdict.sides[side], " began to follow at step ", own[0].step));
  }
  return lengths;
}

// A verdict covers the steps that both dumps hold, and must not pass for more.
absl::Status CheckLengths(const Both<OpenedDump>& dumps, Verdict& verdict) {
  for (const OpenedDump& dump : dumps) {
    QP_ASSIGN_OR_RETURN(const std::string why, dump.WhyIncomplete());
    if (verdict.reason.empty()) verdict.reason = why;
  }
  const Both<int64_t> lengths = LengthsToCover(dumps, verdict);
  if (verdict.reason.empty() && std::max(lengths[0], lengths[1]) != verdict.steps) {
    verdict.reason = absl::StrCat(verdict.sides[0], " has ", Counted(lengths[0], "step"), " and ",
                                  verdict.sides[1], " has ", lengths[1], ", of which they share ",
                                  verdict.steps, "; record the same steps on both sides");
  }
  return absl::OkStatus();
}

// A rule may excuse the finding that a run stopped at, but not the steps that never ran.
absl::StatusOr<std::string> WhyCutShort(const OpenedDump& dump) {
  QP_ASSIGN_OR_RETURN(const bool stops, dump.StopsAtFinding());
  if (!stops) return "";
  const int64_t last = dump.reader->steps().back().step;
  const bool all_ran = std::ssize(dump.reader->steps()) == dump.header.planned_steps &&
                       !dump.reader->properties().contains("stage");
  if (all_ran) return "";
  return absl::StrCat("the steps up to ", last,
                      " agree, but the run stopped there with a finding, ",
                      "so no later step ran; run it again with the same rules");
}

// A rule that names a cause cannot be tried on a step that is stored only in part.
void DoubtUndiagnosed(const Rules& rules, Verdict& verdict) {
  const std::optional<Finding>& first = verdict.first;
  if (!first || !first->side.empty() || !first->cause.empty()) return;
  const AcceptedDifference* rule = rules.MayAccept({first->tensor, first->layer});
  if (rule == nullptr || !verdict.UseOf(RuleText(*rule)).matched) return;
  verdict.reason =
      absl::StrCat(first->tensor, " differs again at step ", first->step,
                   ", where the dumps do not show the cause; give the rule to `qparity run`");
  verdict.first.reset();
}

}  // namespace

absl::StatusOr<Verdict> DiffOpened(const Both<OpenedDump>& dumps, const DiffOptions& options,
                                   StartState start) {
  Verdict verdict{.sides = SideNames(dumps)};
  DiffOptions merged = options;
  const bool one_run = FromOneRun(dumps) && dumps[0].header.side != dumps[1].header.side;
  merged.rules = MergedRules(dumps, {});
  for (AcceptedDifference& rule : merged.rules.accepted) rule.cause_checked = one_run;
  merged.rules.Append(options.rules);
  ListRules(merged.rules, verdict);

  const bool mapped = !options.renames.empty() || !options.transposed.empty();
  if (!mapped && ShareGraph(dumps)) {
    QP_RETURN_IF_ERROR(DiffByGraph(dumps, merged.rules, start, verdict));
  } else {
    QP_RETURN_IF_ERROR(DiffByName(dumps, merged, verdict));
  }
  if (!verdict.first) QP_RETURN_IF_ERROR(CheckLengths(dumps, verdict));
  if (one_run) QP_RETURN_IF_ERROR(AddRunVerdict(dumps, options.rules, verdict));
  if (one_run && ShareGraph(dumps)) DoubtUndiagnosed(options.rules, verdict);
  if (!verdict.first && verdict.reason.empty()) {
    QP_ASSIGN_OR_RETURN(verdict.reason, WhyCutShort(dumps[0]));
  }
  verdict.Conclude();
  return verdict;
}

absl::StatusOr<Verdict> Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                             const DiffOptions& options) {
  Both<OpenedDump> dumps;
  QP_ASSIGN_OR_RETURN(dumps[0], OpenedDump::Open(a));
  QP_ASSIGN_OR_RETURN(dumps[1], OpenedDump::Open(b));
  return DiffOpened(dumps, options);
}

}  // namespace qparity
