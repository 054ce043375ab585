#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/scenario.h"
#include "scenario/read_data.h"
#include "scenario/value.h"

namespace qparity::scenario {

// Sets the scenario's model, with its loss, hooks, quantizers and start weights, checked against
// the data at each batch size. To suit the loss, the data's targets gain or lose axes of size 1,
// and one-hot ones become labels.
absl::Status ReadModel(const Value& root, Data& data, const std::vector<int64_t>& batch_sizes,
                       bool trains, Scenario& into);

}  // namespace qparity::scenario
