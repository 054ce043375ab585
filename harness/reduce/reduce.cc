#include "harness/reduce/reduce.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "engine/core/text.h"
#include "harness/reduce/edits.h"
#include "harness/reduce/starts.h"
#include "harness/run.h"
#include "qparity/compare.h"
#include "qparity/core.h"

namespace qparity {
namespace reduce {
namespace {

// A finding on the data stays on the data: a probe's would leave the case's values no part to play.
bool Same(const Finding& found, const Finding& wanted) {
  return found.layer == wanted.layer && found.tensor == wanted.tensor &&
         found.phase == wanted.phase && found.side == wanted.side && found.cause == wanted.cause &&
         (wanted.probe || !found.probe);
}

// As `qparity run` would, so that what was tried is what is written.
absl::StatusOr<Verdict> RunText(const std::string& text, std::vector<TensorMap>* outputs) {
  QP_ASSIGN_OR_RETURN(Scenario scenario, ParseScenario(text, "the reduced scenario"));
  QP_ASSIGN_OR_RETURN(const Experiment experiment, Experiment::Create(std::move(scenario)));
  CompareOptions options;
  if (outputs != nullptr) {
    options.on_step = [&](const Both<StepRecord>& records) {
      outputs->resize(records[kFollower].context.step);
      TensorMap& kept = outputs->emplace_back();
      for (const Node& node : experiment.graph.nodes) {
        const Tensor* output = records[kFollower].Used(node.output());
        if (output != nullptr) kept[node.output()] = *output;
      }
      return true;
    };
  }
  QP_ASSIGN_OR_RETURN(RunResult result, RunExperiment(experiment, options));
  return std::move(result.verdict);
}

// Or the case would go on failing after the fault was fixed.
bool AgreesWithoutFault(Case fixed) {
  if (fixed.fault.empty()) return true;
  fixed.fault.clear();
  const absl::StatusOr<Verdict> verdict = RunText(CaseText(fixed), nullptr);
  return verdict.ok() && verdict->outcome == Outcome::kAgree;
}

class Search {
 public:
  Search(Finding wanted, std::function<void(const Size&)> on_smaller)
      : wanted_(std::move(wanted)), on_smaller_(std::move(on_smaller)) {}

  // Takes the case if it is smaller than the best so far, and gives the finding.
  bool Try(Case trial, Keep keep = Keep::kFirst) {
    if (!Fit(trial, keep).ok()) return false;
    const absl::StatusOr<Size> size = SizeOf(trial);
    if (!size.ok() || (started() && *size > result_.after)) return false;
    std::string text = CaseText(trial);
    if (started() && *size == result_.after && text.size() >= result_.scenario.size()) return false;
    if (!tried_.insert(std::hash<std::string>()(text)).second) return false;

    ++result_.trials;
    std::vector<TensorMap> outputs;
    absl::StatusOr<Verdict> verdict = RunText(text, &outputs);
    if (!verdict.ok() || !verdict->first || !Same(*verdict->first, wanted_)) return false;
    if (started() && !AgreesWithoutFault(trial)) return false;
    // Steps after the finding never ran.
    outputs.resize(trial.steps.size());
    best_ = {std::move(trial), wanted_.layer, std::move(outputs)};
    result_.scenario = std::move(text);
    result_.verdict = *std::move(verdict);
    result_.after = *size;
    if (on_smaller_) on_smaller_(*size);
    return true;
  }

  bool started() const { return !result_.scenario.empty(); }

  Reduction Finish() && {
    for (bool smaller = true; smaller;) {
      smaller = false;
      for (const EditKind kind : EditKinds()) {
        while (TryEach(kind(best_))) smaller = true;
      }
    }
    return std::move(result_);
  }

 private:
  // Up to the first that is taken, which leaves the others out of date.
  bool TryEach(const std::vector<Edit>& edits) {
    for (const Edit& edit : edits) {
      Case trial = best_.found_in;
      edit.apply(trial);
      if (Try(std::move(trial), edit.keep)) return true;
    }
    return false;
  }

  const Finding wanted_;
  const std::function<void(const Size&)> on_smaller_;
  FailingCase best_;
  Reduction result_;
  std::set<size_t> tried_;
};

absl::Status Lacking(const RunFolder& run, absl::string_view what) {
  return absl::FailedPreconditionError(absl::StrCat(run.path.string(), ": ", what));
}

// Each line ends in a full stop, so that no name can end one in a backslash.
std::string Comment(const Verdict& verdict, absl::string_view opener) {
  const Finding& finding = *verdict.first;
  std::string text = absl::StrCat(opener, kReductionMark, ".\n", opener, Headline(verdict), ", in ",
                                  Printable(finding.tensor), ".\n");
  if (!finding.side.empty()) absl::StrAppend(&text, opener, "Wrong side: ", finding.side, ".\n");
  if (!finding.cause.empty()) absl::StrAppend(&text, opener, "Cause: ", finding.cause, ".\n");
  return text;
}

// "is-test-ignored" gives "IsTestIgnored".
std::string TestName(const std::string& stem) {
  std::string name;
  bool starts_word = true;
  for (const char letter : stem) {
    const bool fits = absl::ascii_isalnum(letter);
    if (fits) name += starts_word ? absl::ascii_toupper(letter) : letter;
    starts_word = !fits;
  }
  return name + "Agrees";
}

}  // namespace
}  // namespace reduce

absl::StatusOr<Reduction> Reduce(const RunFolder& run,
                                 const std::function<void(const reduce::Size&)>& on_smaller) {
  using reduce::Lacking;
  if (run.verdict.outcome == Outcome::kAgree) {
    return BadInput(run.path.string(), ": the sides agree, so there is nothing to reduce");
  }
  if (!run.verdict.first) {
    return Lacking(run, "there is no finding to reduce, as " + run.verdict.reason);
  }
  if (run.StoredFinding() == nullptr) {
    return Lacking(
        run, absl::StrCat("the finding is between ", run.verdict.sides[0], " and ",
                          run.verdict.sides[1], "; only one between the engines can be reduced"));
  }
  if (!run.OneRun() || !run.dumps[kLeader].reader->properties().contains("scenario")) {
    return Lacking(run,
                   "these dumps are not of one scenario's run, so there is no model to shrink; "
                   "give a folder that `qparity run` wrote");
  }
  absl::StatusOr<std::vector<reduce::Case>> starts = reduce::FromStoredStep(run);
  if (!starts.ok()) return Lacking(run, starts.status().message());
  reduce::Case whole = starts->front();
  QP_RETURN_IF_ERROR(Fit(whole, reduce::Keep::kFirst));
  whole.steps.resize(run.verdict.steps, Step{});
  QP_ASSIGN_OR_RETURN(const reduce::Size before, SizeOf(whole));

  reduce::Search search(*run.verdict.first, on_smaller);
  for (reduce::Case& start : *starts) {
    if (search.Try(std::move(start))) break;
  }
  if (!search.started()) {
    absl::StatusOr<reduce::Case> history = reduce::FromFirstStep(run);
    if (!history.ok()) {
      return Lacking(run, absl::StrCat("the step that diverged does not give the finding alone, "
                                       "and the steps before it cannot be had: ",
                                       history.status().message()));
    }
    if (!search.Try(*std::move(history))) {
      return Lacking(run,
                     "this build does not give the finding again in lockstep; if the fault is not "
                     "fixed yet, reduce where the run was made");
    }
  }
  Reduction reduction = std::move(search).Finish();
  reduction.before = before;
  reduction.scenario.insert(0, reduce::Comment(reduction.verdict, "# ") + "\n");
  return reduction;
}

std::string RegressionTest(const Reduction& reduction, const std::filesystem::path& path) {
  return absl::StrCat(reduce::Comment(reduction.verdict, "// "),
                      "\n#include <qparity/gtest.h>\n\nnamespace qparity {\n\n", "TEST(Reduced, ",
                      reduce::TestName(path.stem().string()),
                      ") {\n  // A relative path starts from the folder that the test runs in.\n",
                      "  EXPECT_THAT(RunScenario(\"", absl::CEscape(path.string()),
                      "\"), Agrees());\n}\n\n}  // namespace qparity\n");
}

}  // namespace qparity
