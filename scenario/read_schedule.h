#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "qparity/scenario.h"
#include "scenario/read_data.h"
#include "scenario/value.h"

namespace qparity::scenario {

// The scenario's [schedule].
struct Timetable {
  // Without the test stage.
  int64_t steps = 100;
  int64_t batch_size = 32;
  bool shuffle = true;
  bool drop_last = false;
  // An eval step follows this many training steps; 0 for never.
  int64_t eval_every = 0;
  // Or the eval steps by number, in rising order.
  std::vector<int64_t> eval_at;
  bool test = false;
  // Each stage shuffles in its own way.
  int64_t stage = 0;
};

// `steps` takes the place of the table's length and of its test stage.
absl::StatusOr<Timetable> ReadTimetable(const Value& table, const Data& data,
                                        std::optional<int64_t> steps);

// Every size that a batch can have.
std::vector<int64_t> BatchSizes(const Timetable& timetable, const Data& data);

std::shared_ptr<const Schedule> MakeSchedule(Timetable timetable, Data data, uint64_t seed);

}  // namespace qparity::scenario
