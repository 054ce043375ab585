#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compare/judge/text/terminal.h"
#include "compare/tools/debug/target.h"

// Fits text to the terminal. Every result ends with a new line, and names in it are made printable.
namespace qparity::debug {

// Indented, and wrapped to the terminal.
std::string Paragraph(const Terminal& terminal, absl::string_view text, int indent = 2);
// With a label in the margin, as in a verdict.
std::string Labelled(const Terminal& terminal, absl::string_view label, absl::string_view text);
// In columns; the first row is the heading.
std::string Table(const Terminal& terminal, std::vector<std::vector<std::string>> rows);

// The lines from `first` up to `last`, with an arrow at `current`.
std::string ListingText(const std::vector<Instruction>& lines, int first, int last,
                        std::optional<int> current, const Terminal& terminal);

}  // namespace qparity::debug
