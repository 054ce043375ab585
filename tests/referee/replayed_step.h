#pragma once

#include <algorithm>

#include "compare/oracles/referee/replay.h"
#include "tests/support/op_cases.h"
#include "tests/support/status.h"

namespace qparity::testing {

inline Tensor ToFloat32(const referee::Array& array) {
  Tensor tensor(array.shape);
  std::copy(array.values.begin(), array.values.end(), tensor.begin());
  return tensor;
}

// The first training step of a case, with the referee itself as the engine.
struct ReplayedStep {
  explicit ReplayedStep(const OpCase& each) : graph(each.net.Build(each.optimizer)) {
    record.tensors = each.net.MakeStep(graph, record.context).batch;
    for (const auto& [key, value] : InitialState(graph, 0)) record.tensors[BeforeKey(key)] = value;
    for (const Entry& entry : outline) {
      record.tensors[entry.key] = ToFloat32(Must(referee.Expect(record, entry)).value);
    }
  }
  explicit ReplayedStep(const Net& net) : ReplayedStep(OpCase{"", net}) {}

  const Entry& EntryOf(const std::string& key) const {
    return outline.at(std::find_if(outline.begin(), outline.end(),
                                   [&](const Entry& entry) { return entry.key == key; }) -
                      outline.begin());
  }
  int NodeOf(const std::string& layer) const { return EntryOf(OutputKey(layer)).node; }
  absl::StatusOr<referee::Expected> Expect(const std::string& key,
                                           const Elisions& elided = {}) const {
    return referee.Expect(record, EntryOf(key), elided);
  }

  Graph graph;
  std::vector<Entry> outline = Outline(graph, Mode::kTrain);
  referee::Referee referee{graph};
  StepRecord record;
};

}  // namespace qparity::testing
