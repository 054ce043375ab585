"""Dumps from the user's own loop."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import (
    EVAL_STEP,
    HomeMade,
    Net,
    batches,
    found,
    reorder_sums,
    train,
    twins,
)

import qparity


def test_recording_does_not_change_the_run(tmp_path):
    plain, recorded = twins()
    train(plain)
    train(recorded, tmp_path / "a.h5")
    torch.testing.assert_close(recorded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    last = qparity.open(tmp_path / "a.h5")["fc1/weight@after"][-1]
    assert torch.equal(torch.from_numpy(last), plain.fc1.weight)


def test_a_follower_with_other_sums_and_other_dropout_agrees(tmp_path, command):
    first, second = twins()
    train(first, tmp_path / "a.h5", steps=20)
    result = train(reorder_sums(second), tmp_path / "b.h5", 20, seed=6, follow=tmp_path / "a.h5")
    result.assert_agree()
    assert torch.equal(first.fc1.weight, second.fc1.weight)
    assert command("diff", tmp_path / "a.h5", tmp_path / "b.h5")["steps"] == 20


def test_a_follower_finds_a_fault(tmp_path):
    first, second = twins()
    train(first, tmp_path / "a.h5")
    second.fc1.input_quant.train = lambda mode=True: None
    result = train(reorder_sums(second), tmp_path / "b.h5", follow=tmp_path / "a.h5")
    assert found(result)[:2] == (EVAL_STEP, "fc1.input_quant")


def test_a_follower_that_stops_early_is_inconclusive(tmp_path):
    first, second = twins()
    train(first, tmp_path / "a.h5")
    assert train(second, tmp_path / "b.h5", 2, follow=tmp_path / "a.h5").verdict == "inconclusive"


def test_what_cannot_be_followed(tmp_path):
    first, second = twins()
    train(first, tmp_path / "a.h5", 2)
    train(first, tmp_path / "state.h5", 2, layers=False)
    with pytest.raises(ValueError, match="another path"):
        train(second, tmp_path / "a.h5", follow=tmp_path / "a.h5")
    with pytest.raises(ValueError, match="layers=True"):
        train(second, tmp_path / "b.h5", follow=tmp_path / "state.h5")
    with pytest.raises(ValueError, match="no step 2"):
        train(second, tmp_path / "b.h5", follow=tmp_path / "a.h5")


@pytest.fixture
def large(monkeypatch):
    """Makes the small model count as one whose borders are too large for every step."""
    monkeypatch.setattr("qparity._recorder._MOST_BORDER_BYTES", 1000)


def test_a_large_model_has_its_borders_recorded_once_in_each_mode(tmp_path, large, command):
    first, second = twins()
    train(first, tmp_path / "a.h5", steps=20)
    with qparity.open(tmp_path / "a.h5") as dump:
        assert dump.steps_of("fc1/output") == [0, EVAL_STEP]
        assert len(dump.steps_of("fc1/weight.grad")) == 19
    result = train(reorder_sums(second), tmp_path / "b.h5", 20, seed=6, follow=tmp_path / "a.h5")
    result.assert_agree()
    assert "layers=True" in result.notes[0]
    assert command("diff", tmp_path / "a.h5", tmp_path / "b.h5")["verdict"] == "agree"
    train(first, tmp_path / "all.h5", layers=True)
    assert len(qparity.open(tmp_path / "all.h5").steps_of("fc1/output")) == 6


def test_a_fault_in_a_step_without_borders(tmp_path, large):
    first, second = twins()
    train(first, tmp_path / "a.h5")
    second.fc1.input_quant.register_forward_pre_hook(
        lambda module, args: setattr(module, "rate", 0.99 if module.state > 2 else 0.9)
    )
    result = train(reorder_sums(second), tmp_path / "b.h5", follow=tmp_path / "a.h5")
    assert found(result)[:2] == (2, "fc1.input_quant")


def test_a_follower_under_autocast(tmp_path):
    first, second = twins(Net, lambda: HomeMade(4))
    train(first, tmp_path / "a.h5", autocast=True)
    train(
        reorder_sums(second), tmp_path / "b.h5", follow=tmp_path / "a.h5", autocast=True
    ).assert_agree()


def test_an_eval_step_in_inference_mode(tmp_path):
    first, second = twins()
    for model, name, follow in (
        (first, "a.h5", None),
        (reorder_sums(second), "b.h5", tmp_path / "a.h5"),
    ):
        with qparity.Recorder(tmp_path / name, model.eval(), follow=follow) as recorder:
            with recorder.step(), torch.inference_mode():
                model(batches()[0][0])
    recorder.result.assert_agree()


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_full_disk_does_not_stop_the_training(tmp_path, caplog, share):
    """There is no room to begin, for a step, or for the views that closing adds."""
    whole, recorded = twins()
    train(whole, tmp_path / "whole.h5", 20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = int(share * (tmp_path / "whole.h5").stat().st_size)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        train(recorded, tmp_path / "cut.h5", 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    torch.testing.assert_close(recorded.state_dict(), whole.state_dict(), rtol=0, atol=0)
    (message,) = caplog.messages
    assert "stopped recording" in message and "cut.h5" in message
    if share:
        kept = qparity.open(tmp_path / "cut.h5").steps
        assert f"keeps {len(kept)} steps" in message and kept
    if share == 0.5:
        assert qparity.diff(tmp_path / "whole.h5", tmp_path / "cut.h5").verdict == "inconclusive"


def test_every_step_that_ended_survives_a_kill(tmp_path):
    script = Path(__file__).with_name("killed_runs.py")
    subprocess.run([sys.executable, script, tmp_path, "10"], check=True, timeout=300)


def test_observers_that_drift_apart_between_ranks(tmp_path, command):
    script = Path(__file__).with_name("two_ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, str(rank)]) for rank in (0, 1)]
    try:
        assert [each.wait(timeout=300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    drifting = command("diff", tmp_path / "local.rank0.h5", tmp_path / "local.rank1.h5")
    assert (drifting["first"]["step"], drifting["first"]["layer"]) == (0, "input_quant")
    synced = command("diff", tmp_path / "synced.rank0.h5", tmp_path / "synced.rank1.h5")
    assert (synced["verdict"], synced["steps"]) == ("agree", 3)


def test_a_follower_with_state_in_an_object_of_its_own(tmp_path):
    first, second = twins()
    for model in first, second:
        model.seen = {"calls": []}
        model.register_forward_pre_hook(lambda model, args: model.seen["calls"].append(1))
    train(first, tmp_path / "a.h5")
    train(reorder_sums(second), tmp_path / "b.h5", follow=tmp_path / "a.h5").assert_agree()
    assert second.seen == first.seen
