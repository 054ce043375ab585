#include "harness/reduce/reduce.h"

#include <iostream>

#include "cli/commands/commands.h"
#include "cli/commands/output_file.h"
#include "compare/judge/text/terminal.h"
#include "compare/judge/text/verdict_json.h"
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

absl::StatusOr<int> ReduceRun(const Arguments& arguments) {
  const std::filesystem::path folder = arguments.All("DIR")[0];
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
    const std::string why(reduction.status().message());
    std::cerr << Terminal::Errors().Paint(Style::kBad, "error:") << " " << Printable(why) << "\n";
    if (arguments.Has("--json")) std::cout << TextsJson({{"error", why}}) << "\n";
    return kInconclusive;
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
                              {"wrote", absl::StrCat(path.string(), " and ", test.string())}},
                             "qparity run " + ShellWord(path.string()));
  }
  return kAgree;
}

}  // namespace

Command ReduceCommand() {
  return {
      .name = "reduce",
      .summary = "Shrink a divergence to a small scenario and a test",
      .details =
          "Writes FILE.toml, which `qparity run` gives the same finding on, and FILE_test.cc, a "
          "GoogleTest case that fails until the fault is mended. Exits with 0 once they are "
          "written, 2 if the run agrees, and 3 if its dumps lack what it takes.",
      .parameters = {{.name = "DIR",
                      .help = "The folder of a run that diverged",
                      .takes = Takes::kPath,
                      .required = true},
                     {.name = "--output",
                      .help = "The scenario; DIR/reduced.toml by default",
                      .takes = Takes::kPath,
                      .placeholder = "FILE.toml",
                      .short_name = "-o"},
                     JsonFlag()},
      .examples = {{"qparity reduce runs/lenet -o small.toml", "A case for a bug report"}},
      .run = ReduceRun};
}

}  // namespace qparity::cli
