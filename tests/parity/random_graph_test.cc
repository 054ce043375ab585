// For a longer search: RC_PARAMS="seed=7 max_success=5000 max_size=30" parity_test

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>

#include "absl/strings/match.h"
#include "qparity/compare.h"
#include "qparity/static.h"
#include "tests/parity/engines.h"
#include "tests/parity/random_net.h"
#include "tests/support/status.h"

namespace qparity::testing {
namespace {

// All passes, none, and all but each one.
std::vector<std::vector<std::string>> PassesToDisable() {
  std::vector<std::vector<std::string>> choices = {{}, {"all"}};
  for (const std::string& pass : compiled::PassNames()) choices.push_back({pass});
  return choices;
}

// Empty if the sides agree in lockstep, with each other and with the referee.
std::string Disagreement(const OpCase& each, const Both<Side>& sides) {
  const Graph graph = each.net.Build(each.optimizer);
  const Steps steps{kSteps, [&](int64_t i) { return each.net.MakeStep(graph, ContextOfStep(i)); }};
  const auto verdict = Compare(graph, sides, steps, {.audit_every = 1, .probes = false});
  if (verdict.ok() && verdict->outcome == Outcome::kAgree) return "";
  std::string text = verdict.ok() ? verdict->reason : ErrorOf(verdict);
  if (verdict.ok() && verdict->first.has_value()) {
    const Finding& first = *verdict->first;
    text = absl::StrCat("step ", first.step, ", ", first.tensor, "[", first.index,
                        "]: ", first.values[0], " and ", first.values[1], ", bound ", first.bound,
                        ", wrong side: ", first.side, " ", first.detail);
  }
  return absl::StrCat(sides[0].name, " against ", sides[1].name, ": ", text, "\n", Describe(graph));
}

TEST(RandomGraphTest, TheEnginesAgreeWithEveryPassOnAndOff) {
  setenv("RC_PARAMS", "seed=1 max_success=60 max_size=14", /*overwrite=*/0);
  EXPECT_TRUE(rc::check([] {
    const auto genes = *rc::gen::container<std::vector<uint32_t>>(
        rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint32_t>())));
    const std::string follower = *rc::gen::elementOf(KernelBackends());
    const std::string leader = *rc::gen::elementOf(KernelBackends());
    const OpCase each = RandomCase(genes);
    for (const std::vector<std::string>& disabled : PassesToDisable()) {
      const std::string found = Disagreement(each, {Eager(follower), Static(leader, disabled)});
      // A random net may feed a quantizer zeros alone, which some formulas turn into NaN.
      RC_PRE(!absl::StrContains(found, "training has blown up"));
      if (!found.empty()) RC_FAIL(found);
    }
  }));
}

TEST(LockstepTest, TheEnginesAgreeOnEveryOpCaseWhicheverLeads) {
  for (const OpCase& each : OpCases()) {
    EXPECT_EQ(Disagreement(each, {Eager("unfold"), Static("auto")}), "") << each.name;
    EXPECT_EQ(Disagreement(each, {Static("plain"), Eager("onednn")}), "") << each.name;
  }
}

}  // namespace
}  // namespace qparity::testing
