#pragma once

#include <vector>

#include "qparity/model.h"

namespace qparity {

// A small graph that holds each of a model's quantizers under its own name. Each reads a parameter,
// `<quantizer>.probe/weight`, so that built inputs are imported like state and get a gradient.
// It has no nodes if the model has no quantizer.
Graph ProbeGraph(const Graph& model);

// The variable that feeds a quantizer of the probe graph.
std::string ProbeInputKey(const Node& quantizer);

// What the quantizers themselves give in a step of the probe graph.
std::vector<Entry> ProbeEntries(const Graph& probe, Mode mode);

}  // namespace qparity
