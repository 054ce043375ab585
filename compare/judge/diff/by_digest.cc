#include "compare/judge/diff/by_digest.h"

#include "absl/algorithm/container.h"
#include "absl/strings/strip.h"
#include "compare/judge/diff/by_name.h"
#include "compare/storage/dump/digest.h"
#include "compare/storage/dump/suffixes.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

bool MayHoldDigests(const OpenedDump& dump, int64_t step) {
  return !dump.reader->plain() && dump.reader->Holds(step);
}

bool JudgedByRun(const Both<OpenedDump>& dumps, const Entry& entry, const Rules& rules) {
  const ToleranceOverride* then = dumps[0].header.rules.ToleranceFor(entry);
  const ToleranceOverride* now = rules.ToleranceFor(entry);
  return FromOneRun(dumps) && (now == nullptr || (then != nullptr && *then == *now));
}

}  // namespace

absl::StatusOr<std::set<std::string>> DigestedKeys(const Both<OpenedDump>& dumps, int64_t step) {
  std::set<std::string> keys;
  for (const OpenedDump& dump : dumps) {
    if (!MayHoldDigests(dump, step)) continue;
    QP_ASSIGN_OR_RETURN(const std::vector<DumpReader::Stored> listed, dump.reader->List(step));
    for (const DumpReader::Stored& stored : listed) {
      absl::string_view key = stored.key;
      if (absl::ConsumeSuffix(&key, kDigestSuffix) && !absl::EndsWith(key, kComputedSuffix)) {
        keys.emplace(key);
      }
    }
  }
  return keys;
}

absl::Status JudgeDigests(const Both<OpenedDump>& dumps, const std::set<std::string>& keys,
                          int64_t step, const Rules& rules, Verdict& verdict) {
  for (const std::string& key : keys) {
    const Entry entry = EntryFor(key);
    if (rules.AcceptedFor(entry) != nullptr) continue;
    std::vector<Digest> digests;
    for (const OpenedDump& dump : dumps) {
      if (!MayHoldDigests(dump, step)) continue;
      const absl::StatusOr<Digest> digest = ReadDigest(*dump.reader, step, key);
      if (absl::IsNotFound(digest.status())) continue;
      QP_RETURN_IF_ERROR(digest.status());
      digests.push_back(*digest);
    }
    const bool both = digests.size() == 2;
    const bool equal = both && digests[0].SameTensor(digests[1]) && digests[0].not_finite == 0;
    if (equal || (both && JudgedByRun(dumps, entry, rules))) {
      ++verdict.compared;
    } else if (verdict.reason.empty()) {
      verdict.reason = absl::StrCat(Printable(key), " may differ at step ", step,
                                    ", where only its digest is stored; give check "
                                    "capture=\"all\" to store it whole");
    }
  }
  return absl::OkStatus();
}

}  // namespace qparity
