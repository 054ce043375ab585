"""`run`, and `diff` and `audit` on what it writes."""

import json
import shlex
import shutil
import signal
import subprocess
import time

import h5py
import numpy as np
import pytest

SMALL = """
[model]
layers = [
  { name = "conv", op = "conv2d", out_channels = 4, kernel = 3 },
  { name = "relu", op = "relu" },
  { name = "pool", op = "max_pool2d", kernel = 2 },
  { name = "flatten", op = "flatten" },
  { name = "fc", op = "linear", out_features = 10 },
]
[[quantize]]
input = "paddle.moving_average_abs_max"
weight = "paddle.abs_max"
[data]
kind = "generated"
shape = [3, 10, 10]
examples = 100
[schedule]
steps = 20
batch_size = 16
eval_every = 5
"""
REORDERED = '[static]\nkernels = "unfold"\n'


def write(qparity, more="", name="small.toml"):
    (qparity.folder / name).write_text(SMALL + more)
    return name


def dumps(folder):
    return f"{folder}/eager.h5", f"{folder}/static.h5"


@pytest.mark.parametrize("bits", [8, 4])
def test_lenet_agrees(qparity, scenarios, bits):
    run = qparity.json("run", scenarios / "lenet.toml", "--steps", 14, "--bits", bits, code=0)
    assert (run["verdict"], run["steps"], run["first"]) == ("agree", 14, None)
    assert run["coverage"]["eval_steps"] == 1
    diff = qparity.json("diff", *dumps("runs/lenet"), code=0)
    assert (diff["verdict"], diff["steps"]) == ("agree", 14)
    assert 0 < diff["compared"] < run["compared"]


def test_another_summation_order_differs_and_agrees(qparity, scenarios):
    run = qparity.json(
        "run", scenarios / "lenet_reordered.toml", "--steps", 40, "--out", "o", code=0
    )
    assert run["near_ties"] > 0
    qparity("diff", *dumps("o"), code=0)
    qparity("diff", *dumps("o"), "--rtol", 0, code=1)


def test_an_updated_weight_is_no_near_tie(qparity):
    """The engines' Adam updates differ in the last bit, but their forward passes do not."""
    name = write(qparity, '[optimizer]\nkind = "adam"\nlearning_rate = 0.01\n')
    assert qparity.json("run", name, code=0)["near_ties"] == 0


def test_the_scale_follows_the_published_formula(qparity):
    qparity("run", write(qparity), "--capture", "all", "--out", "o", code=0)
    with h5py.File(qparity.folder / "o/static.h5") as dump:
        state = accum = 1.0
        for step in range(20):
            if step % 6 != 5:
                state = 0.9 * state + 1
                accum = 0.9 * accum + np.nanmax(np.abs(dump["data/input"][step]))
            assert dump["conv.input_quant/scale"][step] == pytest.approx(accum / state, rel=1e-5)


def test_observing_does_not_change_the_run(qparity):
    name = write(qparity, REORDERED)
    qparity("run", name, "--out", "a", "--audit-every", 0, "--mode", "free", code=0)
    qparity("run", name, "--out", "b", "--capture", "all", code=0)
    qparity("diff", "a/static.h5", "b/static.h5", "--rtol", 0, code=0)


def test_drift_is_shown_and_is_no_fault(qparity):
    run = qparity.json("run", write(qparity, REORDERED), "--mode", "free", "--bits", 4, code=0)
    assert run["drift"]["gradients"] > 0
    qparity("diff", *dumps("runs/small"), code=0)


def test_no_steps_is_no_pass(qparity):
    assert "nothing to compare" in qparity("run", write(qparity), "--steps", 0, code=2).stderr


def test_an_untested_mode_is_named(qparity):
    assert (
        "not tested on the data: eval steps" in qparity("run", write(qparity), "--steps", 3).stdout
    )


@pytest.mark.parametrize(("capture", "code"), [("default", 3), ("all", 0)])
def test_separate_runs_that_drift_need_their_inputs(qparity, capture, code):
    for name, more in (("a", ""), ("b", REORDERED)):
        qparity("run", write(qparity, more), "--out", name, "--capture", capture, code=0)
    done = qparity("diff", "a/static.h5", "b/static.h5", code=code)
    assert ("--capture all" in " ".join(done.stdout.split())) == (code == 3)


def test_other_start_weights_diverge_before_the_first_step(qparity):
    for seed in (1, 2):
        qparity("run", write(qparity), "--out", seed, "--seed", seed, "--steps", 2, code=0)
    first = qparity.json("diff", "1/static.h5", "2/static.h5", code=1)["first"]
    assert (first["step"], first["tensor"], first["phase"]) == (0, "conv/weight", "start")
    assert first["side"] is None


def test_another_setting_is_named(qparity):
    for bits in (8, 4):
        qparity("run", write(qparity), "--out", bits, "--bits", bits, "--steps", 2, code=0)
    first = qparity.json("diff", "8/static.h5", "4/static.h5", code=1)["first"]
    assert first["cause"] == "settings-differ"
    assert "bits = 8" in first["explanation"]


def test_a_shorter_dump_does_not_pass_for_a_longer_one(qparity):
    for steps in (4, 6):
        qparity("run", write(qparity), "--out", steps, "--steps", steps, code=0)
    assert qparity.json("diff", "4/static.h5", "6/static.h5", code=3)["steps"] == 4


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_is_inconclusive(qparity, how):
    words = [qparity.binary, "run", write(qparity), "--steps", "100000000", "--out", "o"]
    with subprocess.Popen(words, cwd=qparity.folder, stdout=subprocess.DEVNULL) as run:
        try:
            deadline = time.monotonic() + 120
            while qparity.json("diff", *dumps("o")).get("steps", 0) < 2:
                assert time.monotonic() < deadline
        finally:
            run.send_signal(how)
        assert run.wait() == (3 if how == signal.SIGINT else -how)
    diff = qparity.json("diff", *dumps("o"), code=3)
    assert diff["steps"] >= 2
    assert diff["first"] is None


@pytest.mark.parametrize("mode", ["lockstep", "free"])
@pytest.mark.parametrize("side", ["eager", "static"])
def test_audit_replays_what_was_not_stored(qparity, side, mode):
    qparity("run", write(qparity, REORDERED), "--steps", 55, "--mode", mode, "--out", "o", code=0)
    assert qparity.json("audit", f"o/{side}.h5", code=0)["steps"] == 55


@pytest.mark.parametrize(("capture", "code"), [("default", 3), ("all", 0)])
def test_audit_without_the_data_needs_a_full_capture(qparity, capture, code):
    data = qparity.folder / "data"
    data.mkdir()
    np.save(data / "x.npy", np.random.default_rng(0).normal(size=(32, 3, 10, 10)))
    np.save(data / "y.npy", np.arange(32) % 10)
    generated = 'kind = "generated"\nshape = [3, 10, 10]\nexamples = 100'
    text = SMALL.replace(generated, 'input = "data/x.npy"\ntarget = "data/y.npy"')
    (qparity.folder / "s.toml").write_text(text)
    qparity("run", "s.toml", "--capture", capture, code=0)
    shutil.rmtree(data)
    qparity("audit", "runs/s/eager.h5", code=code)


@pytest.mark.parametrize("name", ["transformer", "lenet_reordered", "recurrent"])
def test_training_that_blows_up_is_no_fault(qparity, scenarios, name):
    text = (
        f'extends = "{scenarios}/{name}.toml"\n[optimizer]\nlearning_rate = 1e6\nmomentum = 0.9\n'
    )
    (qparity.folder / "s.toml").write_text(text)
    run = qparity.json("run", "s.toml", "--steps", 8)
    assert run["first"] is None
    assert qparity.json("diff", *dumps("runs/s"))["verdict"] == run["verdict"]


def test_steps_whose_loss_is_nan_allow_no_verdict(qparity, linear):
    name = linear(more="[optimizer]\nlearning_rate = 3e38")
    for out in ("a", "b"):
        run = qparity.json("run", name, "--out", out, "--checkpoint", "c.h5", code=3)
    with h5py.File(qparity.folder / "a/static.h5") as dump:
        step = np.flatnonzero(~np.isfinite(dump["loss/output"][:]))[0]
    assert f"at step {step}, the loss is not finite" in run["reason"]
    assert qparity.json("diff", *dumps("a"), code=3)["reason"] == run["reason"]
    qparity("diff", "a/static.h5", "b/static.h5", code=3)
    qparity("audit", "a/static.h5", code=3)
    assert qparity("report", "a", code=0).stdout.startswith("INCONCLUSIVE")
    assert "INCONCLUSIVE" in qparity("debug", "a").stdout
    assert not (qparity.folder / "c.h5").exists()


def test_steps_after_a_finding_do_not_count_as_agreed(qparity, linear):
    words = ("run", linear(), "--steps", 30, "--fault", "is-test-ignored", "--keep-going")
    text = qparity(*words, code=1).stdout
    assert "3 steps agreed" in text
    assert "26 steps ran on" in text
    run = qparity.json(*words, code=1)
    assert (run["steps"], run["steps_after"]) == (30, 26)
    assert "3 steps agreed" in qparity("diff", *dumps("runs/s"), code=1).stdout


def test_the_next_command_works_for_a_folder_that_looks_like_a_flag(qparity, linear):
    text = qparity("run", linear(), "--fault", "is-test-ignored", "--out=-x", code=1).stdout
    words = shlex.split(text.split("next")[-1])
    assert words[:3] == ["qparity", "debug", "./-x"]
    assert "DIVERGES" in qparity(*words[1:], code=0).stdout


def test_a_cancelled_job_is_inconclusive_though_a_scenario_was_waiting(qparity, linear):
    words = [qparity.binary, "run", linear(), linear("t.toml"), "--jobs=1", "--steps=100000000"]
    with subprocess.Popen([*words, "--json"], cwd=qparity.folder, stdout=subprocess.PIPE) as run:
        try:
            deadline = time.monotonic() + 120
            while qparity.json("diff", *dumps("runs/s")).get("steps", 0) < 2:
                assert time.monotonic() < deadline
        finally:
            run.terminate()
        verdicts = json.loads(run.communicate()[0])
    assert run.returncode == 3
    assert [each["verdict"] for each in verdicts] == ["inconclusive"] * 2
