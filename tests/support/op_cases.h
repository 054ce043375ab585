#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "qparity/model.h"

// One table of small models, which the tests of the referee and of both engines all run.
namespace qparity::testing {

// Builds a model layer by layer. Its sources are parameters, so that every operand has a gradient.
class Net {
 public:
  Net& Source(const std::string& name, const std::vector<int64_t>& shape);
  // An input of the model, filled with whole numbers below `limit`.
  Net& Ids(const std::string& name, const Shape& shape, int64_t limit);
  // Without `inputs`, the layer takes the one before it.
  Net& Then(Layer layer);
  Net& Then(const std::string& name, const Op& op, std::vector<std::string> inputs = {});

  Shape ShapeOf(const std::string& layer) const;
  const Model& model() const { return model_; }

  // With a squared error against random targets, unless the last layer is a loss. Constant start
  // values, such as a norm's weight of 1, are redrawn so that a missing factor shows.
  Graph Build(const Optimizer& optimizer = Sgd{}) const;
  Step MakeStep(const Graph& graph, const StepContext& context) const;

 private:
  Model model_;
  std::map<std::string, int64_t> id_limits_;
};

struct OpCase {
  std::string name;
  Net net;
  Optimizer optimizer = Sgd{};
};
inline void PrintTo(const OpCase& each, std::ostream* out) { *out << each.name; }

std::vector<OpCase> OpCases();
OpCase FindCase(const std::string& name);

}  // namespace qparity::testing
