#include "scenario/read_onnx_model.h"

#include <utility>

#include "engine/core/text.h"
#include "qparity/onnx.h"

namespace qparity::scenario {

absl::StatusOr<WrittenLayers> ReadOnnxModel(const Value& table, const Shape& example, bool trains,
                                            Scenario& into) {
  const Value& place = *table.Find("onnx");
  if (table.Find("layers") != nullptr) return place.Error("give either layers or onnx, not both");
  QP_ASSIGN_OR_RETURN(const std::filesystem::path path, place.AsPath());
  onnx::ImportOptions options = {.example_shape = example, .trains = trains};
  QP_RETURN_IF_ERROR(table.Read("parameters", options.parameters));
  QP_RETURN_IF_ERROR(table.Read("buffers", options.buffers));
  QP_ASSIGN_OR_RETURN(onnx::File file, place.Locate(onnx::Read(path)));
  into.files.insert(into.files.end(), file.external_files.begin(), file.external_files.end());
  QP_ASSIGN_OR_RETURN(Model imported, At(absl::StrCat(place.Place(), ": ", path.string()),
                                         onnx::Import(std::move(file), options)));
  if (imported.inputs.size() != 1) {
    return place.Error(path.string(), " has ", Counted(std::ssize(imported.inputs), "input"),
                       ", and a scenario's data gives one; export it with one");
  }
  const Shape& taken = imported.inputs[0].shape;
  if (taken.empty() || Shape(taken.begin() + 1, taken.end()) != example) {
    return place.Error(path.string(), " takes ", ShapeText(taken), ", where -1 is the batch, but ",
                       "an example of the data is ", ShapeText(example),
                       "; set `shape` in [data], or export it for this size");
  }
  WrittenLayers written = {std::move(imported.layers)};
  for (const Layer& layer : written.layers) written.results[layer.name] = layer.name;
  into.model.output = imported.output;
  into.model.weights = std::move(imported.weights);
  return written;
}

}  // namespace qparity::scenario
