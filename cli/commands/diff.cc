#include <new>

#include "cli/commands/bfloat16_flag.h"
#include "cli/commands/commands.h"
#include "cli/commands/verdict_flags.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

absl::StatusOr<Verdict> DiffVerdict(const Arguments& arguments) {
  DiffOptions options{.transposed = arguments.All("--transpose"),
                      .bfloat16 = arguments.All("--bfloat16")};
  QP_ASSIGN_OR_RETURN(options.rules, RulesFrom(arguments));
  for (const std::string& text : arguments.All("--map")) {
    QP_ASSIGN_OR_RETURN(options.renames.emplace_back(), SplitPair("--map", text, "A=B"));
  }
  try {
    return Diff(arguments.All("A")[0], arguments.All("B")[0], options);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory; store smaller tensors");
  }
}

absl::StatusOr<int> DiffDumps(const Arguments& arguments) {
  QP_RETURN_IF_ERROR(CheckCiFlags(arguments));
  const std::filesystem::path a = arguments.All("A")[0];
  const std::filesystem::path b = arguments.All("B")[0];
  const absl::StatusOr<Verdict> found = DiffVerdict(arguments);
  if (!found.ok()) return TellCiOfFailure(arguments, b.string(), found.status());
  const Verdict& verdict = *found;
  const bool one_folder =
      a.parent_path() == b.parent_path() && verdict.first && !verdict.first->side.empty();
  const std::string folder = a.has_parent_path() ? a.parent_path().string() : ".";
  return PrintVerdict(arguments, b.string(), verdict,
                      one_folder ? DebugCommandLine(verdict, folder) : "");
}

}  // namespace

Command DiffCommand() {
  return {
      .name = "diff",
      .summary = "Give the verdict on two dumps",
      .details =
          "Takes dumps of qparity's, or plain HDF5 with one group for each step. Exits with 0 if "
          "they agree, 1 if they diverge and 3 if they allow no verdict.",
      .parameters = WithRuleFlags(
          {{.name = "A", .help = "The first dump", .takes = Takes::kPath, .required = true},
           {.name = "B", .help = "The second dump", .takes = Takes::kPath, .required = true},
           {.name = "--map",
            .help = "Pair a name in A with another in B; * carries over",
            .takes = Takes::kText,
            .placeholder = "A=B",
            .repeated = true},
           {.name = "--transpose",
            .help = "B has the last two axes of these tensors the other way round",
            .takes = Takes::kText,
            .placeholder = "PATTERN",
            .repeated = true},
           Bfloat16Flag(),
           JUnitFlag(),
           JsonFlag()}),
      .examples = {{"qparity diff runs/lenet/eager.h5 runs/lenet/static.h5",
                    "A run's verdict, again"},
                   {"qparity diff torch.h5 paddle.h5 --map '*/running_mean=*/_mean' --transpose "
                    "'fc*/weight'",
                    "Two frameworks' files, written with h5py"}},
      .run = DiffDumps};
}

}  // namespace qparity::cli
