#include "compare/diff/diff.h"

#include "compare/diff/by_graph.h"
#include "compare/diff/by_name.h"
#include "compare/diff/diff_opened.h"
#include "engine/core/status.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

Both<std::string> SideNames(const Both<OpenedDump>& dumps) {
  if (dumps[0].header.side != dumps[1].header.side) {
    return {dumps[0].header.side, dumps[1].header.side};
  }
  if (dumps[0].path != dumps[1].path) return {dumps[0].path.string(), dumps[1].path.string()};
  return {"first", "second"};
}

// A verdict covers the steps that both dumps hold, and must not pass for more.
absl::Status CheckLengths(const Both<OpenedDump>& dumps, Verdict& verdict) {
  for (const OpenedDump& dump : dumps) {
    QP_ASSIGN_OR_RETURN(const std::string why, dump.WhyIncomplete());
    if (verdict.reason.empty()) verdict.reason = why;
  }
  const Both<int64_t> lengths = {std::ssize(dumps[0].reader->steps()),
                                 std::ssize(dumps[1].reader->steps())};
  if (verdict.reason.empty() && std::max(lengths[0], lengths[1]) != verdict.steps) {
    verdict.reason = absl::StrCat(verdict.sides[0], " has ", Counted(lengths[0], "step"), " and ",
                                  verdict.sides[1], " has ", lengths[1], ", of which they share ",
                                  verdict.steps, "; record the same steps on both sides");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Verdict> DiffOpened(const Both<OpenedDump>& dumps, const DiffOptions& options) {
  Verdict verdict{.sides = SideNames(dumps)};
  const bool mapped = !options.renames.empty() || !options.transposed.empty();
  if (!mapped && ShareGraph(dumps)) {
    QP_RETURN_IF_ERROR(DiffByGraph(dumps, options.rules, verdict));
  } else {
    QP_RETURN_IF_ERROR(DiffByName(dumps, options, verdict));
  }
  if (!verdict.first) QP_RETURN_IF_ERROR(CheckLengths(dumps, verdict));
  verdict.Conclude();
  return verdict;
}

absl::StatusOr<Verdict> Diff(const std::filesystem::path& a, const std::filesystem::path& b,
                             const DiffOptions& options) {
  Both<OpenedDump> dumps;
  QP_ASSIGN_OR_RETURN(dumps[0], OpenedDump::Open(a));
  QP_ASSIGN_OR_RETURN(dumps[1], OpenedDump::Open(b));
  DiffOptions merged = options;
  merged.rules = MergedRules(dumps, options.rules);
  QP_ASSIGN_OR_RETURN(Verdict verdict, DiffOpened(dumps, merged));
  if (verdict.outcome != Outcome::kAgree) return verdict;
  QP_ASSIGN_OR_RETURN(const bool stops, dumps[0].StopsAtFinding());
  if (stops) {
    verdict.Note(absl::StrCat("the run stopped with a finding at step ",
                              dumps[0].reader->steps().back().step,
                              "; if both sides share the fault, `qparity audit` shows it"));
  }
  return verdict;
}

}  // namespace qparity
