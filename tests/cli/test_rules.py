"""A rule lets through no more than it says, and the verdict shows what it did."""

import pytest

DUMPS = ("runs/s/eager.h5", "runs/s/static.h5")
IN_EVAL = "observer-updated-in-eval"
NARROW = f"fc.input_quant[{IN_EVAL}]=an old engine"
BUFFERS = {f"fc.input_quant/{name}" for name in ("state", "accum", "scale")}


def flat(done):
    return " ".join(done.stdout.split())


def differences(verdict):
    (rule,) = verdict["rules"]
    return {(each["tensor"], each["cause"], each["step"]) for each in rule["let_through"]}


@pytest.mark.parametrize("side", ["eager", "static", "both"])
def test_the_suggested_rule_accepts_the_finding(qparity, linear, side):
    run = ("run", linear(), "--steps", 20, "--fault", f"is-test-ignored,side={side}")
    assert f"--accept 'fc.input_quant[{IN_EVAL}]=REASON'" in flat(qparity(*run, code=1))
    assert "no later step ran" in qparity.json("diff", *DUMPS, "--accept", NARROW, code=3)["reason"]
    qparity("diff", *DUMPS, "--accept", "fc.input_quant[moving-rate]=no", code=1)
    verdict = qparity.json(*run, "--accept", NARROW, code=0)
    assert differences(verdict) == {(tensor, IN_EVAL, 3) for tensor in BUFFERS}
    assert qparity.json("diff", *DUMPS, code=0)["rules"] == verdict["rules"]


def test_a_rule_given_to_diff_passes_only_a_run_that_it_covers_whole(qparity, linear):
    run = ("run", linear(), "--fault", "is-test-ignored")
    qparity(*run, "--steps", 4, code=1)
    qparity("diff", *DUMPS, "--accept", NARROW, code=0)
    qparity(*run, "--steps", 20, "--keep-going", code=1)
    assert "at step 7" in qparity.json("diff", *DUMPS, "--accept", NARROW, code=3)["reason"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("old-scale", "stale-scale"),
        ("old-scale,side=both", "stale-scale"),
        ("rate-0.99", "moving-rate"),
    ],
)
@pytest.mark.parametrize(
    "table", [f'match = "fc.*"\ncause = "{IN_EVAL}"', f'match = "fc.*[{IN_EVAL}]"']
)
def test_a_rule_with_a_cause_hides_no_other_fault(qparity, linear, table, fault, cause):
    name = linear(more=f'[[accept]]\n{table}\nreason = "known"')
    qparity("run", name, "--fault", "is-test-ignored", code=0)
    assert qparity.json("run", name, "--fault", fault, code=1)["first"]["cause"] == cause
    assert qparity.json("diff", *DUMPS, code=1)["first"]["cause"] == cause


@pytest.mark.parametrize("side", ["static", "both"])
def test_a_rule_without_a_cause_says_what_it_let_through(qparity, linear, side):
    run = ("run", linear(), "--fault", f"old-scale,side={side}", "--accept", "fc.*=is_test")
    assert ("fc.input_quant/output", "stale-scale", 0) in differences(qparity.json(*run, code=0))
    for text in (flat(qparity(*run, code=0)), flat(qparity("diff", *DUMPS, code=0))):
        assert "[stale-scale] fc.input_quant/output from step 0" in text
        assert "accept only the cause you mean: fc.*[stale-scale]" in text


def test_each_rule_is_named_with_whether_it_matched(qparity, linear):
    rules = ("--tolerance", "fc/*=0.5,2", "--tolerance", "cf/*=1", "--accept", "fc=never seen")
    run = qparity("run", linear(), *rules, code=0)
    for done in (run, qparity("diff", *DUMPS, code=0), qparity("audit", DUMPS[0], code=0)):
        assert "tolerance fc/* (rtol 0.5, atol 2) replaced bounds" in flat(done)
        assert "tolerance cf/* (rtol 1, atol 0) matched nothing" in flat(done)
        assert "accept fc (never seen) matched nothing" in flat(done)


def test_a_misspelt_cause_is_refused(qparity, linear):
    flag = qparity("run", linear(), "--accept", "fc[stale-scael]=x", code=2).stderr
    name = linear(more='[[accept]]\nmatch = "fc"\ncause = "stale-scael"\nreason = "x"')
    table = qparity("run", name, code=2).stderr
    assert "s.toml:17" in table
    for error in (flag, table):
        assert 'did you mean "stale-scale"' in " ".join(error.split())


@pytest.mark.parametrize("rule", [("--atol", 100), ("--accept", "*=anything")])
def test_one_run_lends_another_no_rules(qparity, linear, rule):
    qparity("run", linear(), "--out", "loose", *rule, code=0)
    qparity("run", "s.toml", "--seed", 5, "--baseline", "loose", code=1)
    qparity("diff", "loose/static.h5", DUMPS[1], code=1)
    qparity("diff", DUMPS[1], "loose/static.h5", code=1)


def test_the_new_run_s_own_rules_hold_against_a_baseline(qparity, linear):
    qparity("run", linear(), "--out", "saved", code=0)
    done = qparity("run", "s.toml", "--seed", 5, "--baseline", "saved", "--atol", 100, code=0)
    assert "tolerance * (rtol 0, atol 100) replaced bounds" in flat(done)
