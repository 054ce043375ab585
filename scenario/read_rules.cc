#include "scenario/read_rules.h"

#include <cmath>

namespace qparity::scenario {
namespace {

std::vector<const Value*> Tables(const Value& root, const char* name) {
  const Value* tables = root.Find(name);
  return tables == nullptr ? std::vector<const Value*>() : tables->AsList();
}

absl::Status ReadText(const Value& table, const char* name, const char* example,
                      std::string& into) {
  QP_ASSIGN_OR_RETURN(const Value* value, table.Require(name, example));
  QP_RETURN_IF_ERROR(table.Read(name, into));
  return into.empty() ? value->MustBe(absl::StrCat("a text such as ", example)) : absl::OkStatus();
}

absl::Status ReadTolerance(const Value& table, const char* name, double& into) {
  QP_RETURN_IF_ERROR(table.Read(name, into));
  if (into >= 0 && std::isfinite(into)) return absl::OkStatus();
  return table.Find(name)->MustBe("a number, 0 or more");
}

}  // namespace

absl::StatusOr<Rules> ReadRules(const Value& root) {
  constexpr char kPattern[] = "\"fc1/*\"";
  Rules rules;
  for (const Value* table : Tables(root, "accept")) {
    AcceptedDifference& accepted = rules.accepted.emplace_back();
    QP_RETURN_IF_ERROR(table->CheckKeys({"match", "cause", "reason"}));
    QP_RETURN_IF_ERROR(ReadText(*table, "match", kPattern, accepted.pattern));
    QP_RETURN_IF_ERROR(ReadText(*table, "reason", "\"why this is fine\"", accepted.reason));
    if (const Value* cause = table->Find("cause")) {
      QP_RETURN_IF_ERROR(table->Read("cause", accepted.cause));
      QP_RETURN_IF_ERROR(cause->Locate(CheckCause(accepted.cause)));
    } else {
      QP_ASSIGN_OR_RETURN(
          accepted, table->Find("match")->Locate(ParseAccepted(accepted.pattern, accepted.reason)));
    }
  }
  for (const Value* table : Tables(root, "tolerance")) {
    ToleranceOverride& tolerance = rules.tolerances.emplace_back();
    QP_RETURN_IF_ERROR(table->CheckKeys({"match", "rtol", "atol"}));
    QP_RETURN_IF_ERROR(ReadText(*table, "match", kPattern, tolerance.pattern));
    QP_RETURN_IF_ERROR(ReadTolerance(*table, "rtol", tolerance.rtol));
    QP_RETURN_IF_ERROR(ReadTolerance(*table, "atol", tolerance.atol));
  }
  return rules;
}

}  // namespace qparity::scenario
