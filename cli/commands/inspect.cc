#include <iostream>

#include "cli/commands/bfloat16_flag.h"
#include "cli/commands/commands.h"
#include "compare/tools/inspect/inspection_export.h"
#include "compare/tools/inspect/inspection_text.h"
#include "qparity/core.h"

namespace qparity::cli {
namespace {

absl::StatusOr<InspectQuery> QueryFrom(const Arguments& arguments) {
  InspectQuery query = {.tensors = arguments.Text("TENSOR"),
                        .first_step = arguments.Count("--from"),
                        .last_step = arguments.Count("--to"),
                        .values = arguments.Has("--values"),
                        .bfloat16 = arguments.All("--bfloat16")};
  if (arguments.Has("--step")) {
    if (query.first_step || query.last_step) return BadInput("give --step or a range, not both");
    query.first_step = query.last_step = arguments.Count("--step");
  }
  if (query.values && !query.tensors) return BadInput("--values needs a TENSOR; '*' is all");
  return query;
}

absl::StatusOr<int> RunInspect(const Arguments& arguments) {
  if (arguments.Has("--json") && arguments.Has("--csv")) {
    return BadInput("give --json or --csv, not both");
  }
  QP_ASSIGN_OR_RETURN(const InspectQuery query, QueryFrom(arguments));
  QP_ASSIGN_OR_RETURN(const Inspection inspection, Inspect(arguments.All("DUMP")[0], query));
  if (arguments.Has("--json")) {
    std::cout << InspectionJson(inspection);
  } else if (arguments.Has("--csv")) {
    std::cout << InspectionCsv(inspection);
  } else {
    std::cout << InspectionText(inspection, Terminal::Output(), arguments.Has("--all"));
  }
  return kAgree;
}

}  // namespace

Command InspectCommand() {
  return {.name = "inspect",
          .summary = "Show what is in a dump, or a tensor's history",
          .details = "It also reads plain HDF5, and a dump that is still being written.",
          .parameters =
              {{.name = "DUMP", .help = "An .h5 file", .takes = Takes::kPath, .required = true},
               {"TENSOR", "A tensor, a layer, or a pattern with * and ?", Takes::kText},
               {"--step", "Only this step", Takes::kCount, "N"},
               {"--from", "Only steps from this one on", Takes::kCount, "N"},
               {"--to", "Only steps up to and including this one", Takes::kCount, "N"},
               {"--values", "Print every element"},
               {"--all", "Print every row of a long history"},
               {"--csv", "Print a table for a spreadsheet"},
               Bfloat16Flag(),
               JsonFlag()},
          .examples = {{"qparity inspect runs/lenet/eager.h5", "The layers and their tensors"},
                       {"qparity inspect runs/lenet/eager.h5 fc1.input_quant/scale", "One history"},
                       {"qparity inspect runs/lenet/eager.h5 '*/scale' --csv", "Every scale's"}},
          .run = RunInspect};
}

}  // namespace qparity::cli
