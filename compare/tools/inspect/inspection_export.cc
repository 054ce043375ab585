#include "compare/tools/inspect/inspection_export.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "compare/tools/inspect/exact_number.h"
#include "engine/core/text.h"

namespace qparity {
namespace {

using Json = nlohmann::json;

Json JsonNumber(double value) {
  return std::isfinite(value) ? Json(value) : Json(ExactNumberText(value));
}

Json ElementJson(const TensorSample& sample, size_t index) {
  if (!sample.type || EpsilonOf(*sample.type) != 0) return JsonNumber(sample.values[index]);
  const long double exact = sample.Exact(index);
  return exact < 0 ? Json(static_cast<int64_t>(exact)) : Json(static_cast<uint64_t>(exact));
}

Json TypeJson(std::optional<DType> type) { return type ? Json(DTypeName(*type)) : Json(); }

Json SampleJson(const TensorSample& sample, bool with_values) {
  Json json;
  json["step"] = sample.context.step;
  json["mode"] = ModeName(sample.context.mode);
  json["shape"] = std::vector(sample.shape.begin(), sample.shape.end());
  json["dtype"] = TypeJson(sample.type);
  json["min"] = JsonNumber(sample.min);
  json["max"] = JsonNumber(sample.max);
  json["mean"] = JsonNumber(sample.mean);
  json["nans"] = sample.nans;
  json["infinities"] = sample.infinities;
  if (sample.values.size() == 1) json["value"] = ElementJson(sample, 0);
  if (with_values) {
    Json& values = json["values"] = Json::array();
    for (size_t i = 0; i < sample.values.size(); ++i) values.push_back(ElementJson(sample, i));
  }
  return json;
}

Json TensorJson(const InspectedTensor& tensor, bool with_values) {
  Json json;
  json["name"] = tensor.key;
  json["shape"] = std::vector(tensor.shape.begin(), tensor.shape.end());
  json["shape_varies"] = tensor.shape_varies;
  json["dtype"] = TypeJson(tensor.type);
  json["dtype_varies"] = tensor.type_varies;
  json["steps"] = tensor.steps;
  json["first_step"] = tensor.first_step;
  json["last_step"] = tensor.last_step;
  for (const TensorSample& sample : tensor.history) {
    json["history"].push_back(SampleJson(sample, with_values));
  }
  return json;
}

// Quotes do not stop a spreadsheet from running a formula; an apostrophe does.
std::string CsvText(absl::string_view text) {
  const std::string printable = Printable(text);
  const absl::string_view start = absl::StripLeadingAsciiWhitespace(printable);
  const bool formula = !start.empty() && absl::StrContains("=+-@", start[0]);
  return absl::StrCat(formula ? "\"'" : "\"", absl::StrReplaceAll(printable, {{"\"", "\"\""}}),
                      "\"");
}

std::string TensorsCsv(const std::vector<InspectedTensor>& tensors) {
  std::string csv = "tensor,shape,shape_varies,steps,first_step,last_step,dtype\n";
  for (const InspectedTensor& tensor : tensors) {
    absl::StrAppend(&csv, CsvText(tensor.key), ",", CsvText(ShapeText(tensor.shape)), ",",
                    tensor.shape_varies ? "true" : "false", ",", tensor.steps, ",",
                    tensor.first_step, ",", tensor.last_step, ",",
                    tensor.type ? DTypeName(*tensor.type) : "", "\n");
  }
  return csv;
}

std::string StatisticsCsv(const TensorSample& sample) {
  return absl::StrCat(
      CsvText(ShapeText(sample.shape)), ",",
      sample.values.size() == 1 ? ExactNumberText(sample.Exact(0), sample.type) : "", ",",
      ExactNumberText(sample.min), ",", ExactNumberText(sample.max), ",",
      ExactNumberText(sample.mean), ",", sample.nans, ",", sample.infinities);
}

}  // namespace

std::string InspectionJson(const Inspection& inspection) {
  Json json;
  json["path"] = inspection.path;
  json["plain"] = inspection.plain;
  json["finished"] = inspection.finished;
  json["notes"] = inspection.notes;
  json["properties"] = Json::object();
  for (const auto& [name, value] : inspection.properties) json["properties"][name] = value;
  json["steps"] = json["eval_steps"] = json["tensors"] = Json::array();
  for (const StepContext& at : inspection.steps) {
    json["steps"].push_back(at.step);
    if (!at.training()) json["eval_steps"].push_back(at.step);
  }
  for (const InspectedTensor& tensor : inspection.tensors) {
    json["tensors"].push_back(TensorJson(tensor, inspection.query.values));
  }
  return json.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

std::string InspectionCsv(const Inspection& inspection) {
  if (!inspection.query.tensors) return TensorsCsv(inspection.tensors);
  std::string csv = inspection.query.values
                        ? "tensor,step,mode,index,value\n"
                        : "tensor,step,mode,shape,value,min,max,mean,nans,infinities\n";
  for (const InspectedTensor& tensor : inspection.tensors) {
    for (const TensorSample& sample : tensor.history) {
      const std::string start = absl::StrCat(CsvText(tensor.key), ",", sample.context.step, ",",
                                             ModeName(sample.context.mode), ",");
      if (!inspection.query.values) {
        absl::StrAppend(&csv, start, StatisticsCsv(sample), "\n");
        continue;
      }
      for (size_t i = 0; i < sample.values.size(); ++i) {
        absl::StrAppend(&csv, start, i, ",", ExactNumberText(sample.Exact(i), sample.type), "\n");
      }
    }
  }
  return csv;
}

}  // namespace qparity
