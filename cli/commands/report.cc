#include "compare/tools/report/report.h"

#include <iostream>

#include "cli/commands/commands.h"
#include "cli/commands/output_file.h"
#include "cli/commands/verdict_flags.h"
#include "compare/judge/run/out_folder.h"
#include "compare/judge/text/local_paths.h"
#include "compare/judge/text/terminal.h"
#include "engine/core/text.h"
#include "harness/replayer.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

absl::StatusOr<int> Report(const Arguments& arguments) {
  const std::string folder = arguments.All("DIR")[0];
  const std::string path =
      arguments.Text("--output").value_or(std::filesystem::path(folder) / "report.html");
  QP_RETURN_IF_ERROR(CheckReplaceable(path, kReportMark));
  QP_ASSIGN_OR_RETURN(const Rules rules, RulesFrom(arguments));
  QP_ASSIGN_OR_RETURN(const RunFolder run, RunFolder::Open(folder, rules));

  ProgressBar progress("report", std::ssize(run.dumps[0].reader->steps()));
  ReportOptions options{.on_step = [&](int64_t done) { progress.Update(done); },
                        .next = run.StoredFinding() == nullptr
                                    ? ""
                                    : DebugCommandLine(run.verdict, WithoutLocalPaths(folder))};
  absl::StatusOr<std::unique_ptr<Replayer>> replayer;
  if (run.OneRun() && run.dumps[0].header.graph) {
    replayer = Replayer::Create({&run.dumps[kFollower], &run.dumps[kLeader]});
    options.replay = [&](int64_t step) -> absl::StatusOr<Both<StepRecord>> {
      if (!replayer.ok()) return replayer.status();
      return (*replayer)->At(step);
    };
  }
  QP_ASSIGN_OR_RETURN(const std::string page, ReportPage(run, options));
  progress.Clear();
  QP_RETURN_IF_ERROR(WriteOutput(path, page));
  std::cout << Headline(run.verdict) << "\nWrote " << Printable(path) << "\n";
  return kAgree;
}

}  // namespace

Command ReportCommand() {
  return {.name = "report",
          .summary = "Write one HTML page that shows a run",
          .details =
              "The page needs no other file and no network. Exits with 0 once it is written, "
              "whatever the verdict.",
          .parameters = WithRuleFlags({{.name = "DIR",
                                        .help = "A folder with two dumps",
                                        .takes = Takes::kPath,
                                        .required = true},
                                       {.name = "--output",
                                        .help = "The page; DIR/report.html by default",
                                        .takes = Takes::kPath,
                                        .placeholder = "FILE.html",
                                        .short_name = "-o"}}),
          .examples = {{"qparity report runs/lenet -o lenet.html", "A page to keep with a CI job"}},
          .run = Report};
}

}  // namespace qparity::cli
