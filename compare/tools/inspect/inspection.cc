#include "compare/tools/inspect/inspection.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "compare/storage/dump/suffixes.h"
#include "engine/core/text.h"
#include "qparity/core.h"

namespace qparity {
namespace {

absl::StatusOr<std::vector<StepContext>> SelectSteps(const std::vector<StepContext>& all,
                                                     const InspectQuery& query) {
  std::vector<StepContext> steps = all;
  std::erase_if(steps, [&](const StepContext& at) {
    return at.step < query.first_step.value_or(at.step) ||
           at.step > query.last_step.value_or(at.step);
  });
  if (!steps.empty() || (!query.first_step && !query.last_step)) return steps;
  if (all.empty()) return BadInput("it has no steps");
  return BadInput("it has no such step; the first is ", all.front().step, " and the last ",
                  all.back().step);
}

absl::StatusOr<std::vector<InspectedTensor>> ListTensors(DumpReader& reader,
                                                         const std::vector<StepContext>& steps) {
  std::vector<InspectedTensor> tensors;
  absl::flat_hash_map<std::string, size_t> positions;
  for (const StepContext& at : steps) {
    QP_ASSIGN_OR_RETURN(const std::vector<DumpReader::Stored> listed, reader.List(at.step));
    for (const DumpReader::Stored& stored : listed) {
      // Only the debugger and the report can say what these are.
      if (!reader.plain() && (IsCallValue(stored.key) || IsListing(stored.key))) continue;
      const auto [position, is_new] = positions.try_emplace(stored.key, tensors.size());
      if (is_new) {
        tensors.push_back(
            {.key = stored.key, .shape = stored.shape, .type = stored.type, .first_step = at.step});
      }
      InspectedTensor& tensor = tensors[position->second];
      tensor.shape_varies |= stored.shape != tensor.shape;
      tensor.type_varies |= stored.type != tensor.type;
      tensor.last_step = at.step;
      ++tensor.steps;
    }
  }
  return tensors;
}

// A tensor's own name wins, even if it has a `*` in it or is also a layer's.
absl::Status SelectTensors(const std::string& wanted, std::vector<InspectedTensor>& tensors) {
  std::vector<std::string> keys;
  keys.reserve(tensors.size());
  for (const InspectedTensor& tensor : tensors) keys.push_back(tensor.key);
  const bool exact = std::find(keys.begin(), keys.end(), wanted) != keys.end();
  const std::string layer(absl::StripSuffix(wanted, "/"));
  std::erase_if(tensors, [&](const InspectedTensor& tensor) {
    if (exact) return tensor.key != wanted;
    const absl::string_view name =
        absl::StripSuffix(absl::StripSuffix(tensor.key, kDigestSuffix), kComputedSuffix);
    return !MatchesPattern(wanted, tensor.key) && !MatchesPattern(wanted, name) &&
           !absl::StartsWith(tensor.key, layer + "/") && !absl::StartsWith(tensor.key, layer + ".");
  });
  if (!tensors.empty()) return absl::OkStatus();
  return BadInput("no tensor in these steps matches \"", Printable(wanted), "\"; ",
                  Printable(Suggestion(wanted, keys)));
}

absl::Status ReadHistories(DumpReader& reader, Inspection& inspection) {
  absl::flat_hash_map<std::string, InspectedTensor*> wanted;
  for (InspectedTensor& tensor : inspection.tensors) wanted[tensor.key] = &tensor;
  for (const StepContext& at : inspection.steps) {
    QP_ASSIGN_OR_RETURN(const std::vector<DumpReader::Stored> listed, reader.List(at.step));
    for (const DumpReader::Stored& stored : listed) {
      const auto found = wanted.find(stored.key);
      if (found == wanted.end()) continue;
      QP_ASSIGN_OR_RETURN(std::vector<double> values, reader.ReadExact(at.step, stored.key));
      TensorSample sample = {.context = at, .shape = stored.shape, .type = stored.type};
      Summarize(values, sample);
      if (inspection.query.values || values.size() == 1) sample.values = std::move(values);
      if (stored.wide() && !sample.values.empty()) {
        QP_ASSIGN_OR_RETURN(sample.remainders, reader.ReadRemainders(at.step, stored.key));
      }
      found->second->history.push_back(std::move(sample));
    }
  }
  return absl::OkStatus();
}

}  // namespace

void Summarize(const std::vector<double>& values, TensorSample& sample) {
  sample.min = sample.max = sample.mean = std::numeric_limits<double>::quiet_NaN();
  long double sum = 0;
  for (const double value : values) {
    if (std::isfinite(value)) {
      sample.min = std::fmin(sample.min, value);
      sample.max = std::fmax(sample.max, value);
      sum += value;
    } else {
      ++(std::isnan(value) ? sample.nans : sample.infinities);
    }
  }
  const int64_t finite = std::ssize(values) - sample.nans - sample.infinities;
  if (finite > 0) sample.mean = static_cast<double>(sum / finite);
}

absl::StatusOr<Inspection> Inspect(const std::filesystem::path& path, const InspectQuery& query) {
  QP_ASSIGN_OR_RETURN(const std::unique_ptr<DumpReader> reader, DumpReader::Open(path));
  reader->ReadAsBfloat16(query.bfloat16);
  Inspection inspection = {.path = path.string(),
                           .query = query,
                           .plain = reader->plain(),
                           .finished = reader->finished(),
                           .properties = reader->properties()};
  const std::string place = Printable(inspection.path);
  QP_ASSIGN_OR_RETURN(inspection.steps, At(place, SelectSteps(reader->steps(), query)));
  QP_ASSIGN_OR_RETURN(inspection.tensors, ListTensors(*reader, inspection.steps));
  if (query.tensors) {
    QP_RETURN_IF_ERROR(At(place, SelectTensors(*query.tensors, inspection.tensors)));
    QP_RETURN_IF_ERROR(ReadHistories(*reader, inspection));
  }
  inspection.notes = reader->notes();
  return inspection;
}

}  // namespace qparity
