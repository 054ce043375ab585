#include "scenario/read_schedule.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <utility>

#include "qparity/core.h"

namespace qparity::scenario {
namespace {

constexpr int64_t kMostSteps = 1'000'000'000;

int64_t BatchCount(int64_t examples, int64_t batch_size) {
  return (examples + batch_size - 1) / batch_size;
}

int64_t BatchesPerEpoch(const Timetable& timetable, const Data& data) {
  return timetable.drop_last ? data.train.count / timetable.batch_size
                             : BatchCount(data.train.count, timetable.batch_size);
}

// How many steps it takes to train on this many batches.
int64_t StepsFor(int64_t batches, const Timetable& timetable) {
  int64_t steps = batches;
  if (timetable.eval_every > 0) steps += (batches - 1) / timetable.eval_every;
  for (const int64_t eval : timetable.eval_at) steps += eval < steps ? 1 : 0;
  return steps;
}

// A permutation of [0, count) that needs no table, so that any step can be made on its own: a
// Feistel network over the next power of 4, repeated until the result is in range.
int64_t Shuffled(int64_t index, int64_t count, const RandomStream& stream) {
  constexpr int64_t kRounds = 8;
  const int half = (static_cast<int>(std::bit_width(static_cast<uint64_t>(count))) + 1) / 2;
  const int64_t side = int64_t{1} << half;
  do {
    int64_t left = index / side;
    int64_t right = index % side;
    for (int64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ stream.Below(round * side + right, side));
    }
    index = left * side + right;
  } while (index >= count);
  return index;
}

class DataSchedule : public Schedule {
 public:
  DataSchedule(Timetable timetable, Data data, uint64_t seed)
      : timetable_(std::move(timetable)), data_(std::move(data)), seed_(seed) {}

  int64_t steps() const override {
    return test_begin() +
           (timetable_.test ? BatchCount(data_.test.count, timetable_.batch_size) : 0);
  }
  int64_t test_begin() const override { return timetable_.steps; }

  Step At(int64_t step) const override {
    if (timetable_.test && step >= test_begin()) return EvalStep(step, step - test_begin());
    const int64_t evals = EvalsBefore(step);
    return EvalsBefore(step + 1) > evals ? EvalStep(step, evals) : TrainStep(step, step - evals);
  }

 private:
  int64_t EvalsBefore(int64_t step) const {
    if (timetable_.eval_every > 0) return step / (timetable_.eval_every + 1);
    const std::vector<int64_t>& listed = timetable_.eval_at;
    return std::lower_bound(listed.begin(), listed.end(), step) - listed.begin();
  }

  Step TrainStep(int64_t step, int64_t batch) const {
    const int64_t per_epoch = BatchesPerEpoch(timetable_, data_);
    std::vector<int64_t> rows = Rows(data_.train, batch % per_epoch);
    if (timetable_.shuffle) {
      std::string name = "data/order";
      if (timetable_.stage > 0) absl::StrAppend(&name, timetable_.stage);
      const RandomStream stream(seed_, name, batch / per_epoch);
      for (int64_t& row : rows) row = Shuffled(row, data_.train.count, stream);
    }
    return StepOn(data_.train, rows, {step, Mode::kTrain, seed_});
  }

  Step EvalStep(int64_t step, int64_t batch) const {
    const Examples& examples = data_.test.count > 0 ? data_.test : data_.train;
    const int64_t batches = BatchCount(examples.count, timetable_.batch_size);
    return StepOn(examples, Rows(examples, batch % batches), {step, Mode::kEval, seed_});
  }

  std::vector<int64_t> Rows(const Examples& examples, int64_t batch) const {
    const int64_t first = batch * timetable_.batch_size;
    std::vector<int64_t> rows(std::min(timetable_.batch_size, examples.count - first));
    std::iota(rows.begin(), rows.end(), first);
    return rows;
  }

  static Step StepOn(const Examples& examples, const std::vector<int64_t>& rows,
                     const StepContext& context) {
    Step step{.context = context};
    step.batch[InputKey("input")] = examples.input.Gather(rows);
    step.batch[InputKey("target")] = examples.target.Gather(rows);
    return step;
  }

  Timetable timetable_;
  Data data_;
  uint64_t seed_;
};

absl::Status NotBoth(const Value& table, const char* one, const char* other) {
  if (table.Find(one) == nullptr || table.Find(other) == nullptr) return absl::OkStatus();
  return table.Find(other)->Error(one, " and ", other, " are both set; keep one");
}

}  // namespace

absl::StatusOr<Timetable> ReadTimetable(const Value& table, const Data& data,
                                        std::optional<int64_t> steps) {
  QP_RETURN_IF_ERROR(table.CheckKeys(
      {"steps", "epochs", "batch_size", "shuffle", "drop_last", "eval_every", "eval_at", "test"}));
  QP_RETURN_IF_ERROR(NotBoth(table, "steps", "epochs"));
  QP_RETURN_IF_ERROR(NotBoth(table, "eval_every", "eval_at"));
  Timetable timetable;
  QP_RETURN_IF_ERROR(table.Read("steps", timetable.steps, 1, kMostSteps));
  QP_RETURN_IF_ERROR(table.Read("batch_size", timetable.batch_size, 1, kMaxElements));
  QP_RETURN_IF_ERROR(table.Read("shuffle", timetable.shuffle));
  QP_RETURN_IF_ERROR(table.Read("drop_last", timetable.drop_last));
  QP_RETURN_IF_ERROR(table.Read("eval_every", timetable.eval_every, 0, kMostSteps));
  QP_RETURN_IF_ERROR(table.Read("eval_at", timetable.eval_at, 0));
  QP_RETURN_IF_ERROR(table.Read("test", timetable.test));
  const std::set<int64_t> evals(timetable.eval_at.begin(), timetable.eval_at.end());
  timetable.eval_at.assign(evals.begin(), evals.end());

  const int64_t per_epoch = BatchesPerEpoch(timetable, data);
  if (per_epoch == 0) {
    return table.Find("drop_last")
        ->Error("drop_last leaves no batch of ", timetable.batch_size, "; set batch_size to ",
                data.train.count, " or less");
  }
  int64_t epochs = 0;
  QP_RETURN_IF_ERROR(table.Read("epochs", epochs, 1, kMostSteps / per_epoch));
  if (epochs > 0) timetable.steps = StepsFor(epochs * per_epoch, timetable);
  if (timetable.test && data.test.count == 0) {
    return table.Find("test")->Error(
        "a test stage needs test data; under [data], add test_input ",
        "and test_target, or test_examples for generated data or text");
  }
  if (steps) {
    if (*steps < 0 || *steps > kMostSteps) return BadInput("--steps must be 0 to ", kMostSteps);
    timetable.steps = *steps;
    timetable.test = false;
  }
  return timetable;
}

std::vector<int64_t> BatchSizes(const Timetable& timetable, const Data& data) {
  const int64_t full = timetable.batch_size;
  std::set<int64_t> sizes = {std::min(full, data.train.count)};
  if (!timetable.drop_last) sizes.insert(data.train.count % full);
  if (timetable.test || timetable.eval_every > 0 || !timetable.eval_at.empty()) {
    const int64_t count = data.test.count > 0 ? data.test.count : data.train.count;
    sizes.insert({std::min(full, count), count % full});
  }
  sizes.erase(0);
  return {sizes.rbegin(), sizes.rend()};
}

std::shared_ptr<const Schedule> MakeSchedule(Timetable timetable, Data data, uint64_t seed) {
  return std::make_shared<const DataSchedule>(std::move(timetable), std::move(data), seed);
}

}  // namespace qparity::scenario
