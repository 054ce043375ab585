#include "compare/tools/debug/layout.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "compare/tools/inspect/inspection_text.h"
#include "engine/core/text.h"

namespace qparity::debug {
namespace {

constexpr int kLabelWidth = 8;

std::string Cut(std::string text, int width) {
  if (DisplayWidth(text) <= width) return text;
  return absl::StrCat(CutToWidth(text, width - 3), "...");
}

}  // namespace

std::string Paragraph(const Terminal& terminal, absl::string_view text, int indent) {
  return absl::StrCat(std::string(indent, ' '), Wrap(Printable(text), terminal.width, indent),
                      "\n");
}

std::string Labelled(const Terminal& terminal, absl::string_view label, absl::string_view text) {
  return absl::StrCat("  ", terminal.Paint(Style::kDim, Padded(label, kLabelWidth)), " ",
                      Wrap(Printable(text), terminal.width, kLabelWidth + 3), "\n");
}

std::string Table(const Terminal& terminal, std::vector<std::vector<std::string>> rows) {
  for (std::string& cell : rows[0]) cell = terminal.Paint(Style::kDim, cell);
  std::string text;
  for (const std::string& line : Aligned(rows, terminal.width)) {
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string ListingText(const std::vector<Instruction>& lines, int first, int last,
                        std::optional<int> current, const Terminal& terminal) {
  first = std::max(first, 0);
  last = std::min(last, static_cast<int>(lines.size()));
  const auto layers = [&](int index) {
    std::vector<std::string> names = lines[index].fused_layers;
    names.push_back(lines[index].layer);
    return Printable(absl::StrJoin(names, "+"));
  };
  int width = 0;
  for (int index = first; index < last; ++index)
    width = std::max(width, DisplayWidth(layers(index)));
  std::string text;
  for (int index = first; index < last; ++index) {
    const std::string line =
        Cut(absl::StrFormat("%2s %3d  %s  %s", index == current ? "=>" : "", index,
                            Padded(layers(index), width), Printable(lines[index].text)),
            terminal.width);
    absl::StrAppend(&text, index == current ? line : terminal.Paint(Style::kDim, line), "\n");
  }
  return text;
}

}  // namespace qparity::debug
