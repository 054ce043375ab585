"""Dumps from the user's own loop."""

import contextlib
import copy
import inspect
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import (
    EVAL_STEP,
    HomeMade,
    Net,
    QLinear,
    batches,
    found,
    reorder_sums,
    sgd,
    train,
    twins,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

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
    monkeypatch.setattr("qparity._recording.steps.MOST_BORDER_BYTES", 1000)


def test_a_large_model_has_its_borders_recorded_once_in_each_mode(tmp_path, large, command):
    first, second = twins()
    train(first, tmp_path / "a.h5", steps=20)
    with qparity.open(tmp_path / "a.h5") as dump:
        assert dump.steps_of("fc1/output") == [0, EVAL_STEP]
        assert len(dump.steps_of("fc1/weight.grad")) == 19
    result = train(reorder_sums(second), tmp_path / "b.h5", 20, seed=6, follow=tmp_path / "a.h5")
    assert result.verdict == "inconclusive" and "layers=True" in result.reason
    assert command("diff", tmp_path / "a.h5", tmp_path / "b.h5")["reason"] == result.reason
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


def loop(model, path=None, *, parts=1, autocast=False, seed=5, optimizer=sgd, **options):
    """Three steps of `parts` micro-batches each, with clipping."""
    torch.manual_seed(seed)
    own = optimizer(model.parameters())
    with qparity.Recorder(path, model, own, **options) if path else contextlib.nullcontext() as rec:
        for x, target in batches(3):
            with rec.step() if rec else contextlib.nullcontext():
                for part, labels in zip(x.chunk(parts), target.chunk(parts), strict=True):
                    with torch.autocast("cpu", enabled=autocast):
                        loss = F.cross_entropy(model(part), labels) / parts
                    loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                own.step()
                own.zero_grad()
    return rec and rec.result


def followed(folder, first, second, seed=5, **options):
    """The follower's result, which has to be that of the two dumps alone."""
    loop(first, folder / "a.h5", **options)
    result = loop(second, folder / "b.h5", seed=seed, follow=folder / "a.h5", **options)
    assert qparity.diff(folder / "a.h5", folder / "b.h5").to_dict() == result.to_dict()
    return result


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = QLinear(HomeMade, 16, 16), QLinear(HomeMade, 16, 16)

    def forward(self, x):
        return self.a(x) * self.b(x).sigmoid() + x.tanh()


class Branching(nn.Module):
    """A tensor with many uses, a module that hands one on, and changes in place to a view."""

    def __init__(self):
        super().__init__()
        self.stem, self.gated, self.skip = QLinear(HomeMade, 64, 16), Gated(), nn.Identity()
        self.rows, self.relu = nn.Unflatten(1, (2, 8)), nn.ReLU(inplace=True)
        self.drop, self.head = nn.Dropout(0.25, inplace=True), QLinear(HomeMade, 16, 10)

    def forward(self, x):
        x = self.stem(x.flatten(1))
        y = self.gated(x) + self.skip(x) + x.sin()
        return self.head(self.drop(2 * self.relu(self.rows(y)).flatten(1)))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = QLinear(HomeMade, 64, 16), QLinear(HomeMade, 16, 10)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(0.25))

    def forward(self, x):
        return self.head(checkpoint(self.body, self.stem(x.flatten(1)), use_reentrant=False))


@pytest.mark.parametrize("autocast", [False, True])
def test_recording_keeps_the_order_in_which_gradients_are_summed(tmp_path, autocast):
    plain, recorded = twins(Branching)
    loop(plain, autocast=autocast)
    loop(recorded, tmp_path / "a.h5", autocast=autocast)
    torch.testing.assert_close(recorded.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_an_inputs_gradient_is_the_modules_own_share(tmp_path):
    model = twins(Branching)[0].eval()
    with qparity.Recorder(tmp_path / "a.h5", model) as recorder, recorder.step():
        model(batches()[0][0]).sum().backward()
    step = qparity.open(tmp_path / "a.h5").step(0)
    x = torch.tensor(step["(model)/gated.input"], requires_grad=True)
    model.gated(x).backward(torch.tensor(step["(model)/gated.output.grad"]))
    torch.testing.assert_close(torch.tensor(step["gated/input.grad"]), x.grad)


@pytest.mark.parametrize("make", [Net, Branching, Checkpointed])
@pytest.mark.parametrize("autocast", [False, True])
def test_accumulated_gradients_with_other_sums_and_other_dropout(tmp_path, make, autocast):
    first, second = twins(make)
    options = {"parts": 2, "autocast": autocast, "optimizer": torch.optim.AdamW}
    result = followed(tmp_path, first, reorder_sums(second), seed=6, **options)
    result.assert_agree()
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_fault_in_the_second_micro_batch_alone(tmp_path):
    first, second = twins()
    quantizer, calls = second.fc2.input_quant, iter(range(100))
    quantizer.gradient = lambda dy, *_: dy * (1 + 1e-4 * (next(calls) == 3))
    result = followed(tmp_path, first, reorder_sums(second), parts=2)
    assert (result.first.step, result.first.tensor) == (1, "fc2.input_quant/input#2.grad")


def test_two_updates_in_one_step(tmp_path):
    for model, name, first in zip(twins(), "ab", (None, tmp_path / "a"), strict=True):
        optimizer = sgd(model.parameters())
        with qparity.Recorder(tmp_path / name, model, optimizer, follow=first) as recorder:
            with recorder.step():
                for x, target in batches(2):
                    optimizer.zero_grad()
                    F.cross_entropy(model(x), target).backward()
                    optimizer.step()
    recorder.result.assert_agree()


class Floors(HomeMade):
    def rounded(self, x, scale):
        return self.position(x, scale).floor().clamp(-self.levels, self.levels)


class Halves(HomeMade):
    def gradient(self, dy, x, scale):
        return dy * 0.5


class Clips(HomeMade):
    def gradient(self, dy, x, scale):
        return dy * (x.abs() < 0.5)


def line_of(kind, text):
    lines, start = inspect.getsourcelines(kind)
    number = start + next(at for at, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getfile(kind)).name}:{number}"


@pytest.mark.parametrize(
    ("kind", "op", "cause"),
    [
        (Floors, "aten.floor", "rounding-mode"),
        (Halves, "aten.mul", "gradient-scaled"),
        (Clips, "aten.mul", "gradient-clipped"),
    ],
)
def test_a_difference_has_the_followers_op_line_and_cause(tmp_path, kind, op, cause):
    first, second = twins(Branching)
    second.gated.b.input_quant.__class__ = kind
    result = followed(tmp_path, first, second)
    assert found(result) == (0, "gated.b.input_quant", cause)
    assert (result.first.op, result.first.source) == (op, line_of(kind, "return"))
    assert result.first.side is None


def test_a_constant_is_fitted(tmp_path):
    first, second = twins()
    second.bn.eps = 1e-5
    result = followed(tmp_path, first, second)
    assert found(result) == (0, "bn", "attribute-changed")
    assert result.first.explanation == "b has eps 1e-05 where a has 0.001"


def test_a_learning_rate_that_is_one_percent_off(tmp_path):
    first, second = twins()
    loop(first, tmp_path / "a.h5", autocast=True, optimizer=lambda p: torch.optim.SGD(p, 0.1))
    options = {"follow": tmp_path / "a.h5", "optimizer": lambda p: torch.optim.SGD(p, 0.101)}
    result = loop(reorder_sums(second), tmp_path / "b.h5", autocast=True, **options)
    assert found(result)[:2] == (0, "conv") and result.first.tensor == "conv/weight"


def test_no_cause_is_named_that_does_not_give_the_leaders_numbers(tmp_path):
    first, second = twins()
    first.fc1.register_forward_hook(lambda module, args, y: y + 0.01 * y.sin())
    result = followed(tmp_path, first, second)
    assert found(result) == (0, "fc1", None)
    assert result.first.op == "aten.add" and "y + 0.01 * y.sin()" in str(result)


class WrongSigmoid(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result * 1.001 if op is torch.ops.aten.sigmoid.default else result


def test_a_wrong_kernel_has_a_side(tmp_path):
    first, second = twins(Branching)
    loop(first, tmp_path / "a.h5")
    with WrongSigmoid():
        result = loop(second, tmp_path / "b.h5", follow=tmp_path / "a.h5")
    first = result.first
    assert (first.layer, first.op, first.side) == ("gated", "aten.sigmoid", "b")
    assert first.source == line_of(Gated, "sigmoid")
    assert qparity.diff(tmp_path / "a.h5", tmp_path / "b.h5").first == first


def test_a_wrong_kernel_that_both_runs_share(tmp_path):
    models = twins(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.Sigmoid()))
    with WrongSigmoid():
        first = followed(tmp_path, *models).first
    assert (first.layer, first.op, first.side) == ("2", "aten.sigmoid", "both")


class Noisy(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x.flatten(1)), 0.25)


def test_random_numbers_outside_a_dropout_module(tmp_path):
    first, second = twins(Noisy, 64, 10)
    followed(tmp_path, copy.deepcopy(first), copy.deepcopy(second)).assert_agree()
    assert "seed both alike" in followed(tmp_path, first, second, seed=6).reason


def test_another_rate_of_dropout_is_not_put_down_to_chance(tmp_path):
    first, second = twins()
    second.drop.p = 0.75
    assert found(followed(tmp_path, first, second, seed=6))[:2] == (0, "drop")


def test_a_gradient_that_is_cut_off(tmp_path):
    for index in (0, 1):
        models = twins()
        models[index].fc2.input_quant.register_forward_hook(lambda m, args, y: y.detach())
        assert found(followed(tmp_path, *models))[:2] == (0, "fc2")


def test_the_leaders_rules_hold_too(tmp_path):
    first, second = twins()
    second.fc1.input_quant.__class__ = Floors
    loop(first, tmp_path / "a.h5", accept={"fc1.input_quant": "it floors now"})
    loop(second, tmp_path / "b.h5", follow=tmp_path / "a.h5").assert_agree()


def test_dumps_of_one_name_in_two_folders(tmp_path):
    first, second = twins()
    second.fc1.input_quant.__class__ = Floors
    loop(first, tmp_path / "old/run.h5")
    result = loop(second, tmp_path / "new/run.h5", follow=tmp_path / "old/run.h5")
    assert found(result) == (0, "fc1.input_quant", "rounding-mode")


def test_a_step_that_rounding_could_turn_into_anything_is_inconclusive(tmp_path, large):
    def make():
        layers = (QLinear(lambda: HomeMade(3), 64, 64) for _ in range(12))
        return nn.Sequential(nn.Flatten(), *(m for fc in layers for m in (fc, nn.LayerNorm(64))))

    first, second = twins(make)
    result = followed(tmp_path, first, reorder_sums(second), autocast=True)
    assert result.verdict == "inconclusive" and "layers=True" in result.reason


@pytest.mark.parametrize("broken", ["taps.Taps._take_results", "judge.FollowerJudge.differences"])
def test_a_failure_of_ours_does_not_stop_the_training(tmp_path, monkeypatch, broken):
    first, second = twins()
    loop(first, tmp_path / "a.h5")
    monkeypatch.setattr(f"qparity._recording.{broken}", lambda *_: 1 / 0)
    result = loop(second, tmp_path / "b.h5", follow=tmp_path / "a.h5")
    assert result.verdict == "inconclusive" and "ZeroDivisionError" in result.reason
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_compiled_model_is_recorded_from_outside(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)

        def run(*args):
            assert not torch._C._len_torch_dispatch_stack()
            return graph(*args)

        return run

    model = torch.compile(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), backend=backend)
    with pytest.raises(ValueError, match="layers=False"):
        loop(model, tmp_path / "a.h5")
    loop(model, tmp_path / "a.h5", layers=False)
    assert len(graphs) == 1 and qparity.open(tmp_path / "a.h5").steps == [0, 1, 2]


@pytest.mark.parametrize("kind", [HomeMade, Halves])
def test_a_dump_with_summed_gradients_is_followed(tmp_path, kind):
    """An earlier qparity wrote it, with copies at the borders, in one step of this loop."""
    old = Path(__file__).with_name("summed_gradients.h5")
    step = qparity.open(old).step(0)
    model = nn.Sequential(nn.Identity(), QLinear(HomeMade, 4, 4), nn.ReLU(inplace=True))
    model[1].weight.data, model[1].bias.data = (
        torch.tensor(step[f"1/{name}@before"]) for name in ("weight", "bias")
    )
    reorder_sums(model)[1].weight_quant.__class__ = kind
    optimizer = sgd(model.parameters())
    with qparity.Recorder(tmp_path / "b.h5", model, optimizer, follow=old) as recorder:
        with recorder.step():
            for key in ("(model)/input", "(model)/input#2"):
                model(torch.tensor(step[key])).square().sum().backward()
            optimizer.step()
    result = recorder.result
    assert (
        result if kind is HomeMade else found(result)[1:] == ("1.weight_quant", "gradient-scaled")
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_a_follower_in_another_type(tmp_path, autocast):
    first, second = twins(Net, lambda: HomeMade(4))
    train(first, tmp_path / "a.h5", autocast=not autocast)
    result = train(second, tmp_path / "b.h5", follow=tmp_path / "a.h5", autocast=autocast)
    result.assert_agree()
