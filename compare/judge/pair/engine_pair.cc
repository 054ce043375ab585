#include "compare/judge/pair/engine_pair.h"

#include <algorithm>

#include "qparity/core.h"

namespace qparity {
namespace {

const Tensor* FindIn(const StepRecord* record, absl::string_view key) {
  return record == nullptr ? nullptr : record->Find(key);
}

// Lets go of `own` for `twin`, if that holds the same.
Tensor Deduplicated(Tensor own, const Tensor* twin) {
  return twin != nullptr && Identical(twin->view(), own.view()) ? twin->Share() : std::move(own);
}

class RecordingTap : public Tap {
 public:
  RecordingTap(StepRecord& record, const StepRecord* leader) : record_(record), leader_(leader) {}

  void Record(absl::string_view key, const View& value) override {
    const Tensor* led = FindIn(leader_, key);
    const bool same = led != nullptr && Identical(led->view(), value);
    record_.tensors[std::string(key)] = same ? led->Share() : Tensor(value);
    if (same || led == nullptr || led->shape() != value.shape) return;
    std::copy(led->begin(), led->end(), value.data);
    record_.tensors[AdoptedKey(key)] = led->Share();
  }

 private:
  StepRecord& record_;
  const StepRecord* leader_;
};

// `start` is the engine's state under `@before` keys, or empty to ask the engine. It is left as the
// same for the next step.
absl::StatusOr<StepRecord> RecordFrom(TensorMap& start, Engine& engine, const Step& step,
                                      const StepRecord* leader) {
  StepRecord record{step.context, std::exchange(start, {})};
  if (record.tensors.empty()) {
    for (auto& [key, value] : engine.ExportState()) {
      const std::string before = BeforeKey(key);
      record.tensors[before] = Deduplicated(std::move(value), FindIn(leader, before));
    }
  }
  for (const auto& [key, value] : step.batch) {
    record.tensors[key] = Deduplicated(value, FindIn(leader, key));
  }
  RecordingTap tap(record, leader);
  QP_RETURN_IF_ERROR(engine.RunStep(step, &tap));
  for (auto& [key, value] : engine.ExportState()) {
    std::string after = AfterKey(key);
    const Tensor* twin = leader != nullptr ? leader->Find(after) : record.Find(key);
    Tensor kept = Deduplicated(std::move(value), twin);
    start.emplace_hint(start.end(), BeforeKey(key), kept.Share());
    record.tensors[std::move(after)] = std::move(kept);
  }
  return record;
}

// The leader's end state wherever the follower's is not the same, which only a finding or an
// accepted difference leaves behind.
TensorMap StateToAdopt(const Both<StepRecord>& records) {
  TensorMap state;
  for (const auto& [key, own] : records[kFollower].tensors) {
    if (!key.ends_with(kAfterSuffix)) continue;
    const Tensor* led = records[kLeader].Find(key);
    if (led != nullptr && led->shape() == own.shape() && !Identical(led->view(), own.view())) {
      state[std::string(BaseKey(key))] = led->Share();
    }
  }
  return state;
}

}  // namespace

absl::StatusOr<StepRecord> RecordStep(Engine& engine, const Step& step, const StepRecord* leader) {
  TensorMap start;
  return RecordFrom(start, engine, step, leader);
}

absl::StatusOr<EnginePair> EnginePair::Create(const Both<Side>& sides, const Graph& graph,
                                              uint64_t seed, bool lockstep) {
  EnginePair pair;
  pair.lockstep_ = lockstep;
  for (const int side : {kFollower, kLeader}) {
    const std::string& name = pair.names_[side] = sides[side].name;
    if (name.empty() || name == "both" || sides[1 - side].name == name || !sides[side].make) {
      return BadInput("give each side a factory and a name of its own, other than \"both\"");
    }
    pair.graphs_[side] = graph;
    if (sides[side].declare) sides[side].declare(pair.graphs_[side]);
    QP_ASSIGN_OR_RETURN(pair.engines_[side], At(name, sides[side].make(pair.graphs_[side], seed)));
  }
  return pair;
}

Engine& EnginePair::engine(int side) {
  next_start_[side].clear();
  return *engines_[side];
}

absl::StatusOr<StepRecord> EnginePair::Record(int side, const Step& step,
                                              const StepRecord* leader) {
  return At(absl::StrCat(names_[side], ", step ", step.context.step),
            RecordFrom(next_start_[side], *engines_[side], step, leader));
}

absl::StatusOr<Both<StepRecord>> EnginePair::Run(const Step& step) {
  QP_ASSIGN_OR_RETURN(StepRecord leader, Lead(step));
  return Follow(step, std::move(leader));
}

absl::StatusOr<StepRecord> EnginePair::Lead(const Step& step) {
  return Record(kLeader, step, nullptr);
}

absl::StatusOr<Both<StepRecord>> EnginePair::Follow(const Step& step, StepRecord leader) {
  Both<StepRecord> records;
  QP_ASSIGN_OR_RETURN(records[kFollower], Record(kFollower, step, lockstep_ ? &leader : nullptr));
  records[kLeader] = std::move(leader);
  if (!lockstep_) return records;
  if (const TensorMap state = StateToAdopt(records); !state.empty()) {
    QP_RETURN_IF_ERROR(engine(kFollower).ImportState(state));
  }
  return records;
}

Both<ElisionsByMode> EnginePair::Elided() const {
  const auto of = [](const Engine& engine) {
    return ElisionsByMode{engine.Elided(Mode::kTrain), engine.Elided(Mode::kEval)};
  };
  return {of(*engines_[0]), of(*engines_[1])};
}

}  // namespace qparity
