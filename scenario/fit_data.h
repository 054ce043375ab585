#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "qparity/model.h"
#include "scenario/read_data.h"
#include "scenario/value.h"

// Whether the data suit the model. `table` is the scenario's [data].
namespace qparity::scenario {

// Turns one-hot targets into labels, for a classifier that gives `scores` for one example. Targets
// of any other shape stay as they are.
absl::Status TakeOneHot(const Value& table, const Shape& scores, Data& data);

// Says at once what an engine would say only at the step that meets the label.
absl::Status CheckLabels(const Value& table, int64_t classes, const Data& data);

// A note, if a layer takes for channels an axis of the input that looks like the height.
std::optional<std::string> ChannelsLastNote(const Model& model, const Shape& example);

}  // namespace qparity::scenario
