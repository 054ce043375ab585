#include "compare/judge/verdict/mismatch.h"

#include "absl/strings/str_format.h"
#include "qparity/model.h"

namespace qparity {

std::optional<Mismatch> FindMismatch(const Tensor& actual, const referee::Expected& expected) {
  int64_t met = 0;
  while (met < actual.size() && Meets(actual[met], expected, met)) ++met;
  if (met == actual.size()) return std::nullopt;
  // Meets also accepts the nearest float32, which no bound of 0 and no overflow would.
  referee::Array nearest = expected.value;
  for (int64_t i = 0; i < nearest.size(); ++i) {
    if (Meets(actual[i], expected, i)) nearest[i] = actual[i];
  }
  return FindMismatch(actual, nearest, [&](int64_t i) { return expected.bound[i]; });
}

Finding FindingAt(const StepContext& context, const Entry& entry) {
  return {.step = context.step,
          .mode = context.mode,
          .phase = entry.phase,
          .layer = entry.layer,
          .tensor = std::string(BaseKey(entry.key))};
}

Finding ValueFinding(const StepContext& context, const Entry& entry, const Shape& shape,
                     const Mismatch& mismatch) {
  Finding finding = FindingAt(context, entry);
  finding.index = mismatch.worst;
  finding.element = Coordinates(shape, mismatch.worst);
  finding.values = mismatch.values;
  finding.bound = mismatch.bound;
  finding.differing = mismatch.count;
  finding.size = ElementCount(shape);
  return finding;
}

std::optional<Finding> LayoutFinding(const StepContext& context, const Entry& entry,
                                     const Both<std::string>& sides,
                                     const Both<const Shape*>& shapes) {
  const bool missing = shapes[0] == nullptr || shapes[1] == nullptr;
  if (!missing && *shapes[0] == *shapes[1]) return std::nullopt;
  const auto describe = [&](int side) {
    return absl::StrCat(sides[side], " ", shapes[side] ? ShapeText(*shapes[side]) : "missing");
  };
  Finding finding = FindingAt(context, entry);
  finding.kind = missing ? Finding::Kind::kMissing : Finding::Kind::kShape;
  finding.detail = absl::StrCat(describe(0), "   ", describe(1));
  return finding;
}

std::string IntegersText(const Both<std::string>& sides, const Both<long double>& values) {
  return absl::StrFormat("%s %.21Lg   %s %.21Lg", sides[0], values[0], sides[1], values[1]);
}

}  // namespace qparity
