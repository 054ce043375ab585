#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>
#include <functional>

#include "absl/strings/str_replace.h"
#include "engine/model/forwarding_engine.h"
#include "harness/run.h"
#include "qparity/compare.h"
#include "qparity/gtest.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr char kScenario[] = R"(
[model]
layers = [
  { name = "fc1", op = "linear", out_features = 12 },
  { name = "relu", op = "relu" },
  { name = "fc2", op = "linear", out_features = 10 },
]
[[quantize]]
input = "paddle.moving_average_abs_max"
[data]
kind = "generated"
shape = [9]
[schedule]
steps = 30
eval_every = 5
)";

// Returns whether to report the tensor, which it may change.
using Meddling = std::function<bool(int64_t step, absl::string_view key, const View& value)>;

class MeddledEngine : public ForwardingEngine, private Tap {
 public:
  MeddledEngine(std::unique_ptr<Engine> inner, Meddling meddle, Elisions claimed)
      : ForwardingEngine(std::move(inner)),
        meddle_(std::move(meddle)),
        claimed_(std::move(claimed)) {}

  absl::Status RunStep(const Step& step, Tap* tap) override {
    step_ = step.context.step;
    tap_ = tap;
    return ForwardingEngine::RunStep(step, this);
  }

  Elisions Elided(Mode mode) const override {
    Elisions elided = ForwardingEngine::Elided(mode);
    elided.insert(claimed_.begin(), claimed_.end());
    return elided;
  }

 private:
  void Record(absl::string_view key, const View& value) override {
    if (meddle_(step_, key, value) && tap_ != nullptr) tap_->Record(key, value);
  }

  Meddling meddle_;
  Elisions claimed_;
  int64_t step_ = 0;
  Tap* tap_ = nullptr;
};

Verdict Meddled(const std::vector<int>& sides, const Meddling& meddle, const Elisions& claimed = {},
                const CompareOptions& options = {}, const std::string& scenario = kScenario) {
  Experiment experiment = Must(Experiment::Create(Must(ParseScenario(scenario, "test.toml"))));
  for (const int side : sides) {
    experiment.recipes[side].wrap_factory = [&](const EngineFactory& make) {
      return [&, make](const Graph& graph, uint64_t seed) {
        return std::make_unique<MeddledEngine>(Must(make(graph, seed)), meddle, claimed);
      };
    };
  }
  return Must(RunExperiment(experiment, options)).verdict;
}

Meddling Scaling(const std::string& scaled, int64_t from_step, float factor) {
  return [=](int64_t step, absl::string_view key, const View& value) {
    if (key == scaled && step >= from_step) {
      for (float& each : value) each *= factor;
    }
    return true;
  };
}

Meddling Hiding(const std::string& hidden) {
  return
      [=](int64_t /*step*/, absl::string_view key, const View& /*value*/) { return key != hidden; };
}

TEST(CompareTest, BlamesTheSideThatIsOffInLockstepAndFree) {
  for (const bool lockstep : {true, false}) {
    for (const int side : {kFollower, kLeader}) {
      const Verdict verdict =
          Meddled({side}, Scaling("fc2/output", 7, 1.0001F), {}, {.lockstep = lockstep});
      ASSERT_THAT(verdict, DivergesAt(7, "fc2"));
      EXPECT_EQ(verdict.first->side, verdict.sides[side]);
    }
  }
}

TEST(CompareTest, TracesASharedFaultBackToAStepThatWasNotSampled) {
  const Meddling fault = Scaling("fc2/output", 13, 1.0001F);
  const Verdict verdict = Meddled({kFollower, kLeader}, fault);
  ASSERT_THAT(verdict, DivergesAt(13, "fc2"));
  EXPECT_EQ(verdict.first->side, "both");
  EXPECT_THAT(Meddled({kFollower, kLeader}, fault, {}, {.audit_every = 0}), Agrees());
}

Meddling During(int64_t first, int64_t last, const std::string& scaled) {
  return [=](int64_t step, absl::string_view key, const View& value) {
    return step > last || Scaling(scaled, first, 1.0001F)(step, key, value);
  };
}

const std::string& LongScenario() {
  static const std::string text = absl::StrReplaceAll(kScenario, {{"steps = 30", "steps = 150"}});
  return text;
}

TEST(CompareTest, FindsASharedFaultOfOneStepInAScaleOrAQuantizer) {
  for (const char* key : {"fc2.input_quant/scale", "fc1.input_quant/state",
                          "fc2.input_quant/output", "fc2.input_quant/input.grad"}) {
    const Verdict verdict = Meddled({kFollower, kLeader}, During(13, 13, key));
    ASSERT_THAT(verdict, DivergesAt(13, LayerOf(key))) << key;
    EXPECT_EQ(verdict.first->side, "both");
  }
}

TEST(CompareTest, FindsASharedFaultInAnyOpThatLastsAsLongAsTheRunBeforeIt) {
  for (const int64_t first : {12, 33, 65}) {
    const Meddling fault = During(first, 2 * first, "fc2/output");
    EXPECT_THAT(Meddled({kFollower, kLeader}, fault, {}, {}, LongScenario()),
                DivergesAt(first, "fc2"));
  }
}

TEST(CompareTest, AFindingStandsIfTheRepeatDoesNotShowIt) {
  const std::filesystem::path out = ::testing::TempDir() + "qparity_not_repeated";
  int calls = 0;
  const Meddling once_a_side = [&](int64_t step, absl::string_view key, const View& value) {
    const bool fires = step == 16 && key == "fc2/output" && calls++ < 2;
    return !fires || Scaling("fc2/output", 0, 1.0001F)(step, key, value);
  };
  const Verdict verdict = Meddled({kFollower, kLeader}, once_a_side, {}, {.out = out});
  EXPECT_EQ(calls, 4);
  EXPECT_THAT(verdict, DivergesAt(16, "fc2"));
  EXPECT_THAT(Diff(out / "eager.h5", out / "static.h5"), DivergesAt(16, "fc2"));
  EXPECT_EQ(std::filesystem::remove_all(out), 3);
}

TEST(CompareTest, GradientsThatAreAllNanAllowNoVerdictThoughTheLossIsFinite) {
  const Meddling nan = Scaling("fc2/weight.grad", 29, NAN);
  const Verdict verdict = Meddled({kFollower, kLeader}, nan, {}, {.audit_every = 0},
                                  absl::StrReplaceAll(kScenario, {{"eval_every = 5", ""}}));
  EXPECT_EQ(verdict.outcome, Outcome::kInconclusive);
  EXPECT_THAT(verdict.reason, HasSubstr("at step 29, fc2/weight.grad is all NaN"));
}

TEST(CompareTest, AFaultThatHugeInputsMightExcuseIsNoPassAndHidesNoOther) {
  const std::string huge = absl::StrReplaceAll(
      kScenario, {{"shape = [9]", "shape = [9]\ndivide = 1e-15"}, {"steps = 30", "steps = 1"}});
  const Meddling excusable = Scaling("fc2/output", 0, 2);
  const Verdict verdict = Meddled({kFollower, kLeader}, excusable, {}, {}, huge);
  EXPECT_EQ(verdict.outcome, Outcome::kInconclusive);
  EXPECT_THAT(verdict.reason, HasSubstr("blown up: at step 0, layer fc2"));

  const Meddling and_another = [&](int64_t step, absl::string_view key, const View& value) {
    return excusable(step, key, value) && Scaling("fc2/bias", 0, 2)(step, key, value);
  };
  EXPECT_THAT(Meddled({kFollower, kLeader}, and_another, {}, {}, huge), DivergesAt(0, "fc2"));
}

TEST(CompareTest, BlamesTheFirstOpOfAFusedPairWhenASideShowsIt) {
  EXPECT_THAT(Meddled({kFollower}, Scaling("fc1/output", 2, 1.001F)), DivergesAt(2, "fc1"));
  EXPECT_THAT(Meddled({kFollower}, Scaling("relu/output", 2, 1.001F)), DivergesAt(2, "relu"));
}

TEST(CompareTest, NoBoundExcusesNan) {
  EXPECT_THAT(Meddled({kLeader}, Scaling("fc2/weight.grad", 1, NAN)), DivergesAt(1, "fc2"));
}

TEST(CompareTest, ATensorThatIsNotReportedIsAFinding) {
  const Verdict verdict = Meddled({kLeader}, Hiding("fc2/input.grad"));
  ASSERT_THAT(verdict, DivergesAt(0, "fc2"));
  EXPECT_EQ(verdict.first->kind, Finding::Kind::kMissing);
  EXPECT_EQ(verdict.first->side, "static");
}

TEST(CompareTest, AScaleOrAParameterGradientCannotBeDeclaredAway) {
  for (const char* key : {"fc2.input_quant/scale", "fc2/weight.grad"}) {
    EXPECT_THAT(Meddled({kLeader}, Hiding(key), {{key, "fusion"}}), DivergesAt(0, LayerOf(key)));
  }
}

TEST(CompareTest, GoingOnKeepsTheFirstFinding) {
  const Verdict verdict = Meddled({kLeader}, Scaling("fc2/output", 3, 2), {}, {.keep_going = true});
  EXPECT_THAT(verdict, DivergesAt(3, "fc2"));
  EXPECT_EQ(verdict.steps, 30);
}

TEST(MatchersTest, PrintTheFindingAndPassNoError) {
  const absl::StatusOr<Verdict> wrong = Meddled({kLeader}, Scaling("fc2/output", 3, 2));
  EXPECT_THAT(wrong, Not(Agrees()));
  EXPECT_THAT(wrong, Not(DivergesAt(2, "fc2")));
  EXPECT_THAT(::testing::PrintToString(wrong), HasSubstr("DIVERGE at step 3 (train), layer fc2"));

  const absl::StatusOr<RunResult> missing = RunScenario("no such file.toml");
  EXPECT_THAT(missing, Not(Agrees()));
  EXPECT_THAT(::testing::PrintToString(missing), HasSubstr("no such file.toml"));
  EXPECT_THAT(RunScenario("fixtures/scenarios/recurrent.toml", {.steps = 3}), Agrees());
}

}  // namespace
}  // namespace qparity::testing
