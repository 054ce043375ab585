#include "harness/faulty_pass.h"

#include <algorithm>

#include "compare/judge/probe/prober.h"
#include "qparity/core.h"

namespace qparity {
namespace {

class StepRerun {
 public:
  StepRerun(const Experiment& experiment, const Rules& rules, const Finding& finding)
      : experiment_(experiment), rules_(rules), finding_(finding) {}

  // The leader runs untouched, so on its own it comes to the state that it had in the run.
  absl::Status ReachStep() {
    if (finding_.probe) return absl::OkStatus();
    QP_ASSIGN_OR_RETURN(EnginePair engines, Engines(MakeSides(experiment_.recipes)));
    for (int64_t step = 0; step < finding_.step; ++step) {
      QP_RETURN_IF_ERROR(engines.engine(kLeader).RunStep(experiment_.steps().at(step), nullptr));
    }
    state_ = engines.engine(kLeader).ExportState();
    return absl::OkStatus();
  }

  absl::StatusOr<bool> AgreesWithout(const std::vector<std::string>& passes) const {
    Both<Recipe> recipes = experiment_.recipes;
    std::vector<std::string>& disabled = recipes[kLeader].settings.disabled_passes;
    disabled.insert(disabled.end(), passes.begin(), passes.end());
    const Both<Side> sides = MakeSides(recipes);
    Verdict verdict{.sides = {sides[0].name, sides[1].name}};
    const StepContext context{finding_.step, finding_.mode, experiment_.scenario.seed};
    if (finding_.probe) {
      QP_ASSIGN_OR_RETURN(const auto prober, Prober::Create(sides, experiment_.graph, rules_));
      QP_ASSIGN_OR_RETURN(const auto found, prober->Run(context, Prober::Audit::kNever, verdict));
      return !found.has_value();
    }
    QP_ASSIGN_OR_RETURN(EnginePair engines, Engines(sides));
    for (const int side : {kFollower, kLeader}) {
      QP_RETURN_IF_ERROR(engines.engine(side).ImportState(state_));
    }
    QP_ASSIGN_OR_RETURN(Both<StepRecord> records,
                        engines.Run(experiment_.steps().at(context.step)));
    const PairJudge judge(engines.graphs(), engines.Elided(), rules_);
    const std::vector<Entry>& entries = judge.auditor(kLeader).Entries(context);
    judge.DeriveBounds(entries, records);
    return !judge.Judge(entries, records, verdict) && verdict.reason.empty();
  }

 private:
  absl::StatusOr<EnginePair> Engines(const Both<Side>& sides) const {
    return EnginePair::Create(sides, experiment_.graph, experiment_.scenario.seed,
                              /*lockstep=*/true);
  }

  const Experiment& experiment_;
  const Rules& rules_;
  const Finding& finding_;
  TensorMap state_;
};

}  // namespace

absl::StatusOr<std::string> FaultyPass(const Experiment& experiment, const Rules& rules,
                                       const Finding& finding) {
  StepRerun rerun(experiment, rules, finding);
  QP_RETURN_IF_ERROR(rerun.ReachStep());
  std::vector<std::string> passes = compiled::PassNames();
  QP_ASSIGN_OR_RETURN(const bool cured, rerun.AgreesWithout(passes));
  if (!cured) return "";
  QP_ASSIGN_OR_RETURN(const bool gone_anyway, rerun.AgreesWithout({}));
  if (gone_anyway) return "";
  // From the last, since an earlier pass can hide a later one's fault by changing what it is given.
  std::reverse(passes.begin(), passes.end());
  for (const std::string& pass : passes) {
    QP_ASSIGN_OR_RETURN(const bool agrees, rerun.AgreesWithout({pass}));
    if (agrees) return pass;
  }
  return "";
}

}  // namespace qparity
