#include "compare/tools/debug/call_views.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "compare/judge/text/verdict_text.h"
#include "compare/tools/debug/views.h"
#include "engine/core/text.h"

namespace qparity::debug {
namespace {

constexpr int kLinesAround = 5;
constexpr int kKernelLines = 40;

std::string CodeHeading(const Terminal& terminal, const std::string& text) {
  return terminal.Paint(Style::kBold, Printable(text)) + "\n";
}

std::string CodeLine(int number, absl::string_view code, bool current, const Terminal& terminal) {
  const std::string line = absl::StrFormat("%2s %4d  %s", current ? "=>" : "", number,
                                           Printable(absl::StrReplaceAll(code, {{"\t", "    "}})));
  const absl::string_view text = absl::StripTrailingAsciiWhitespace(line);
  return absl::StrCat(current ? std::string(text) : terminal.Paint(Style::kDim, text), "\n");
}

std::string SourceText(const Frame& frame, const calls::Stop& stop, const Terminal& terminal) {
  const calls::Listing& listing = *frame.listing();
  const Both<const calls::Call*> made = {listing.CallAt(stop, 0), listing.CallAt(stop, 1)};
  const bool alike = made[0] && made[1] && made[0]->site.source == made[1]->site.source &&
                     made[0]->site.code == made[1]->site.code;
  std::string text;
  for (const int side : {kFollower, kLeader}) {
    const calls::Call* call = made[side];
    if (call == nullptr || call->file == calls::kNone || (alike && side == kLeader)) continue;
    const calls::SourceFile& file = listing.sides[side].files[call->file];
    text += CodeHeading(terminal,
                        absl::StrCat(alike ? "both sides" : frame.sides()[side], ", ", file.name));
    for (auto line = file.lines.lower_bound(call->line - kLinesAround);
         line != file.lines.end() && line->first <= call->line + kLinesAround; ++line) {
      text += CodeLine(line->first, line->second, line->first == call->line, terminal);
    }
  }
  return text;
}

// The calls up to `around` from `centre`.
std::string ProgramText(const Frame& frame, const calls::Stop& stop, int side, int centre,
                        int around, const Terminal& terminal) {
  const std::vector<calls::Call>& made = frame.listing()->sides[side].calls;
  std::vector<Instruction> lines;
  lines.reserve(made.size());
  for (const calls::Call& call : made) lines.push_back({call.text, call.layer});
  return CodeHeading(terminal, frame.sides()[side] + "'s program") +
         ListingText(lines, centre - around, centre + around + 1, stop.calls[side], terminal);
}

std::string KernelText(const calls::Program& program, const calls::Call& call, bool whole,
                       const Terminal& terminal) {
  const auto code = program.kernels.find(call.site.kernel);
  if (code == program.kernels.end()) return "";
  const std::vector<absl::string_view> lines = absl::StrSplit(code->second, '\n');
  const auto size = static_cast<int>(lines.size());
  const int shown = whole ? size : std::min(size, kKernelLines);
  std::string text = CodeHeading(terminal, "kernel " + call.site.kernel);
  for (int i = 0; i < shown; ++i) text += CodeLine(i + 1, lines[i], false, terminal);
  if (shown == size) return text;
  return text + Paragraph(terminal, absl::StrCat(Counted(size - shown, "more line"),
                                                 "; `list kernel` shows them all"));
}

}  // namespace

std::string CallsText(const Frame& frame, const Stop& stop, const Terminal& terminal) {
  Both<std::string> sites;
  for (const int side : {kFollower, kLeader}) {
    const calls::Call* call = frame.listing()->CallAt(*stop.listed, side);
    if (call != nullptr) sites[side] = CallText(call->site);
  }
  const int width = std::max(DisplayWidth(frame.sides()[0]), DisplayWidth(frame.sides()[1]));
  const auto line = [&](const std::string& label, const std::string& site) {
    return absl::StrCat("  ", terminal.Paint(Style::kDim, Padded(Printable(label), width)), "  ",
                        Wrap(Printable(site), terminal.width, width + 4), "\n");
  };
  if (sites[0] == sites[1]) return sites[0].empty() ? "" : line("both", sites[0]);
  std::string text;
  for (const int side : {kFollower, kLeader}) {
    if (!sites[side].empty()) text += line(frame.sides()[side], sites[side]);
  }
  return text;
}

std::string BlamedCallsText(const Finding& finding, const Terminal& terminal) {
  const std::string own = CallText(finding.call);
  const std::string other = CallText(finding.other_call);
  return absl::StrCat(other.empty() ? "" : Labelled(terminal, "against", other),
                      own.empty() ? "" : Labelled(terminal, "op", own));
}

absl::StatusOr<std::string> CodeText(const Frame& frame, const Stop& stop, const std::string& what,
                                     const Terminal& terminal) {
  const calls::Listing& listing = *frame.listing();
  const calls::Stop& at = *stop.listed;
  if (int number = 0; absl::SimpleAtoi(what, &number)) {
    const int side = at.calls[kLeader] == calls::kNone ? kFollower : kLeader;
    const int64_t size = std::ssize(listing.sides[side].calls);
    if (number < 0 || number >= size) return BadInput("give a call from 0 to ", size - 1);
    return ProgramText(frame, at, side, number, kLinesAround, terminal);
  }
  std::string text = what.empty() || what == "source" ? SourceText(frame, at, terminal) : "";
  const bool sourceless = text.empty();
  for (const int side : {kFollower, kLeader}) {
    const calls::Call* call = listing.CallAt(at, side);
    const auto size = static_cast<int>(listing.sides[side].calls.size());
    if (what == "all") text += ProgramText(frame, at, side, 0, size, terminal);
    if (call == nullptr) continue;
    if (what == "program" || (what.empty() && (call->in_graph || sourceless))) {
      text += ProgramText(frame, at, side, at.calls[side], kLinesAround, terminal);
    }
    if (what.empty() || what == "kernel") {
      text += KernelText(listing.sides[side], *call, !what.empty(), terminal);
    }
  }
  if (!text.empty()) return text;
  return BadInput("this stop has no ", what.empty() ? "call" : what,
                  "; `list` takes source, program, kernel, all or a call's number");
}

std::string TrailText(const Frame& frame, int finding, const Terminal& terminal) {
  const calls::Trail& trail = frame.listing()->trails[finding];
  const Finding& found = frame.listing()->findings[finding];
  std::string text = absl::StrCat(terminal.Paint(Style::kBold, Printable(trail.title)), " in ",
                                  StepText(frame), "\n");
  for (const auto& [label, line] : trail.lines) text += Labelled(terminal, Printable(label), line);
  return text + BlameText(found, terminal) + BlamedCallsText(found, terminal);
}

}  // namespace qparity::debug
