#include <algorithm>
#include <limits>
#include <utility>

#include "engine/core/text.h"
#include "qparity/scenario.h"
#include "scenario/document.h"
#include "scenario/read_data.h"
#include "scenario/read_engines.h"
#include "scenario/read_model.h"
#include "scenario/read_rules.h"
#include "scenario/read_schedule.h"
#include "scenario/read_stages.h"

namespace qparity {
namespace scenario {
namespace {

bool Trains(const Value& root, const Timetable& timetable) {
  const Value* stages = root.Find("stage");
  if (stages == nullptr) {
    return std::count_if(timetable.eval_at.begin(), timetable.eval_at.end(),
                         [&](int64_t step) { return step < timetable.steps; }) < timetable.steps;
  }
  const std::vector<const Value*> tables = stages->AsList();
  return std::any_of(tables.begin(), tables.end(), [](const Value* table) {
    std::string kind;
    return table->Read("kind", kind).ok() && SameKeyword(kind, "train");
  });
}

absl::Status Fill(const Value& root, Scenario& into) {
  for (const char* name : {"model", "data"}) {
    if (root.Find(name) != nullptr) continue;
    return root.Error("there is no [", name, "]; add one (`qparity init` writes an example)");
  }
  QP_RETURN_IF_ERROR(root.Read("fault", into.fault));
  int64_t seed = 0;
  QP_RETURN_IF_ERROR(root.Read("seed", seed, 0, std::numeric_limits<int64_t>::max()));
  into.seed = into.overrides.seed.value_or(seed);
  QP_ASSIGN_OR_RETURN(into.optimizer, ReadOptimizer(root.Section("optimizer")));
  QP_ASSIGN_OR_RETURN(into.rules, ReadRules(root));
  QP_RETURN_IF_ERROR(ReadEngines(root, into));
  QP_ASSIGN_OR_RETURN(Data data, ReadData(*root.Find("data"), into.seed));
  QP_ASSIGN_OR_RETURN(Timetable timetable,
                      ReadTimetable(root.Section("schedule"), data, into.overrides.steps));
  const bool staged = root.Find("stage") != nullptr;
  // Stages always evaluate.
  if (staged) timetable.test = true;
  QP_RETURN_IF_ERROR(
      ReadModel(root, data, BatchSizes(timetable, data), Trains(root, timetable), into));
  if (staged) return ReadStages(root, data, into);
  into.schedule = MakeSchedule(std::move(timetable), std::move(data), into.seed);
  return absl::OkStatus();
}

}  // namespace
}  // namespace scenario

absl::Status Scenario::CheckNotRead(const std::filesystem::path& output) const {
  for (const std::filesystem::path& file : files) {
    std::error_code absent;
    if (!std::filesystem::equivalent(file, output, absent)) continue;
    return BadInput(output.string(), " is a file that ", path.string(),
                    " reads, so it is not written over; pick another name");
  }
  return absl::OkStatus();
}

absl::StatusOr<Scenario> LoadScenario(const std::filesystem::path& path,
                                      const ScenarioOverrides& overrides) {
  QP_ASSIGN_OR_RETURN(const std::string text, scenario::ReadScenarioText(path));
  return ParseScenario(text, path, overrides);
}

absl::StatusOr<Scenario> ParseScenario(const std::string& text, const std::filesystem::path& path,
                                       const ScenarioOverrides& overrides) {
  QP_ASSIGN_OR_RETURN(scenario::Document document, scenario::ParseDocument(text, path));
  Scenario result{.name = path.stem().string(),
                  .path = path,
                  .text = std::move(document.text),
                  .overrides = overrides,
                  .files = std::move(document.files)};
  const absl::Status filled = scenario::Fill(document.root, result);
  if (filled.ok()) return result;
  // A note may hold the cause, as when images with their channels last do not fit a kernel.
  std::string message(filled.message());
  for (const std::string& note : result.notes) absl::StrAppend(&message, " (note: ", note, ")");
  return absl::Status(filled.code(), message);
}

}  // namespace qparity
