#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/model.h"
#include "scenario/value.h"

namespace qparity::scenario {

// A model's layers, with every block spelt out.
struct WrittenLayers {
  std::vector<Layer> layers;
  // By layer name: the table that describes it.
  std::map<std::string, Value> tables;
  // By the name of a layer, a block's call or an input: the layer or input that gives its result.
  std::map<std::string, std::string> results;
};

// `list` is the model's `layers`, and `blocks` the scenario's [blocks].
absl::StatusOr<WrittenLayers> ReadLayers(const Value& list, const Value& blocks);

}  // namespace qparity::scenario
