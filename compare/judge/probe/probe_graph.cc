#include "compare/judge/probe/probe_graph.h"

namespace qparity {
namespace {

// Room for every tie of 8 bits, in rows that any usual group size divides.
const Shape& SmallInput() {
  static const Shape shape = {17, 128};
  return shape;
}

bool IsFurtherCall(const Node& node) {
  const bool shares_buffers = !node.buffers.empty() && LayerOf(node.buffers[0]) != node.name;
  return shares_buffers || (node.inputs.size() > 1 && LayerOf(node.inputs[1]) != node.name);
}

}  // namespace

Graph ProbeGraph(const Graph& model) {
  const absl::StatusOr<ShapeMap> shapes = InferShapes(model, InputShapes(model, 2));
  if (!shapes.ok()) return {};
  Model probe{.output = "probe:all", .loss = "probe:loss"};
  Layer all{probe.output, ops::Concat{.axis = 1}};
  int64_t width = 0;
  for (const Node& node : model.nodes) {
    const auto* quantize = std::get_if<ops::Quantize>(&node.op);
    if (quantize == nullptr || IsFurtherCall(node)) continue;
    const bool fits = quantize->quantizer->InitialState(SmallInput()).ok();
    const Shape& shape = fits ? SmallInput() : shapes->at(node.inputs[0]);
    const std::string source = node.name + ".probe";
    probe.layers.push_back({source, ops::Parameter{{shape.begin(), shape.end()}}});
    probe.layers.push_back(
        {.name = node.name, .op = node.op, .inputs = {source}, .mode = node.mode});
    probe.layers.push_back({source + ".row", ops::Flatten{.axis = 0}, {node.name}});
    all.inputs.push_back(source + ".row");
    width += ElementCount(shape);
  }
  if (all.inputs.empty()) return {};
  probe.inputs = {{"target", {1, width}}};
  probe.layers.push_back(all);
  probe.layers.push_back({probe.loss, ops::MeanSquaredError{}, {probe.output, "target"}});
  return BuildGraph(probe).value_or(Graph{});
}

std::string ProbeInputKey(const Node& quantizer) {
  return Key(LayerOf(quantizer.inputs[0]), "weight");
}

std::vector<Entry> ProbeEntries(const Graph& probe, Mode mode) {
  std::vector<Entry> entries = Outline(probe, mode);
  std::erase_if(entries, [&](const Entry& entry) {
    return entry.node < 0 || !std::holds_alternative<ops::Quantize>(probe.nodes[entry.node].op);
  });
  return entries;
}

}  // namespace qparity
