#include <array>
#include <map>

#include "engine/model/gradient_keys.h"
#include "qparity/model.h"

namespace qparity {
namespace {

void AddForward(const Graph& graph, std::vector<Entry>& entries) {
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    for (int buffer = 0; buffer < std::ssize(node.buffers); ++buffer) {
      entries.push_back({node.BufferRecord(buffer), node.name, Phase::kObserve, index, buffer});
    }
    entries.push_back({node.output(), node.name, Phase::kForward, index});
  }
}

void AddBackward(const Graph& graph, std::vector<Entry>& entries) {
  const GradientKeys gradients(graph);
  std::map<std::string, size_t> parts_seen;
  for (int index = static_cast<int>(graph.nodes.size()); index-- > 0;) {
    const Node& node = graph.nodes[index];
    for (int port = 0; port < std::ssize(node.inputs); ++port) {
      const std::string* part = gradients.Part(index, port);
      if (part == nullptr) continue;
      const std::string& value = node.inputs[port];
      entries.push_back({*part, node.name, Phase::kBackward, index, port, value});
      const size_t seen = ++parts_seen[value];
      if (seen > 1 && seen == gradients.Uses(value).size()) {
        entries.push_back(
            {*gradients.Total(value), std::string(LayerOf(value)), Phase::kSum, -1, -1, value});
      }
    }
  }
}

void AddOptimizer(const Graph& graph, std::vector<Entry>& entries) {
  for (const Variable* parameter : TrainedParameters(graph)) {
    const auto add = [&](const std::string& key) {
      entries.push_back(
          {key, std::string(LayerOf(key)), Phase::kOptimizer, -1, -1, parameter->key});
    };
    for (const OptimizerSlot& slot : OptimizerSlots(graph.optimizer)) {
      add(SlotKey(parameter->key, slot.name));
    }
    add(parameter->key);
  }
}

}  // namespace

const char* PhaseName(Phase phase) {
  constexpr std::array kNames = {"start", "observe",   "forward", "backward",
                                 "sum",   "optimizer", "end"};
  return kNames[static_cast<size_t>(phase)];
}

std::vector<Entry> Outline(const Graph& graph, Mode mode) {
  std::vector<Entry> entries;
  AddForward(graph, entries);
  if (mode == Mode::kTrain) {
    AddBackward(graph, entries);
    AddOptimizer(graph, entries);
  }
  return entries;
}

}  // namespace qparity
