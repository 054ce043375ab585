#include "engine/model/graph_json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/core/json.h"
#include "engine/core/overloaded.h"
#include "qparity/core.h"

namespace qparity {

NLOHMANN_JSON_SERIALIZE_ENUM(Mode, {{Mode::kTrain, "train"}, {Mode::kEval, "eval"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Variable::Kind, {{Variable::Kind::kParameter, "parameter"},
                                              {Variable::Kind::kFrozenParameter, "frozen"},
                                              {Variable::Kind::kBuffer, "buffer"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Initializer::Kind, {{Initializer::Kind::kGiven, "given"},
                                                 {Initializer::Kind::kUniform, "uniform"},
                                                 {Initializer::Kind::kNormal, "normal"}})

namespace {

using Json = nlohmann::json;
using Sizes = std::vector<int64_t>;

// JSON has no infinity and no NaN.
Json RealToJson(double value) {
  return std::isfinite(value) ? Json(value) : Json{{"real", std::to_string(value)}};
}

double RealFromJson(const Json& json) {
  return json.is_object() ? std::stod(json.at("real").get<std::string>()) : json.get<double>();
}

Json SettingsToJson(const Settings& settings) {
  Json json = Json::object();
  for (const auto& [name, setting] : settings) {
    json[name] = std::visit(Overloaded{[](double value) { return RealToJson(value); },
                                       [](const auto& value) { return Json(value); }},
                            setting);
  }
  return json;
}

Sizes SizesFromJson(const Json& json) {
  Sizes sizes;
  for (const Json& each : json.get_ref<const Json::array_t&>())
    sizes.push_back(WholeFromJson(each));
  return sizes;
}

Setting SettingFromJson(const Json& json) {
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_integer()) return json.get<int64_t>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) return SizesFromJson(json);
  return RealFromJson(json);
}

Settings SettingsFromJson(const Json& json) {
  Settings settings;
  for (const auto& item : json.items()) settings[item.key()] = SettingFromJson(item.value());
  return settings;
}

Json ShapeToJson(const Shape& shape) { return Sizes(shape.begin(), shape.end()); }

Shape ShapeFromJson(const Json& json) {
  const Sizes sizes = SizesFromJson(json);
  return {sizes.begin(), sizes.end()};
}

Json VariableToJson(const Variable& variable) {
  const Tensor& given = variable.initializer.given;
  const bool uniform =
      std::adjacent_find(given.begin(), given.end(), std::not_equal_to()) == given.end();
  return {{"key", variable.key},
          {"kind", variable.kind},
          {"shape", ShapeToJson(variable.shape)},
          {"start", variable.initializer.kind},
          {"spread", variable.initializer.spread},
          {"given", RealToJson(uniform && given.size() > 0 ? given[0] : NAN)}};
}

Variable VariableFromJson(const Json& json) {
  const auto given = static_cast<float>(RealFromJson(json.at("given")));
  return {json.at("key"),
          json.at("kind"),
          ShapeFromJson(json.at("shape")),
          {json.at("start"), json.at("spread"), Tensor::Scalar(given)}};
}

Json NodeToJson(const Node& node) {
  Json json = {{"name", node.name},
               {"op", OpType(node.op)},
               {"settings", SettingsToJson(OpSettings(node.op))},
               {"inputs", node.inputs},
               {"data_inputs", node.data_inputs},
               {"buffers", node.buffers}};
  if (node.mode) json["mode"] = *node.mode;
  return json;
}

absl::StatusOr<Node> NodeFromJson(const Json& json) {
  Node node{.name = json.at("name"), .inputs = json.at("inputs"), .buffers = json.at("buffers")};
  const int64_t data_inputs = WholeFromJson(json.at("data_inputs"));
  if (data_inputs < 0 || data_inputs > std::ssize(node.inputs)) {
    return BadInput("layer ", node.name, " lists too few inputs");
  }
  node.data_inputs = static_cast<int>(data_inputs);
  QP_ASSIGN_OR_RETURN(
      node.op, MakeOp(json.at("op").get<std::string>(), SettingsFromJson(json.at("settings"))));
  if (json.contains("mode")) node.mode = json.at("mode").get<Mode>();
  return node;
}

// What BuildGraph ensures, and every user of a graph relies on.
absl::Status CheckGraph(const Graph& graph) {
  QP_ASSIGN_OR_RETURN(const ShapeMap shapes, InferShapes(graph, InputShapes(graph, 2)));
  if (shapes.size() != graph.inputs.size() + graph.variables.size() + graph.nodes.size()) {
    return BadInput("two of its tensors have one name");
  }
  // A tensor that no layer reads has not been checked yet.
  for (const auto& [key, shape] : shapes) {
    QP_RETURN_IF_ERROR(At(key, SignatureOf(ops::Identity{}, {shape}).status()));
  }
  for (const std::string& key : {graph.output, graph.loss}) {
    if (!key.empty() && !shapes.contains(key)) return BadInput("nothing gives ", key);
  }
  return absl::OkStatus();
}

absl::StatusOr<Graph> ReadGraph(const Json& json) {
  Graph graph{.output = json.at("output"), .loss = json.at("loss")};
  for (const Json& input : json.at("inputs")) {
    graph.inputs.push_back({input.at("name"), ShapeFromJson(input.at("shape"))});
  }
  for (const Json& node : json.at("nodes")) {
    QP_ASSIGN_OR_RETURN(graph.nodes.emplace_back(), NodeFromJson(node));
  }
  for (const Json& each : json.at("variables")) graph.variables.push_back(VariableFromJson(each));
  const Json& optimizer = json.at("optimizer");
  QP_ASSIGN_OR_RETURN(graph.optimizer, MakeOptimizer(optimizer.at("kind").get<std::string>(),
                                                     SettingsFromJson(optimizer.at("settings"))));
  QP_RETURN_IF_ERROR(CheckGraph(graph));
  return graph;
}

}  // namespace

std::string GraphToJson(const Graph& graph) {
  Json json = {{"inputs", Json::array()},
               {"nodes", Json::array()},
               {"variables", Json::array()},
               {"output", graph.output},
               {"loss", graph.loss}};
  for (const ModelInput& input : graph.inputs) {
    json["inputs"].push_back({{"name", input.name}, {"shape", ShapeToJson(input.shape)}});
  }
  for (const Node& node : graph.nodes) json["nodes"].push_back(NodeToJson(node));
  for (const Variable& each : graph.variables) json["variables"].push_back(VariableToJson(each));
  json["optimizer"] = {{"kind", OptimizerType(graph.optimizer)},
                       {"settings", SettingsToJson(OptimizerSettings(graph.optimizer))}};
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

absl::StatusOr<Graph> GraphFromJson(const std::string& text) {
  try {
    return ReadGraph(Json::parse(text));
  } catch (const std::exception& error) {
    return BadInput("not a graph: ", error.what());
  }
}

}  // namespace qparity
