"""`accept` lets through no more than it says, and a check's dumps keep its verdict."""

import shutil

import pytest
from faults import AT, HOME_MADE, override, with_gradient
from models import EVAL_STEP, HomeMade, Net, check, found, reorder_sums, stock, twins
from torch.ao import quantization as ao

import qparity

IN_EVAL = "observer-updated-in-eval"


def planted(*faults):
    reference, candidate = twins(Net, HomeMade)
    for fault in faults:
        override(candidate.get_submodule(AT), **HOME_MADE[fault][0])
    return reference, reorder_sums(candidate)


def causes(result):
    (rule,) = result.to_dict()["rules"]
    return {each["cause"] for each in rule["let_through"]}


def halved(models):
    with_gradient(lambda dy, x: dy / 2)(models[1])
    return models


def test_the_suggested_rule_accepts_its_cause_and_no_other(tmp_path):
    assert f'accept={{"{AT}[gradient-scaled]": "REASON"}}' in str(check(*halved(planted())))
    options = {"accept": {f"{AT}[gradient-scaled]": "known"}, "out": tmp_path}
    dumps = tmp_path / "reference.h5", tmp_path / "candidate.h5"
    accepted = check(*halved(planted()), **options)
    accepted.assert_agree()
    assert causes(accepted) == causes(qparity.diff(*dumps)) == {"gradient-scaled"}
    assert found(check(*halved(planted("is_test ignored")), **options)) == (EVAL_STEP, AT, IN_EVAL)
    assert found(qparity.diff(*dumps)) == (EVAL_STEP, AT, IN_EVAL)


def test_a_difference_in_state_is_accepted_with_the_output_that_it_reaches():
    accept = {f"{AT}[{IN_EVAL}]": "known"}
    assert check(*planted("is_test ignored"), accept=accept).first.tensor == f"{AT}/output"
    accept[f"{AT}/output"] = "follows from it"
    check(*planted("is_test ignored"), accept=accept).assert_agree()
    assert found(check(*planted("fixed rate"), accept=accept)) == (0, AT, "moving-rate")


def test_a_rule_without_a_cause_lists_each_that_it_met():
    result = check(*halved(planted("is_test ignored")), accept={AT: "known"})
    result.assert_agree()
    assert causes(result) == {IN_EVAL, "gradient-scaled", None}
    assert f"from step {EVAL_STEP}" in str(result)


def test_rules_that_matched_nothing_are_named():
    result = check(*planted(), accept={"fc1": "unused"}, tolerance={"no such": (1.0, 0.0)})
    result.assert_agree()
    assert [rule["matched"] for rule in result.to_dict()["rules"]] == [False, False]


def test_a_cause_that_cannot_be_checked_is_refused(tmp_path):
    with pytest.raises(ValueError, match='did you mean "moving-rate"'):
        check(*planted(), accept={"fc1[moving-rat]": "x"})
    with pytest.raises(ValueError, match="leave the cause out"):
        qparity.Recorder(tmp_path / "a.h5", Net(), accept={"fc1[moving-rate]": "x"})


def test_the_dumps_alone_keep_a_finding_of_the_referee(tmp_path, command, monkeypatch):
    real = ao.MovingAverageMinMaxObserver.forward
    monkeypatch.setattr(ao.MovingAverageMinMaxObserver, "forward", lambda q, x: real(q, real(q, x)))
    result = check(*twins(Net, stock), out=tmp_path / "o")
    assert result.first.side == "both"
    dumps = [
        shutil.copy(tmp_path / f"o/{side}.h5", tmp_path) for side in ("reference", "candidate")
    ]
    assert command("diff", *dumps)["first"] == result.to_dict()["first"]
