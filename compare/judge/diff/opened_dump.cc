#include "compare/judge/diff/opened_dump.h"

#include <algorithm>

#include "compare/judge/run/capture.h"
#include "compare/judge/run/stored_verdict.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

template <typename Rule>
std::vector<Rule> Merged(std::vector<Rule> first, std::vector<Rule> second, bool one_run) {
  const auto in = [](const std::vector<Rule>& rules, const Rule& rule) {
    return std::find(rules.begin(), rules.end(), rule) != rules.end();
  };
  if (!one_run) std::erase_if(second, [&](const Rule& rule) { return !in(first, rule); });
  std::erase_if(first, [&](const Rule& rule) { return !one_run || in(second, rule); });
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

absl::StatusOr<OpenedDump> OpenedDump::Open(const std::filesystem::path& path) {
  OpenedDump dump{path};
  QP_ASSIGN_OR_RETURN(dump.reader, DumpReader::Open(path));
  QP_ASSIGN_OR_RETURN(dump.header, At(path.string(), ReadHeader(dump.reader->properties())));
  if (dump.header.side.empty()) dump.header.side = path.stem().string();
  return dump;
}

bool OpenedDump::HasVerdict() const { return reader->properties().contains(kVerdictProperty); }

absl::StatusOr<Verdict> OpenedDump::StoredVerdict(const Both<std::string>& sides) const {
  const std::string text = TextOf(reader->properties(), kVerdictProperty);
  return At(path.string(), ReadStoredVerdict(text, sides));
}

absl::StatusOr<std::string> OpenedDump::WhyIncomplete() const {
  const DumpProperties& properties = reader->properties();
  if (const auto failed = properties.find(kFailedCheckProperty); failed != properties.end()) {
    return absl::StrCat("the run that wrote ", path.string(),
                        " did not pass a check that dumps do not hold (", Printable(failed->second),
                        "); run it again to see that check");
  }
  const int64_t steps = std::ssize(reader->steps());
  if (reader->finished()) {
    if (steps >= header.planned_steps) return "";
    QP_ASSIGN_OR_RETURN(const bool stops, StopsAtFinding());
    if (stops) return "";
  }
  return absl::StrCat(path.string(), " ends after ", Counted(steps, "step"),
                      " because its run was stopped or is still going; run it to its end");
}

absl::StatusOr<bool> OpenedDump::StopsAtFinding() const {
  if (reader->plain() || reader->steps().empty()) return false;
  const absl::Status mark = reader->Read(reader->steps().back().step, kStoppedKey).status();
  if (mark.ok() || absl::IsNotFound(mark)) return mark.ok();
  return mark;
}

bool FromOneRun(const Both<OpenedDump>& dumps) {
  return !dumps[0].header.run_id.empty() && dumps[0].header.run_id == dumps[1].header.run_id;
}

bool OneIsRounded(const Both<OpenedDump>& dumps) {
  const DumpReader& a = *dumps[0].reader;
  const DumpReader& b = *dumps[1].reader;
  return !a.plain() && !b.plain() && a.rounded() != b.rounded();
}

absl::StatusOr<Both<ExactTensors>> ReadWide(const Both<OpenedDump>& dumps, int64_t step) {
  Both<ExactTensors> wide;
  for (int side = 0; side < 2 && !OneIsRounded(dumps); ++side) {
    QP_ASSIGN_OR_RETURN(wide[side], dumps[side].reader->ReadWide(step));
  }
  return wide;
}

Rules MergedRules(const Both<OpenedDump>& dumps, const Rules& added) {
  const Rules& first = dumps[0].header.rules;
  const Rules& second = dumps[1].header.rules;
  Rules rules{Merged(first.tolerances, second.tolerances, FromOneRun(dumps)),
              Merged(first.accepted, second.accepted, FromOneRun(dumps))};
  rules.Append(added);
  return rules;
}

}  // namespace qparity
