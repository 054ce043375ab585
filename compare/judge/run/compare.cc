#include <bit>
#include <map>

#include "compare/judge/diagnosis/diagnosis.h"
#include "compare/judge/formats/traits.h"
#include "compare/judge/probe/prober.h"
#include "compare/judge/run/drift.h"
#include "compare/judge/run/leader_ahead.h"
#include "compare/judge/run/out_folder.h"
#include "compare/judge/run/run_dumps.h"
#include "compare/oracles/quantizers/low_bit.h"
#include "engine/core/thread_pool.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity {
namespace {

int64_t FirstStep(const CompareOptions& options) {
  return options.resume ? options.resume->step : 0;
}

// Quantizers, schedules and warm-ups tend to switch early, so the gaps start small and double.
bool IsSampled(int64_t step, int64_t every) {
  constexpr int64_t kFirstGap = 16;
  return step % every == 0 ||
         (step >= kFirstGap && step < every && std::has_single_bit(static_cast<uint64_t>(step)));
}

QuantizerUse UseOf(const Node& quantizer, const referee::Choices& choices) {
  const QuantizerSpec spec = std::get<ops::Quantize>(quantizer.op).quantizer->spec();
  return {quantizer.name, referee::LowBitFormatOf(spec) ? formats::FormatText(spec.settings) : "",
          choices.rounded, choices.clipped, choices.flushed};
}

// One pass over the steps. This thread runs the follower and judges; the leader, the probes and the
// dumps are jobs of the pool.
class Run {
 public:
  // `suspect` is an earlier pass's finding; the referee checks its layer at every step.
  Run(EnginePair engines, const Both<Side>& sides, const Steps& steps,
      const CompareOptions& options, std::optional<Finding> suspect)
      : engines_(std::move(engines)),
        judge_(engines_.graphs(), engines_.Elided(), options.rules, &pool_),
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
    if (verdict_.first) {
      verdict_.steps_after = FirstStep(options_) + verdict_.steps - 1 - verdict_.first->step;
    }
    verdict_.Conclude();
    DumpProperties last;
    if (options_.before_close) options_.before_close(verdict_, last);
    if (dumps_) QP_RETURN_IF_ERROR(dumps_->Close(verdict_, std::move(last)));
    return std::move(verdict_);
  }

 private:
  using SharedRecords = std::shared_ptr<const Both<StepRecord>>;
  // With the finding, if any, and the notes.
  using ProbeResult = std::future<absl::StatusOr<Verdict>>;

  Coverage& coverage() { return *verdict_.coverage; }
  const Auditor& leader() const { return judge_.auditor(kLeader); }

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
      if (options_.on_agreed && !verdict_.first && verdict_.reason.empty()) {
        options_.on_agreed(*records);
      }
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
               (first_of_mode || last || IsSampled(context.step, options_.audit_every));
    ProbeResult probe = StartProbe(context, audited_ || suspect_.has_value());
    QP_ASSIGN_OR_RETURN(Both<StepRecord> records, engines_.Follow(led.step, std::move(led.record)));
    CheckStep(records);
    TakeProbe(std::move(probe));
    if (last) ProbeModeNotRun(context);
    return std::make_shared<const Both<StepRecord>>(std::move(records));
  }

  void CheckStep(Both<StepRecord>& records) {
    const StepContext& context = records[kLeader].context;
    const std::vector<Entry>& entries = leader().Entries(context);
    verdict_.steps = context.step + 1 - FirstStep(options_);
    coverage().eval_steps = steps_in_[Mode::kEval];
    if (!options_.lockstep && context.training()) verdict_.drift = MeasureDrift(leader(), records);

    if (auto reason = judge_.DeriveBounds(entries, records)) verdict_.reason = *std::move(reason);
    if (verdict_.first) return;
    verdict_.first = judge_.Judge(entries, records, verdict_);
    if (verdict_.first) return;
    verdict_.near_ties += judge_.CountNearTies(records);
    if (audited_ || StateFails(records) || SuspectFails(records)) verdict_.first = Audit(records);
    if (!verdict_.first) judge_.RequireNumbers(records[kLeader], verdict_);
  }

  // The sides agree, so what holds for the leader holds for both.
  std::optional<Finding> Audit(const Both<StepRecord>& records) {
    const StepRecord& record = records[kLeader];
    ++coverage().audited_steps;
    std::vector<referee::Choices> by_node(leader().graph().nodes.size());
    ThreadPool::ForEach(&pool_, by_node.size(), [&](size_t node) {
      by_node[node] = leader().referee().CountChoices(record, static_cast<int>(node));
    });
    for (size_t node = 0; node < by_node.size(); ++node) {
      const referee::Choices& choices = by_node[node];
      if (choices.rounded > 0) verdict_.Count(UseOf(leader().graph().nodes[node], choices));
      coverage().ties += choices.ties;
      coverage().clipped += choices.clipped;
    }
    return judge_.Audit(kLeader, leader().Entries(record.context), records, verdict_);
  }

  bool StateFails(const Both<StepRecord>& records) {
    if (options_.audit_every == 0) return false;
    const std::vector<Entry> entries = leader().StateInDoubt(records[kLeader], &pool_);
    return judge_.Audit(kLeader, entries, records, verdict_).has_value();
  }

  bool SuspectFails(const Both<StepRecord>& records) {
    if (!suspect_) return false;
    std::vector<Entry> entries = leader().Entries(records[kLeader].context);
    std::erase_if(entries, [&](const Entry& each) {
      return each.layer != suspect_->layer && BaseKey(each.key) != suspect_->tensor;
    });
    return judge_.Audit(kLeader, entries, records, verdict_).has_value();
  }

  // Which step is a mode's last is known only afterwards.
  void AuditLastSteps() {
    if (options_.audit_every == 0) return;
    for (const auto& each : unaudited_) {
      if (!verdict_.first) verdict_.first = Audit(*each.second);
    }
  }

  ProbeResult StartProbe(const StepContext& context, bool renew) {
    if (!prober_ || verdict_.first) return {};
    Prober::Audit audit = renew ? Prober::Audit::kOnNewInputs : Prober::Audit::kIfChanged;
    if (options_.audit_every == 0) audit = Prober::Audit::kNever;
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
    if (!pending.valid() || (verdict_.first && verdict_.first->fitting_causes.size() < 2)) return;
    absl::StatusOr<Verdict> probed = pool_.Await(pending);
    if (verdict_.first) {
      // Built inputs tell apart the hypotheses that the data cannot.
      if (probed.ok() && probed->first) SettleCause(*probed->first, *verdict_.first);
      return;
    }
    if (!probed.ok()) return GiveUpProbes(probed.status());
    for (const std::string& note : probed->notes) verdict_.Note(note);
    verdict_.AddRuleUses(*probed);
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

  absl::Status Write(const SharedRecords& records, bool found, bool stops) {
    if (!dumps_) return absl::OkStatus();
    QP_RETURN_IF_ERROR(AwaitWrite());
    // A replay needs the state that a resumed run started from.
    const bool resumes = options_.resume && (*records)[kLeader].context.step == FirstStep(options_);
    const Capture usual = options_.capture_all || resumes ? Capture::kAll : Capture::kEssentials;
    // No probe runs after a finding, so these stay as they are.
    const Both<StepRecord>* probe = found && verdict_.first->probe ? &prober_->records() : nullptr;
    written_ = pool_.Post(&dumps_, [=, this] {
      return dumps_->Write(judge_, *records, found ? Capture::kEvidence : usual, probe, stops);
    });
    return options_.threads > 1 ? absl::OkStatus() : AwaitWrite();
  }

  absl::Status AwaitWrite() { return written_.valid() ? pool_.Await(written_) : absl::OkStatus(); }

  EnginePair engines_;
  const PairJudge judge_;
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

// Every step has shown the referee its scales and states, but only some steps the other tensors.
bool MayBeOlder(const Finding& finding, const CompareOptions& options) {
  const bool state = finding.phase == Phase::kObserve || finding.phase == Phase::kEnd;
  return finding.kind == Finding::Kind::kAudit && finding.step > FirstStep(options) &&
         options.audit_every > 1 && (finding.probe || !state);
}

// Runs again up to the finding, with its layer checked at every step. A fault need not come again,
// so the first verdict and its dumps stand unless this run has a finding too.
absl::StatusOr<Verdict> TraceBack(const Graph& graph, const Both<Side>& sides, const Steps& steps,
                                  const CompareOptions& options, Verdict first) {
  const int64_t shown_at = first.first->step;
  CompareOptions again = options;
  if (!options.out.empty()) again.out /= kRepeatFolder;
  again.on_conventions = nullptr;
  int64_t agreed = -1;
  again.on_agreed = [&](const Both<StepRecord>& records) {
    agreed = records[kLeader].context.step;
  };
  again.on_step = [&](const Both<StepRecord>& records) {
    return (!options.on_step || options.on_step(records)) && agreed < shown_at;
  };
  again.before_close = [&](Verdict& verdict, DumpProperties& last) {
    if (verdict.first && options.before_close) options.before_close(verdict, last);
  };
  absl::StatusOr<Verdict> repeated = RunOnce(graph, sides, steps, again, first.first);
  const bool found = repeated.ok() && repeated->first && repeated->first->step <= shown_at;
  if (!options.out.empty()) {
    QP_RETURN_IF_ERROR(SettleRepeat(options.out, first.sides, /*keep=*/found));
  }
  if (found) return repeated;
  first.Note(repeated.ok()
                 ? "a second run did not get to the same fault, which may be older than this step"
                 : absl::StrCat("the fault may be older than this step, and a second run failed: ",
                                repeated.status().message()));
  return first;
}

}  // namespace

absl::Status CheckStepsLeft(int64_t next, int64_t count) {
  if (next >= 0 && next < count) return absl::OkStatus();
  return BadInput("the run is to go on with step ", next, " but ends with step ", count - 1,
                  "; ask for more steps, counting those that have run");
}

absl::StatusOr<Verdict> Compare(const Graph& graph, const Both<Side>& sides, const Steps& steps,
                                const CompareOptions& options) {
  if (steps.count < 1 || !steps.at)
    return BadInput("there is nothing to compare; run 1 step or more");
  QP_RETURN_IF_ERROR(CheckStepsLeft(FirstStep(options), steps.count));
  QP_ASSIGN_OR_RETURN(Verdict verdict, RunOnce(graph, sides, steps, options, std::nullopt));
  if (!verdict.first || !MayBeOlder(*verdict.first, options)) return verdict;
  return TraceBack(graph, sides, steps, options, std::move(verdict));
}

}  // namespace qparity
