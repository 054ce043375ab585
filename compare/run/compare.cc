#include "compare/run/compare.h"

#include <cmath>
#include <map>

#include "compare/probe/prober.h"
#include "compare/run/drift.h"
#include "compare/run/leader_ahead.h"
#include "compare/run/run_dumps.h"
#include "engine/core/status.h"
#include "engine/core/thread_pool.h"

namespace qparity {
namespace {

int64_t FirstStep(const CompareOptions& options) {
  return options.resume ? options.resume->step : 0;
}

// One pass over the steps. This thread runs the follower and judges; the leader, the probes and the
// dumps are jobs of the pool.
class Run {
 public:
  // `suspect` is an earlier pass's finding; the referee checks its layer at every step.
  Run(EnginePair engines, const Both<Side>& sides, const Steps& steps,
      const CompareOptions& options, std::optional<Finding> suspect)
      : engines_(std::move(engines)),
        tribunal_(engines_.graphs(), engines_.Elided(), options.rules, &pool_),
        steps_(steps),
        options_(options),
        suspect_(std::move(suspect)),
        verdict_{.sides = {sides[0].name, sides[1].name}, .coverage = Coverage{}},
        pool_(options.threads) {}

  void AddProbes(const Both<Side>& sides, const Graph& graph) {
    absl::StatusOr<std::unique_ptr<Prober>> prober = Prober::Create(sides, graph, options_.rules);
    if (!prober.ok()) return GiveUpProbes(prober.status());
    prober_ = *std::move(prober);
    if (prober_) coverage().probed_quantizers = prober_->quantizers();
  }

  absl::Status OpenDumps() {
    QP_ASSIGN_OR_RETURN(dumps_, RunDumps::Open(engines_, verdict_.sides,
                                               steps_.count - FirstStep(options_), options_));
    return absl::OkStatus();
  }

  absl::StatusOr<Verdict> Finish() && {
    const absl::Status ran = RunSteps();
    QP_RETURN_IF_ERROR(AwaitWrite());
    QP_RETURN_IF_ERROR(ran);
    AuditLastSteps();
    if (prober_ && !verdict_.first && options_.on_conventions) {
      options_.on_conventions(prober_->Conventions());
    }
    if (dumps_) QP_RETURN_IF_ERROR(dumps_->Close());
    verdict_.Conclude();
    return std::move(verdict_);
  }

 private:
  using SharedRecords = std::shared_ptr<const Both<StepRecord>>;
  // With the finding, if any, and the notes.
  using ProbeResult = std::future<absl::StatusOr<Verdict>>;

  Coverage& coverage() { return *verdict_.coverage; }
  const Examiner& leader() const { return tribunal_.examiner(kLeader); }

  absl::Status RunSteps() {
    LeaderAhead ahead(engines_, steps_, FirstStep(options_), pool_, options_.threads > 1);
    for (int64_t index = FirstStep(options_); index < steps_.count; ++index) {
      const bool last = index + 1 == steps_.count;
      QP_ASSIGN_OR_RETURN(LeaderAhead::Led led, ahead.Next());
      const Mode mode = led.step.context.mode;
      const bool found_before = verdict_.first.has_value();
      QP_ASSIGN_OR_RETURN(const SharedRecords records, FollowAndJudge(std::move(led), last));
      const bool found = verdict_.first && !found_before;
      const bool stops = found && !options_.keep_going;
      QP_RETURN_IF_ERROR(Write(records, found, stops));
      if (options_.on_step && !options_.on_step(*records) && !last) {
        verdict_.reason = absl::StrCat("the run was stopped after ", index + 1, " of ",
                                       steps_.count, " steps; run it to its end");
        break;
      }
      if (stops) break;
      if (!verdict_.first) unaudited_[mode] = records;
      if (audited_) unaudited_.erase(mode);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<SharedRecords> FollowAndJudge(LeaderAhead::Led led, bool last) {
    const StepContext& context = led.step.context;
    const bool first_of_mode = steps_in_[context.mode]++ == 0;
    audited_ = options_.audit_every > 0 &&
               (first_of_mode || last || context.step % options_.audit_every == 0);
    ProbeResult probe = StartProbe(context, audited_ || suspect_.has_value());
    QP_ASSIGN_OR_RETURN(Both<StepRecord> records, engines_.Follow(led.step, std::move(led.record)));
    Examine(records);
    TakeProbe(std::move(probe));
    if (last) ProbeModeNotRun(context);
    return std::make_shared<const Both<StepRecord>>(std::move(records));
  }

  void Examine(Both<StepRecord>& records) {
    const StepContext& context = records[kLeader].context;
    const std::vector<Entry>& entries = leader().Entries(context);
    verdict_.steps = context.step + 1 - FirstStep(options_);
    coverage().eval_steps = steps_in_[Mode::kEval];
    NoteLoss(records[kLeader]);
    if (!options_.lockstep && context.training()) verdict_.drift = MeasureDrift(leader(), records);

    if (auto reason = tribunal_.DeriveBounds(entries, records))
      verdict_.reason = *std::move(reason);
    if (verdict_.first) return;
    verdict_.first = tribunal_.Judge(entries, records, verdict_);
    if (verdict_.first) return;
    verdict_.near_ties += tribunal_.CountNearTies(records);
    if (audited_ || SuspectFails(records)) verdict_.first = Audit(records);
  }

  // The sides agree, so what holds for the leader holds for both.
  std::optional<Finding> Audit(const Both<StepRecord>& records) {
    const StepRecord& record = records[kLeader];
    ++coverage().audited_steps;
    std::vector<referee::Choices> by_node(leader().graph().nodes.size());
    ThreadPool::ForEach(&pool_, by_node.size(), [&](size_t node) {
      by_node[node] = leader().referee().CountChoices(record, static_cast<int>(node));
    });
    for (const referee::Choices& choices : by_node) {
      coverage().ties += choices.ties;
      coverage().clipped += choices.clipped;
    }
    return tribunal_.Audit(kLeader, leader().Entries(record.context), records, verdict_);
  }

  bool SuspectFails(const Both<StepRecord>& records) {
    if (!suspect_) return false;
    std::vector<Entry> entries = leader().Entries(records[kLeader].context);
    std::erase_if(entries, [&](const Entry& each) {
      return each.layer != suspect_->layer && BaseKey(each.key) != suspect_->tensor;
    });
    return tribunal_.Audit(kLeader, entries, records, verdict_).has_value();
  }

  // Which step is a mode's last is known only afterwards.
  void AuditLastSteps() {
    if (options_.audit_every == 0) return;
    for (const auto& each : unaudited_) {
      if (!verdict_.first) verdict_.first = Audit(*each.second);
    }
  }

  ProbeResult StartProbe(const StepContext& context, bool audit) {
    if (!prober_ || verdict_.first) return {};
    return pool_.Post(
        prober_.get(),
        [this, context, audit,
         own = Verdict{.sides = verdict_.sides}]() mutable -> absl::StatusOr<Verdict> {
          QP_ASSIGN_OR_RETURN(own.first, prober_->Run(context, audit, own));
          return std::move(own);
        });
  }

  // A finding on the step's own data comes first.
  void TakeProbe(ProbeResult pending) {
    if (!pending.valid() || verdict_.first) return;
    absl::StatusOr<Verdict> probed = pool_.Await(pending);
    if (!probed.ok()) return GiveUpProbes(probed.status());
    for (const std::string& note : probed->notes) verdict_.Note(note);
    verdict_.first = std::move(probed->first);
  }

  void ProbeModeNotRun(StepContext context) {
    context.mode = context.training() ? Mode::kEval : Mode::kTrain;
    if (steps_in_[context.mode] == 0) TakeProbe(StartProbe(context, options_.audit_every > 0));
  }

  void GiveUpProbes(const absl::Status& why) {
    prober_ = nullptr;
    coverage().probed_quantizers = 0;
    verdict_.Note(absl::StrCat("the quantizers were not probed: ", why.message()));
  }

  void NoteLoss(const StepRecord& record) {
    const Tensor* loss = record.Find(leader().graph().loss);
    if (loss == nullptr || loss->size() != 1 || std::isfinite((*loss)[0]) || blown_up_) return;
    blown_up_ = true;
    verdict_.Note(absl::StrCat("the loss is not finite at step ", record.context.step,
                               ", so later steps show little; lower the learning rate"));
  }

  absl::Status Write(const SharedRecords& records, bool found, bool stops) {
    if (!dumps_) return absl::OkStatus();
    QP_RETURN_IF_ERROR(AwaitWrite());
    // A replay needs the state that a resumed run started from.
    const bool resumes = options_.resume && (*records)[kLeader].context.step == FirstStep(options_);
    const Capture usual = options_.capture_all || resumes ? Capture::kAll : Capture::kEssentials;
    // No probe runs after a finding, so these stay as they are.
    const Both<StepRecord>* probe = found && verdict_.first->probe ? &prober_->records() : nullptr;
    written_ = pool_.Post(&dumps_, [=, this] {
      return dumps_->Write(tribunal_, *records, found ? Capture::kEvidence : usual, probe, stops);
    });
    return options_.threads > 1 ? absl::OkStatus() : AwaitWrite();
  }

  absl::Status AwaitWrite() { return written_.valid() ? pool_.Await(written_) : absl::OkStatus(); }

  EnginePair engines_;
  const Tribunal tribunal_;
  const Steps& steps_;
  const CompareOptions& options_;
  const std::optional<Finding> suspect_;
  Verdict verdict_;
  std::unique_ptr<Prober> prober_;
  std::optional<RunDumps> dumps_;
  std::future<absl::Status> written_;
  std::map<Mode, int64_t> steps_in_;
  // The latest step of each mode, if the referee has not seen it.
  std::map<Mode, SharedRecords> unaudited_;
  bool audited_ = false;
  bool blown_up_ = false;
  // Last, so that its jobs end before what they use goes away.
  ThreadPool pool_;
};

absl::StatusOr<Verdict> RunOnce(const Graph& graph, const Both<Side>& sides, const Steps& steps,
                                const CompareOptions& options, std::optional<Finding> suspect) {
  QP_ASSIGN_OR_RETURN(EnginePair engines,
                      EnginePair::Create(sides, graph, steps.at(0).context.seed, options.lockstep));
  for (const int side : {kFollower, kLeader}) {
    if (!options.resume) break;
    const TensorMap& state = options.resume->state[options.lockstep ? kLeader : side];
    QP_RETURN_IF_ERROR(engines.engine(side).ImportState(state));
  }
  Run run(std::move(engines), sides, steps, options, std::move(suspect));
  if (options.probes) run.AddProbes(sides, graph);
  if (!options.out.empty()) QP_RETURN_IF_ERROR(run.OpenDumps());
  return std::move(run).Finish();
}

}  // namespace

absl::StatusOr<Verdict> Compare(const Graph& graph, const Both<Side>& sides, const Steps& steps,
                                const CompareOptions& options) {
  if (steps.count < 1 || !steps.at)
    return BadInput("there is nothing to compare; run 1 step or more");
  if (FirstStep(options) < 0 || FirstStep(options) >= steps.count) {
    return BadInput("the run is to go on with step ", FirstStep(options), " but ends with step ",
                    steps.count - 1, "; ask for more steps, counting those that have run");
  }
  QP_ASSIGN_OR_RETURN(Verdict verdict, RunOnce(graph, sides, steps, options, std::nullopt));
  const bool sampled = verdict.first && verdict.first->kind == Finding::Kind::kAudit &&
                       verdict.first->step > 0 && options.audit_every > 1;
  // The referee saw only some steps, so the fault may be older than the step that showed it.
  return sampled ? RunOnce(graph, sides, steps, options, verdict.first) : verdict;
}

}  // namespace qparity
