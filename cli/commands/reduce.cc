#include "harness/reduce/reduce.h"

#include <iostream>

#include "cli/commands/commands.h"
#include "cli/commands/output_file.h"
#include "compare/judge/run/stored_verdict.h"
#include "compare/judge/text/terminal.h"
#include "compare/judge/text/verdict_json.h"
#include "compare/tools/calls/listing.h"
#include "engine/core/text.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

std::string SizeText(const reduce::Size& size) {
  return absl::StrCat(Counted(size.layers, "layer"), ", ", Counted(size.steps, "step"), ", ",
                      Counted(size.quantizers, "quantizer"), ", ", size.passes,
                      size.passes == 1 ? " compiler pass, " : " compiler passes, ",
                      Counted(size.elements, "element"));
}

JsonFigures::mapped_type SizeFigures(const reduce::Size& size) {
  return {{"layers", size.layers},
          {"steps", size.steps},
          {"quantizers", size.quantizers},
          {"passes", size.passes},
          {"elements", size.elements}};
}

int Refuse(const Arguments& arguments, const std::string& why) {
  std::cerr << Terminal::Errors().Paint(Style::kBad, "error:") << " " << Printable(why) << "\n";
  if (arguments.Has("--json")) std::cout << TextsJson({{"error", why}}) << "\n";
  return kInconclusive;
}

// Trials need the framework, so the check has made them, and has stored the script.
absl::StatusOr<int> WriteScript(const Arguments& arguments, const std::filesystem::path& folder,
                                const OpenedDump& dump) {
  const std::filesystem::path path = arguments.Text("--output").value_or(folder / "repro.py");
  QP_ASSIGN_OR_RETURN(const Verdict verdict, dump.StoredVerdict({}));
  if (verdict.outcome == Outcome::kAgree) {
    return BadInput(folder.string(), ": the sides agree, so there is nothing to reduce");
  }
  if (!verdict.first) {
    return Refuse(arguments, absl::StrCat(folder.string(), ": the check has no finding (",
                                          verdict.reason, ")"));
  }
  if (path.extension() != ".py") {
    return BadInput("a check from Python is reduced to a script; write -o FILE.py");
  }
  QP_RETURN_IF_ERROR(CheckReplaceable(path, kReductionMark));
  const absl::StatusOr<calls::Repro> repro = calls::ReadRepro(dump, verdict.first->step);
  if (absl::IsNotFound(repro.status())) {
    return Refuse(arguments, absl::StrCat(folder.string(),
                                          ": no script was written, since the check stored none"));
  }
  QP_RETURN_IF_ERROR(repro.status());
  if (repro->script.empty()) {
    return Refuse(arguments,
                  absl::StrCat(folder.string(), ": no script was written, since ", repro->note));
  }
  if (repro->holds_data && !arguments.Has("--with-data")) {
    return Refuse(arguments, absl::StrCat(folder.string(),
                                          ": no script was written, since the fault shows only on "
                                          "values from your weights or data; --with-data puts "
                                          "them into it (",
                                          repro->size, ")"));
  }
  QP_RETURN_IF_ERROR(WriteOutput(path, repro->script));
  if (arguments.Has("--json")) {
    std::cout << VerdictJson(
                     verdict, {},
                     {{"script", path.string()}, {"size", repro->size}, {"note", repro->note}})
              << "\n";
    return kAgree;
  }
  LabelledLines lines = {{"wrote", absl::StrCat(path.string(), ": ", repro->size)}};
  if (!repro->note.empty()) lines.emplace_back("note", repro->note);
  std::cout << VerdictText(verdict, Terminal::Output(), lines,
                           "python " + ShellWord(path.string()));
  return kAgree;
}

absl::StatusOr<int> ReduceRun(const Arguments& arguments) {
  const std::filesystem::path folder = arguments.All("DIR")[0];
  QP_ASSIGN_OR_RETURN(const Both<std::filesystem::path> dumps, FindDumps(folder));
  QP_ASSIGN_OR_RETURN(const OpenedDump first, OpenedDump::Open(dumps[kFollower]));
  if (first.reader->properties().contains(kAuditProperty)) {
    return WriteScript(arguments, folder, first);
  }
  const std::filesystem::path path = arguments.Text("--output").value_or(folder / "reduced.toml");
  const std::filesystem::path test = path.parent_path() / (path.stem().string() + "_test.cc");
  for (const auto& each : {path, test}) QP_RETURN_IF_ERROR(CheckReplaceable(each, kReductionMark));
  QP_ASSIGN_OR_RETURN(const RunFolder run, RunFolder::Open(folder));

  const bool watched = Terminal::Errors().interactive;
  const absl::StatusOr<Reduction> reduction = Reduce(run, [&](const reduce::Size& size) {
    if (watched) std::cerr << "\r\x1b[K" << SizeText(size) << std::flush;
  });
  if (watched) std::cerr << "\r\x1b[K";
  if (absl::IsFailedPrecondition(reduction.status())) {
    return Refuse(arguments, std::string(reduction.status().message()));
  }
  QP_RETURN_IF_ERROR(reduction.status());
  const std::string test_text = RegressionTest(*reduction, path);
  QP_RETURN_IF_ERROR(WriteOutputs({{path, reduction->scenario}, {test, test_text}}));

  if (arguments.Has("--json")) {
    std::cout << VerdictJson(reduction->verdict,
                             {{"before", SizeFigures(reduction->before)},
                              {"after", SizeFigures(reduction->after)}},
                             {{"scenario", path.string()}, {"test", test.string()}})
              << "\n";
  } else {
    std::cout << VerdictText(reduction->verdict, Terminal::Output(),
                             {{"was", SizeText(reduction->before)},
                              {"is", SizeText(reduction->after)},
                              {"wrote", absl::StrCat(path.string(), " and ", test.string())},
                              {"note", "they hold what is left of your weights and examples"}},
                             "qparity run " + ShellWord(path.string()));
  }
  return kAgree;
}

}  // namespace

Command ReduceCommand() {
  return {
      .name = "reduce",
      .summary = "Shrink a divergence to a small script, or to a scenario and a test",
      .details =
          "For a check from Python it writes FILE.py, which needs only the framework, and exits "
          "with 1 while the fault is there. For a scenario's run it writes FILE.toml, which "
          "`qparity run` gives the same finding on, and FILE_test.cc, a "
          "GoogleTest case that fails until the fault is fixed. Exits with 0 once they are "
          "written, 2 if the run agrees, and 3 if its dumps lack what it takes.",
      .parameters = {{.name = "DIR",
                      .help = "The folder of a run that diverged",
                      .takes = Takes::kPath,
                      .required = true},
                     {.name = "--output",
                      .help = "The script or scenario; DIR/repro.py or DIR/reduced.toml by default",
                      .takes = Takes::kPath,
                      .placeholder = "FILE",
                      .short_name = "-o"},
                     {.name = "--with-data",
                      .help = "Let the script hold values from your weights or data"},
                     JsonFlag()},
      .examples = {{"qparity reduce runs/lenet -o small.toml", "A case for a bug report"},
                   {"qparity reduce runs/mine -o repro.py", "The same for a check from Python"}},
      .run = ReduceRun};
}

}  // namespace qparity::cli
