#include "compare/judge/diff/audit.h"

#include "cli/commands/commands.h"
#include "cli/commands/verdict_flags.h"
#include "compare/judge/text/terminal.h"
#include "harness/replayer.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

absl::StatusOr<Verdict> AuditVerdict(const Arguments& arguments) {
  QP_ASSIGN_OR_RETURN(OpenedDump dump, OpenedDump::Open(arguments.All("DUMP")[0]));
  QP_ASSIGN_OR_RETURN(const Rules rules, RulesFrom(arguments));
  dump.header.rules.Append(rules);
  const absl::StatusOr<std::unique_ptr<Replayer>> replayer = Replayer::Create({&dump});
  ProgressBar progress(dump.header.side, std::ssize(dump.reader->steps()));
  AuditOptions options;
  options.replay = [&](int64_t step) -> absl::StatusOr<StepRecord> {
    QP_RETURN_IF_ERROR(replayer.status());
    QP_ASSIGN_OR_RETURN(Both<StepRecord> records, (*replayer)->At(step));
    return std::move(records[Replayer::SideOf(dump)]);
  };
  options.on_step = [&](int64_t done) { progress.Update(done); };
  absl::StatusOr<Verdict> verdict = Audit(dump, options);
  progress.Clear();
  return verdict;
}

absl::StatusOr<int> AuditDump(const Arguments& arguments) {
  QP_RETURN_IF_ERROR(CheckCiFlags(arguments));
  const std::string& file = arguments.All("DUMP")[0];
  const absl::StatusOr<Verdict> verdict = AuditVerdict(arguments);
  if (!verdict.ok()) return TellCiOfFailure(arguments, file, verdict.status());
  return PrintVerdict(arguments, file, *verdict);
}

}  // namespace

Command AuditCommand() {
  return {.name = "audit",
          .summary = "Check one dump against the float64 referee",
          .details =
              "Finds a fault that both engines share, which no comparison can. A step that the "
              "dump holds only in part is run again from its scenario, and counts if that gives "
              "the stored bits. For a dump of qparity.check it gives what the oracles said of that "
              "side's own calls.",
          .parameters = WithRuleFlags(
              {{.name = "DUMP", .help = "The dump", .takes = Takes::kPath, .required = true},
               JUnitFlag(),
               JsonFlag()}),
          .examples = {{"qparity audit runs/lenet/static.h5", "Check every op of every step"}},
          .run = AuditDump};
}

}  // namespace qparity::cli
