#include "compare/tools/debug/rerun.h"

#include <algorithm>

#include "engine/model/forwarding_engine.h"
#include "qparity/core.h"

namespace qparity::debug {
namespace {

constexpr int64_t kFirstCheckpointEvery = 16;
constexpr size_t kMostCheckpoints = 64;

void Overwrite(const ValueChange& change, const View& value) {
  const int64_t size = value.size();
  for (const auto& [index, number] : change.elements) {
    if (index < size) value[index] = number;
  }
}

absl::Status OverwriteState(const ValueChange& change, Engine& engine) {
  TensorMap state = engine.ExportState();
  const auto variable = state.find(BaseKey(change.key));
  if (variable != state.end()) Overwrite(change, variable->second.view());
  return engine.ImportState(state);
}

// Overwrites tensors as they are made, before the comparison sees them.
class ChangedEngine : public ForwardingEngine, private Tap {
 public:
  ChangedEngine(std::unique_ptr<Engine> engine, std::vector<ValueChange> changes)
      : ForwardingEngine(std::move(engine)), changes_(std::move(changes)) {}

  absl::Status RunStep(const Step& step, Tap* tap) override {
    step_ = step.context.step;
    tap_ = tap;
    QP_RETURN_IF_ERROR(ForwardingEngine::RunStep(step, this));
    for (const ValueChange& change : changes_) {
      if (change.step != step_ || !change.key.ends_with(kAfterSuffix)) continue;
      QP_RETURN_IF_ERROR(OverwriteState(change, *this));
    }
    return absl::OkStatus();
  }

 private:
  void Record(absl::string_view key, const View& value) override {
    for (const ValueChange& change : changes_) {
      if (change.step == step_ && change.key == key) Overwrite(change, value);
    }
    if (tap_ != nullptr) tap_->Record(key, value);
  }

  std::vector<ValueChange> changes_;
  int64_t step_ = 0;
  Tap* tap_ = nullptr;
};

EngineFactory WithChanges(EngineFactory make, std::vector<ValueChange> changes, int side) {
  std::erase_if(changes, [&](const ValueChange& change) { return !change.sides[side]; });
  return [make = std::move(make), changes = std::move(changes)](
             const Graph& graph, uint64_t seed) -> absl::StatusOr<std::unique_ptr<Engine>> {
    QP_ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine, make(graph, seed));
    return std::make_unique<ChangedEngine>(std::move(engine), changes);
  };
}

}  // namespace

std::optional<Settings> AttributesOf(const Graph& graph, absl::string_view layer) {
  if (const Node* node = graph.FindNode(layer)) return OpSettings(node->op);
  if (layer == kOptimizerLayer) return OptimizerSettings(graph.optimizer);
  return std::nullopt;
}

absl::Status AttributeChange::Apply(Graph& graph) const {
  const std::optional<Settings> old = AttributesOf(graph, layer);
  if (!old) return absl::OkStatus();
  Settings settings = *old;
  settings[name] = value;
  Node* node = graph.FindNode(layer);
  if (node == nullptr) {
    QP_ASSIGN_OR_RETURN(graph.optimizer, MakeOptimizer(OptimizerType(graph.optimizer), settings));
    return absl::OkStatus();
  }
  QP_ASSIGN_OR_RETURN(Op op, MakeOp(OpType(node->op), settings));
  if (OpSettings(op) != *old) node->op = std::move(op);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Rerun>> Rerun::Create(Plan plan) {
  for (const int side : {kFollower, kLeader}) {
    plan.sides[side].make = WithChanges(std::move(plan.sides[side].make), plan.changes, side);
  }
  QP_ASSIGN_OR_RETURN(EnginePair engines,
                      EnginePair::Create(plan.sides, plan.graph, plan.seed, plan.lockstep));
  return std::unique_ptr<Rerun>(new Rerun(std::move(plan), std::move(engines)));
}

Rerun::Rerun(Plan plan, EnginePair engines)
    : plan_(std::move(plan)),
      engines_(std::move(engines)),
      checkpoint_every_(kFirstCheckpointEvery) {
  for (const int side : {kFollower, kLeader}) {
    TensorMap& state = checkpoints_[plan_.first_step][side] = std::move(plan_.state[side]);
    if (state.empty()) state = engines_.engine(side).ExportState();
  }
}

absl::StatusOr<Both<StepRecord>> Rerun::At(int64_t step) {
  absl::StatusOr<Both<StepRecord>> records = [&]() -> absl::StatusOr<Both<StepRecord>> {
    QP_RETURN_IF_ERROR(Seek(step));
    QP_ASSIGN_OR_RETURN(const Step prepared, Prepare());
    return engines_.Run(prepared);
  }();
  next_ = records.ok() ? std::optional(step + 1) : std::nullopt;
  return records;
}

absl::Status Rerun::Seek(int64_t step) {
  const auto nearest = std::prev(checkpoints_.upper_bound(step));
  if (!next_ || *next_ > step || *next_ < nearest->first) {
    for (const int side : {kFollower, kLeader}) {
      QP_RETURN_IF_ERROR(engines_.engine(side).ImportState(nearest->second[side]));
    }
    next_ = nearest->first;
  }
  for (; *next_ < step; ++*next_) {
    if (interrupted) return absl::CancelledError("interrupted");
    QP_ASSIGN_OR_RETURN(const Step prepared, Prepare());
    Engine& follower = engines_.engine(kFollower);
    QP_RETURN_IF_ERROR(engines_.engine(kLeader).RunStep(prepared, nullptr));
    // In lockstep the follower only ever has the leader's state, so it need not run.
    QP_RETURN_IF_ERROR(plan_.lockstep ? follower.ImportState(engines_.engine(kLeader).ExportState())
                                      : follower.RunStep(prepared, nullptr));
  }
  return absl::OkStatus();
}

absl::StatusOr<Step> Rerun::Prepare() {
  if (*next_ % checkpoint_every_ == 0 && !checkpoints_.contains(*next_)) {
    checkpoints_[*next_] = {engines_.engine(0).ExportState(), engines_.engine(1).ExportState()};
  }
  if (checkpoints_.size() > kMostCheckpoints) {
    checkpoint_every_ *= 2;
    std::erase_if(checkpoints_, [&](const auto& each) {
      return each.first != plan_.first_step && each.first % checkpoint_every_ != 0;
    });
  }
  QP_ASSIGN_OR_RETURN(Step step, plan_.batch(*next_));
  for (const ValueChange& change : plan_.changes) {
    if (change.step != *next_) continue;
    if (step.batch.contains(change.key)) Overwrite(change, step.batch[change.key].view());
    for (const int side : {kFollower, kLeader}) {
      if (!change.sides[side] || !change.key.ends_with(kBeforeSuffix)) continue;
      QP_RETURN_IF_ERROR(OverwriteState(change, engines_.engine(side)));
    }
  }
  return step;
}

}  // namespace qparity::debug
