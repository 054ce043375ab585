#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/core/text.h"
#include "qparity/core.h"
#include "qparity/static.h"
#include "static/compiler.h"
#include "static/ir/print.h"

namespace qparity::compiled {

std::string Listing::Text() const {
  int width = 0;
  for (const Line& line : lines) width = std::max(width, DisplayWidth(line.layer));
  std::string text = absl::StrCat(Counted(std::ssize(lines), "instruction"), ", arena of ",
                                  Counted(arena_bytes, "byte"), "\n");
  for (size_t index = 0; index < lines.size(); ++index) {
    const Line& line = lines[index];
    absl::StrAppendFormat(&text, "%4d  %s  %s%s%s\n", index, Padded(line.layer, width), line.text,
                          line.keys.empty() ? "" : "  -> ", absl::StrJoin(line.keys, ", "));
  }
  for (const auto& [key, pass] : elided)
    absl::StrAppend(&text, "fused away by ", pass, ": ", key, "\n");
  return text;
}

absl::StatusOr<Listing> ListOps(const Graph& graph, Mode mode, int64_t batch_size,
                                const Options& options) {
  QP_ASSIGN_OR_RETURN(const Compiled compiled, Compile(graph, mode, batch_size, options));
  const Program& program = compiled.program;
  Listing listing{.elided = program.elided,
                  .arena_bytes = compiled.plan.size * static_cast<int64_t>(sizeof(float))};
  for (const Instruction& instruction : program.instructions) {
    listing.lines.push_back(
        {InstructionText(program, instruction), instruction.layer, instruction.fused_layers});
    for (const ValueId output : instruction.outputs) {
      const std::string& key = program.values[output].key;
      if (!key.empty()) listing.lines.back().keys.push_back(key);
    }
  }
  return listing;
}

}  // namespace qparity::compiled
