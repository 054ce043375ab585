"""What a follower may conclude from what a dump holds, and from which step on."""

import contextlib
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import (
    EVAL_STEP,
    HomeMade,
    Lambda,
    Net,
    batches,
    found,
    reorder_sums,
    stock,
    train,
    twins,
)
from test_torch_recorder import Branching, Checkpointed, WrongSigmoid, followed, loop
from torch import nn
from torch.ao import quantization as ao

import qparity
from qparity._recording import program
from qparity._recording.leader import Leader
from qparity._trace import Run

DATA = batches(6)


@pytest.fixture
def thin(monkeypatch):
    monkeypatch.setattr("qparity._recording.steps.MOST_BORDER_BYTES", 1000)


def run(model, path, steps=range(4), before=None, autocast=False, make=None, **options):
    """`make` gives an optimizer and what steps its scheduler. `before` is called between steps."""
    optimizer, schedule = (make or adam)(model)
    with qparity.Recorder(path, model, optimizer, **options) as recorder:
        for step in steps:
            if before:
                before(model, step)
            with recorder.step():
                with torch.autocast("cpu", enabled=autocast):
                    loss = F.cross_entropy(model(DATA[step][0]), DATA[step][1])
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule()
    assert recorder.error is None
    if "follow" in options:
        assert qparity.diff(options["follow"], path).to_dict() == recorder.result.to_dict()
    return recorder.result


def adam(model):
    return torch.optim.AdamW(model.parameters()), lambda: None


def decaying(model):
    optimizer = torch.optim.AdamW(model.parameters())
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9).step


def from_step(first, change):
    return lambda model, step: change(model) if step == first else None


def scale_gradient(factor):
    def change(model):
        model.fc2.input_quant.gradient = lambda dy, *_: dy * factor

    return change


# Steps without borders


@pytest.mark.parametrize("autocast", [False, True])
def test_equal_bits_need_no_borders(tmp_path, thin, autocast):
    followed(tmp_path, *twins(), autocast=autocast).assert_agree()


@pytest.mark.parametrize(
    ("autocast", "factor", "verdict"),
    [(False, 1.0001, "diverge"), (True, 1.01, "inconclusive"), (True, 4, "diverge")],
)
def test_a_fault_that_begins_in_a_step_without_borders(tmp_path, thin, autocast, factor, verdict):
    first, second = twins(Net, nn.Identity)
    for model in first, second:
        model.fc2.input_quant = HomeMade()
    run(first, tmp_path / "a.h5", autocast=autocast)
    fault = from_step(2, scale_gradient(factor))
    result = run(
        second, tmp_path / "b.h5", before=fault, autocast=autocast, follow=tmp_path / "a.h5"
    )
    assert result.verdict == verdict
    assert result.first.step == 2 if result.first else "in step 2" in result.reason


# Half types


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize(
    ("step", "layers"), [(0, None), (2, None), pytest.param(2, True, marks=pytest.mark.slow)]
)
def test_a_gradient_that_is_a_percent_off_in_bfloat16(tmp_path, faulty, step, layers):
    first, second = twins()
    faults = [from_step(step, scale_gradient(1.01)) if side == faulty else None for side in (0, 1)]
    run(first, tmp_path / "a.h5", before=faults[0], autocast=True, layers=layers)
    options = {"before": faults[1], "autocast": True, "follow": tmp_path / "a.h5"}
    result = run(reorder_sums(second), tmp_path / "b.h5", **options)
    if step and not layers:
        assert "in step 2" in result.reason and "layers=True" in result.reason
    else:
        assert found(result) == (step, "fc2.input_quant", "gradient-scaled")


def test_a_leader_stores_its_calls_again_when_an_attribute_changes(tmp_path):
    first, second = twins()
    change = from_step(3, lambda model: setattr(model.bn, "eps", 1.001e-3))
    run(first, tmp_path / "a.h5", range(5), change, autocast=True)
    dump = qparity.open(tmp_path / "a.h5")
    assert dump.steps_of("(model)/program@json") == [0, 3]
    result = run(second, tmp_path / "b.h5", range(5), autocast=True, follow=tmp_path / "a.h5")
    assert found(result) == (3, "bn", "attribute-changed")


def test_a_wrong_kernel_of_the_leaders_has_a_side(tmp_path):
    first, second = twins(Branching)
    with WrongSigmoid():
        loop(first, tmp_path / "a.h5")
    first = loop(second, tmp_path / "b.h5", follow=tmp_path / "a.h5").first
    assert (first.layer, first.side) == ("gated", "a")


@pytest.mark.slow
def test_only_one_run_has_a_checkpoint(tmp_path):
    class Plain(Checkpointed):
        def forward(self, x):
            return self.head(self.body(self.stem(x.flatten(1))))

    for index in (0, 1):
        models = twins(Checkpointed)
        models[index].__class__ = Plain
        reorder_sums(models[1])
        followed(tmp_path, *models, parts=2, autocast=True).assert_agree()


@pytest.mark.parametrize("op", ["aten.from_file.default", "os.system.default", "aten.no.such"])
def test_a_dump_cannot_have_any_op_called(tmp_path, op):
    run(twins()[0], tmp_path / "a.h5", range(1))
    step = Leader(tmp_path / "a.h5").step(0)
    assert program.load(step, Run()) is not None
    step.texts["program"]["calls"][0][0] = op
    assert program.load(step, Run()) is None


# Observers


def always(training):
    def change(model):
        model.fc1.input_quant.train(training).train = lambda mode=True: None

    return change


@pytest.mark.parametrize("faulty", [pytest.param(0, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize(
    ("fault", "step", "cause"),
    [
        (lambda model: setattr(model.fc1.input_quant, "rate", 0.99), 0, "moving-rate"),
        (always(True), EVAL_STEP, "observer-updated-in-eval"),
        (always(False), 0, "observer-not-updated"),
    ],
)
def test_an_observers_fault_has_its_cause(tmp_path, faulty, fault, step, cause):
    models = twins()
    fault(models[faulty])
    train(models[0], tmp_path / "a.h5", 4)
    result = train(models[1], tmp_path / "b.h5", 4, follow=tmp_path / "a.h5")
    assert found(result) == (step, "fc1.input_quant", cause)
    assert result.first.side == (None if cause == "moving-rate" else "ab"[faulty])


@pytest.mark.slow
def test_state_that_moves_between_two_steps(tmp_path):
    def evaluate(model, step):
        model.eval()(DATA[5][0] * 9)
        model.train()

    first, second = twins(Net, stock)
    run(first, tmp_path / "a.h5", before=evaluate)
    follow = {"follow": tmp_path / "a.h5"}
    run(copy.deepcopy(second), tmp_path / "b.h5", before=evaluate, **follow).assert_agree()
    result = run(second, tmp_path / "b.h5", before=from_step(0, lambda m: evaluate(m, 0)), **follow)
    assert result.first.step == 1 and "only a has changed it" in result.first.explanation


# Converted models


def converted():
    torch.manual_seed(0)
    layers = ao.QuantStub(), nn.Flatten(), nn.Linear(64, 64), Lambda(torch.clone), nn.Linear(64, 8)
    model = nn.Sequential(*layers, ao.DeQuantStub())
    model.qconfig = ao.get_default_qat_qconfig(torch.backends.quantized.engine)
    ao.prepare_qat(model, inplace=True)(DATA[0][0])
    return ao.convert(model.eval())


def evaluated(folder, *models):
    for model, name, follow in zip(models, "ab", (None, folder / "a"), strict=True):
        with qparity.Recorder(folder / name, model, follow=follow) as recorder, recorder.step():
            model(DATA[1][0])
    assert qparity.diff(folder / "a", folder / "b").to_dict() == recorder.result.to_dict()
    return recorder.result


@pytest.mark.parametrize(
    ("every", "verdict"), [(0, "agree"), (200, "inconclusive"), (2, "diverge")]
)
def test_an_integer_kernel_that_gives_a_level_less(tmp_path, every, verdict):
    def lowered(x):
        levels = x.int_repr().clone()
        levels.view(-1)[::every] -= (levels.view(-1)[::every] > 0).byte()
        return torch._make_per_tensor_quantized_tensor(levels, x.q_scale(), x.q_zero_point())

    second = converted()
    second[3].function = lowered if every else torch.clone
    result = evaluated(tmp_path, converted(), second)
    assert result.verdict == verdict and (not result.first or result.first.layer == "3")


def test_a_frozen_scale_is_state(tmp_path):
    first, second = converted(), converted()
    second[4].scale *= 1.0001
    assert evaluated(tmp_path, first, second).first.tensor == "4/scale"
    assert qparity.open(tmp_path / "a")["4/scale@before"] == first[4].scale


# Beginning at a later step


@pytest.mark.parametrize("quantizer", [pytest.param(HomeMade, marks=pytest.mark.slow), stock])
def test_a_follower_takes_all_state_from_the_step_before(tmp_path, quantizer):
    first, second = twins(Net, quantizer)[0], twins(Net, quantizer, seed=1)[0]
    run(first, tmp_path / "a.h5")
    result = run(reorder_sums(second), tmp_path / "b.h5", [2, 3], start=2, follow=tmp_path / "a.h5")
    assert (result.verdict, result.steps) == ("agree", 2) and "steps 2 to 3" in str(result)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_late_follower_finds_a_fault_and_has_to_go_on_to_the_end(tmp_path):
    run(twins()[0], tmp_path / "a.h5")
    options = {"start": 2, "follow": tmp_path / "a.h5"}
    assert run(twins()[0], tmp_path / "b.h5", [2], **options).verdict == "inconclusive"
    scale_gradient(1.001)(second := twins()[0])
    result = run(second, tmp_path / "b.h5", [2, 3], **options)
    assert found(result) == (2, "fc2.input_quant", "gradient-scaled") and result.steps == 1
    with pytest.raises(ValueError, match="0 to 3"):
        run(second, tmp_path / "b.h5", start=4, follow=tmp_path / "a.h5")


def test_a_scheduler_that_a_dump_cannot_restore(tmp_path):
    def advanced(model):
        optimizer, schedule = decaying(model)
        schedule(), schedule()
        return optimizer, schedule

    run(twins()[0], tmp_path / "a.h5", make=decaying)
    options = {"start": 2, "follow": tmp_path / "a.h5"}
    result = run(twins()[0], tmp_path / "b.h5", [2, 3], make=decaying, **options)
    assert "lr is 0.001 here" in result.reason
    run(twins()[0], tmp_path / "b.h5", [2, 3], make=advanced, **options).assert_agree()


class WarmsUp(HomeMade):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) if self.calls > 2 else x


def test_a_counter_that_a_dump_cannot_restore(tmp_path):
    run(twins(Net, WarmsUp)[0], tmp_path / "a.h5")
    second = twins(Net, WarmsUp)[0]
    result = run(second, tmp_path / "b.h5", [2, 3], start=2, follow=tmp_path / "a.h5")
    assert result.verdict == "inconclusive" and ".calls is" in result.reason


class Counting(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state.update(count=0, total=torch.zeros_like(parameter))
            state["count"] += 1
            parameter.data -= 0.01 * state["total"].add_(parameter.grad) / state["count"]


@pytest.mark.slow
def test_an_optimizer_that_keeps_a_number_beside_its_tensors(tmp_path):
    def make(model):
        return Counting(model.parameters(), {}), lambda: None

    run(twins()[0], tmp_path / "a.h5", make=make)
    options = {"make": make, "start": 2, "follow": tmp_path / "a.h5"}
    run(twins()[0], tmp_path / "b.h5", [2, 3], **options).assert_agree()


def test_a_resumed_run_is_recorded_under_its_steps(tmp_path):
    first, second = twins()
    run(first, tmp_path / "a.h5", [4, 5], start=4)
    assert qparity.open(tmp_path / "a.h5").steps == [4, 5]
    run(second, tmp_path / "b.h5", [4, 5], follow=tmp_path / "a.h5").assert_agree()


def test_a_resumed_recording_keeps_the_earlier_steps(tmp_path):
    def held():
        return {each.name: qparity.open(each).steps for each in tmp_path.iterdir()}

    model, path = twins()[0], tmp_path / "a.h5"
    for _ in range(2):
        run(model, path, [0, 1], layers=False)
    assert held() == {"a.h5": [0, 1]}
    for _ in range(2):
        run(model, path, [2], start=2, layers=False)
    assert held() == {"a.h5": [2], "a.steps-0-1.h5": [0, 1]}
    run(model, path, [0, 1], layers=False)
    run(model, path, [1], start=1, layers=False)
    assert held() == {"a.h5": [1], "a.steps-0-1.h5": [0, 1], "a.steps-0-1.2.h5": [0, 1]}


def accumulating(model, path, steps, updates=1, begun=(), **options):
    """It updates in every third step. Those that are `begun` are taken before the recording."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def take(step):
        F.cross_entropy(model(DATA[step][0].flatten(1)), DATA[step][1]).backward()
        if step % 3 == 2:
            for _ in range(updates):
                optimizer.step()
            optimizer.zero_grad()

    for step in begun:
        take(step)
    with qparity.Recorder(path, model, optimizer, **options) as recorder:
        for step in steps:
            with recorder.step():
                take(step)
    assert recorder.error is None
    return recorder.result


@pytest.mark.parametrize("layers", [None, True])
@pytest.mark.parametrize("first", [0, 1])
def test_a_start_within_an_accumulation_is_no_finding(tmp_path, layers, first):
    def make():
        torch.manual_seed(0)
        return nn.Linear(64, 10)

    def following(start, **options):
        options |= {"start": start, "follow": tmp_path / "a.h5"}
        return accumulating(make(), tmp_path / "b.h5", range(start, 6), **options)

    options = {"begun": range(first), "start": first, "layers": layers}
    accumulating(make(), tmp_path / "a.h5", range(first, 6), **options)
    for start in (1, 2, 4):
        result = following(start)
        assert result.verdict == "inconclusive" and "just after an update" in result.reason
    following(3).assert_agree()
    following(1, begun=[0]).assert_agree()
    for start in (1, 3):
        assert following(start, updates=2).first.step == 5


class InNumpy(nn.Module):
    def __init__(self, levels, after):
        super().__init__()
        self.levels, self.after, self.weight = levels, after, torch.arange(256.0).cos().view(64, 4)

    def forward(self, x):
        y = torch.from_numpy(self.levels(x.numpy()))
        return {"nothing": y, "a scale": y * 0.3, "a product": y @ self.weight}[self.after]


@pytest.mark.parametrize("after", ["nothing", "a scale", "a product"])
@pytest.mark.parametrize("tied", [0, 1])
def test_a_near_tie_in_numpy_is_no_finding(tmp_path, after, tied):
    def dividing(x):
        return np.round(x / np.float32(0.3))

    def multiplying(x):
        return np.round(x * np.float32(1 / 0.3))

    ties = (np.arange(99, dtype=np.float32) + 0.5) * np.float32(0.3)
    torch.manual_seed(0)
    data = torch.randn(2, 8, 64)
    data[tied, 0, 0] = float(ties[dividing(ties) != multiplying(ties)][0])

    def recorded(levels, name, **options):
        model = nn.Sequential(InNumpy(levels, after)).eval()
        with qparity.Recorder(tmp_path / name, model, **options) as recorder:
            for x in data:
                with recorder.step():
                    model(x)
        return recorder.result

    recorded(dividing, "a.h5")
    follow = {"name": "b.h5", "follow": tmp_path / "a.h5"}
    recorded(dividing, **follow).assert_agree()
    result = recorded(multiplying, **follow)
    assert result.verdict == "inconclusive" and "ties" in result.reason, result
    for faulty in (lambda x: np.floor(x / np.float32(0.3)), lambda x: dividing(x * 1.2)):
        assert recorded(faulty, **follow).verdict == "diverge"


@pytest.mark.parametrize("step", [0, 1])
def test_a_rare_difference_in_tensor_ops_is_still_a_finding(tmp_path, step):
    class Clipping(nn.Linear):
        def forward(self, x):
            return (super().forward(x.flatten(1)) * self.mask).clamp(max=self.limit())

    def make(limits):
        torch.manual_seed(0)
        (layer := Clipping(64, 10)).mask = torch.rand(10)
        layer.limit = lambda: limits.pop(0)
        return nn.Sequential(layer)

    with torch.no_grad():
        limits = [9.0, 9.0]
        limits[step] = 0.9 * float(make([9.0])(DATA[step][0]).max())
    run(make([9.0, 9.0]), tmp_path / "a.h5", range(2))
    result = run(make(limits), tmp_path / "b.h5", range(2), follow=tmp_path / "a.h5")
    assert found(result)[:2] == (step, "0")


def warming_up(decay, undecayed=()):
    def make(model):
        named = dict(model.named_parameters())
        groups = [
            {"params": [each for name, each in named.items() if name not in undecayed]},
            {"params": [named[name] for name in undecayed], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=5e-5, weight_decay=decay)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 2).step

    return make


@pytest.mark.parametrize(
    ("make", "layer"), [(warming_up(0.0), "conv"), (warming_up(0.01, ["bn.weight"]), "bn")]
)
def test_a_small_weight_decay_behind_a_warm_up(tmp_path, make, layer):
    first, second = twins()
    run(first, tmp_path / "a.h5", make=warming_up(0.01))
    result = run(second, tmp_path / "b.h5", make=make, follow=tmp_path / "a.h5")
    assert found(result)[1:] == (layer, "optimizer-setting")
    assert "weight_decay 0.0 here" in result.first.explanation


@pytest.mark.parametrize("seed", [5, 6])
@pytest.mark.parametrize(
    "hook", [lambda x, y: x, lambda x, y: y * 0.75, lambda x, y: y + (y.round() - y).detach()]
)
def test_the_leaders_mask_does_not_erase_a_fault_in_a_dropout(tmp_path, hook, seed):
    first, second = twins()
    second.drop.register_forward_hook(lambda module, args, y: hook(args[0], y))
    result = followed(tmp_path, first, second, seed=seed)
    assert found(result)[1] == "drop" if seed == 5 else result.verdict != "agree"


def test_a_stretch_whose_gradients_were_0_has_shown_nothing(tmp_path):
    def make():
        down, up = nn.Linear(64, 16, bias=False), nn.Linear(16, 10)
        nn.init.zeros_(up.weight)
        return nn.Sequential(nn.Flatten(), down, Lambda(torch.clone), up)

    first, second = twins(make)
    second[2].function = lambda x: x.detach() + (x - x.detach()) * 1.004
    run(first, tmp_path / "a.h5", autocast=True)
    assert not run(second, tmp_path / "b.h5", autocast=True, follow=tmp_path / "a.h5")


def test_a_batch_that_both_runs_skip_after_an_error_is_no_finding(tmp_path):
    for model, name, first in zip(twins(), "ab", (None, tmp_path / "a"), strict=True):
        with qparity.Recorder(tmp_path / name, model, follow=first) as recorder:
            for number, (x, _) in enumerate(DATA[:4]):
                with contextlib.suppress(MemoryError), recorder.step():
                    model(x)
                    if number == 1:
                        raise MemoryError
    assert recorder.result.verdict != "diverge"


def test_a_follower_that_began_late_cannot_be_followed(tmp_path):
    first, second = twins()
    run(first, tmp_path / "a.h5")
    run(second, tmp_path / "b.h5", range(2, 4), follow=tmp_path / "a.h5", start=2)
    with pytest.raises(ValueError, match="follow the first run's dump"):
        qparity.Recorder(tmp_path / "c.h5", second, follow=tmp_path / "b.h5")
