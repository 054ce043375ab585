#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "qparity/model.h"
#include "qparity/static.h"
#include "tests/support/status.h"

namespace qparity::compiled {

using qparity::testing::ErrorOf;
using qparity::testing::Must;

// Between them these two use every op, and have fan-outs, shared layers and a dead branch.
Graph ImageGraph();
Graph SequenceGraph();

// Layers that read "input"; the last is the output, and its mean squared error the loss.
Graph SmallGraph(const Shape& input, const Shape& output, std::vector<Layer> layers,
                 const Optimizer& optimizer = Sgd{});

// Inputs named "ids" and "labels" get whole numbers below 3.
Step MakeStep(const Graph& graph, int64_t step, Mode mode, int64_t batch_size = 4);

// With the "plain" kernels.
std::unique_ptr<Engine> Make(const Graph& graph, Options options = {});

// Keeps what it is given, and then lets `edit` overwrite it.
struct Recorder : Tap {
  void Record(absl::string_view key, const View& value) override;

  std::function<void(absl::string_view, const View&)> edit;
  std::vector<std::string> order;
  TensorMap tensors;
};

// The state after training and eval steps of several batch sizes.
TensorMap Train(const Graph& graph, Options options, Tap* tap = nullptr);

// The keys of `a` whose tensors in `b` are missing or have other bits.
std::vector<std::string> Differing(const TensorMap& a, const TensorMap& b);

}  // namespace qparity::compiled
