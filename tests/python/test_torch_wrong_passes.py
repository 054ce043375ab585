"""What was not tested never passes, and its ordinary look-alike does."""

import array
import copy
import dataclasses
import itertools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from faults import Gradient, override
from models import HomeMade, Lambda, Net, QLinear, Traceable, batches, check, found, stock, twins
from torch import nn
from torch.ao import quantization as ao

import qparity

FLAT = batches(4, shape=(8, 10))
NAN = float("nan")


def around(*functions):
    """Two models that end in these functions, or both in the same."""
    linears = twins(nn.Linear, 10, 10)
    return [nn.Sequential(linears[i], Lambda(functions[-i])) for i in (0, 1)]


def flipped(x):
    return Gradient.apply(x, lambda dy, x: -dy)


def why(result):
    assert result.verdict == "inconclusive", result
    return result.reason


def with_nan(step):
    data = copy.deepcopy(FLAT)
    data[step][0][0, 0] = NAN
    return data


@pytest.mark.parametrize("optimizer", [{}, {"optimizer": None}])
@pytest.mark.parametrize("step", [0, 2])
def test_a_nan_loss(step, optimizer, tmp_path, command):
    result = check(*around(torch.tanh), with_nan(step), out=tmp_path, **optimizer)
    assert f"the loss is NaN in step {step}" in why(result)
    later = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")
    assert later["verdict"] == "inconclusive"


def test_a_finding_after_a_nan_loss_counts():
    result = check(*around(torch.clone, flipped), with_nan(0)[:1] + FLAT, optimizer=None)
    assert found(result)[1] == "1"


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y * NAN,
        lambda y: y.abs() / 0,
        lambda y: (y, y * NAN),
        lambda y: float(y.sum() * NAN),
    ],
)
def test_outputs_without_a_number(function):
    assert "step 0" in why(qparity.check(*around(function), FLAT))


def test_a_layer_whose_nan_is_covered_up():
    models = [m.append(Lambda(torch.nan_to_num)) for m in around(lambda y: y * NAN)]
    assert "1/output has no finite number" in why(qparity.check(*models, FLAT))


@pytest.mark.parametrize(
    "function",
    [
        lambda y: (y, torch.full_like(y, -torch.inf)),
        lambda y: y.masked_fill(torch.eye(8, 10) > 0, NAN),
        lambda y: {"logits": y, "unset": NAN},
    ],
)
def test_masks_and_single_nans_are_ordinary(function):
    qparity.check(*around(function), FLAT).assert_agree()


@pytest.mark.parametrize(
    ("steps", "passes"), [([1], True), ([3], True), ([0, 1], True), ([2, 3], False)]
)
def test_gradients_that_overflow(steps, passes):
    factor = [1.0]

    def before_step(model, step):
        factor[0] = torch.inf if step in steps else 1.0

    models = around(lambda y: Gradient.apply(y, lambda dy, x: dy * factor[0]))
    result = check(*models, FLAT, optimizer=None, before_step=before_step)
    assert result if passes else "no finite number from step 2" in why(result)


def test_a_follower_of_a_nan_run(tmp_path):
    for model, name, follow in zip(around(torch.tanh), "ab", (None, tmp_path / "a"), strict=True):
        with qparity.Recorder(tmp_path / name, model, follow=follow) as recorder:
            with recorder.step():
                model(FLAT[0][0] * NAN).sum().backward()
    assert "in step 0, (model)/input is NaN" in why(recorder.result)


@pytest.mark.parametrize("before_step", [None, lambda model, step: model.eval()])
def test_an_optimizer_in_eval_mode(before_step):
    models = [each.eval() for each in around(torch.clone, flipped)]
    assert "call train()" in why(check(*models, FLAT, before_step=before_step))
    check(*models, FLAT, optimizer=None, before_step=before_step).assert_agree()


def test_an_optimizer_in_inference_mode():
    models = around(torch.clone, flipped)
    with torch.inference_mode():
        assert "inference_mode" in why(check(*models, FLAT))
    with torch.no_grad():
        assert found(check(*models, FLAT)) == (0, "1", "gradient-scaled")


def test_an_optimizer_with_nothing_to_train():
    models = [each.requires_grad_(False) for each in around(torch.clone, flipped)]
    assert "no gradient was compared" in why(check(*models, FLAT))


def test_an_input_that_loses_its_gradient():
    data = [(x.clone().requires_grad_(), target) for x, target in FLAT]
    models = [Lambda(torch.tanh), Lambda(lambda x: x.detach().tanh())]
    assert found(check(*models, data, optimizer=None)) == (0, "", "gradient-dropped")


@dataclasses.dataclass
class Box:
    value: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __call__(self):
        return self.value


class Annotated(dict):
    def __init__(self, value):
        self.value = value


FORMS = {
    "slots": (Slotted, "output.1.value"),
    "attribute of a dict": (Annotated, "output.1.value"),
    "view": (lambda y: {"y": y}.values(), "output.1.0"),
    "standard array": (lambda y: array.array("f", y[0].tolist()), "output.1"),
    "large integer": (lambda y: 10**12 + int(y.abs().sum()), "output.1"),
    "large integers": (lambda y: 10**12 + (10 * y).long(), "output.1"),
    "number": (lambda y: float(y.abs().sum()), "output.1"),
    "whole number": (lambda y: int(10 * y.abs().sum()), "output.1"),
    "complex number": (lambda y: 1j * float(y.abs().sum()), "output.1"),
    "array": (lambda y: y.numpy(), "output.1"),
    "NumPy scalar": (lambda y: np.float32(y.abs().sum()), "output.1"),
    "list": (lambda y: y.flatten().tolist(), "output.1"),
    "text": (lambda y: f"{y.abs().sum():.0f}", "output.1"),
    "nested dataclass": (lambda y: [Box(y)], "output.1.0.value"),
    "object": (lambda y: types.SimpleNamespace(y=y), "output.1.y"),
    "mapping": (lambda y: types.MappingProxyType({"y": y}), "output.1.y"),
    "name with @": (lambda y: {"top@1": y}, "output.1.top@1"),
}


def returning(*functions):
    models = around(torch.clone)
    for model, function in zip(models, functions, strict=True):
        override(model, forward=lambda self, x, function=function: function(self[0](x)))
    return models


@pytest.mark.parametrize("form", FORMS)
def test_outputs_of_every_form(form):
    make, name = FORMS[form]

    def run(factor):
        models = returning(lambda y: (y, make(y)), lambda y: (y, make(y * factor)))
        return qparity.check(*models, FLAT)

    run(1).assert_agree()
    assert run(1.5).first.tensor == f"(model)/{name}"


def test_a_number_may_differ_by_rounding():
    models = returning(lambda y: float(y.sum()), lambda y: float(y.double().flip(0).sum()))
    qparity.check(*models, FLAT).assert_agree()


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    "lacking", [lambda y: {"y": y}, lambda y: {"y": y, "aux": None}, lambda y: {"y": y, "axu": -y}]
)
def test_an_output_that_is_missing(lacking, swap, tmp_path, command):
    functions = [lambda y: {"y": y, "aux": -y}, lacking]
    models = returning(*functions[:: -1 if swap else 1])
    result = check(*models, FLAT, loss=lambda y, t: F.cross_entropy(y["y"], t), out=tmp_path)
    assert found(result)[:2] == (0, "")
    assert result.first.tensor in ("(model)/output.aux", "(model)/output.axu")
    assert "returns nothing under this name" in result.first.explanation
    later = command("diff", tmp_path / "reference.h5", tmp_path / "candidate.h5")
    assert later["first"]["tensor"] == result.first.tensor
    qparity.check(*models, FLAT, accept={"*/output.a*": "unused"}).assert_agree()


def test_none_and_left_out_are_alike():
    models = returning(lambda y: {"y": y}, lambda y: {"y": y, "aux": None})
    qparity.check(*models, FLAT).assert_agree()


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("place", ["output", "module", "buffer", "number"])
def test_the_recorder_compares_names_with_an_at_sign(place, factor, tmp_path, command):
    def record(name, factor, **options):
        model = nn.Sequential()
        if place == "module":
            model.add_module("fc@1", Lambda(lambda x: x * factor))
        elif place == "buffer":
            model.register_buffer("top@1", torch.full((2,), float(factor)))
        else:
            kind = torch.clone if place == "output" else lambda x: float(x.sum())
            override(model, forward=lambda self, x: {"x": x, "top@1": kind(x * factor)})
        with qparity.Recorder(tmp_path / name, model, **options) as recorder, recorder.step():
            model(FLAT[0][0])
        return recorder.result

    record("a.h5", 1)
    result = record("b.h5", factor, follow=tmp_path / "a.h5")
    assert command("diff", tmp_path / "a.h5", tmp_path / "b.h5")["verdict"] == result.verdict
    key = {"module": "fc@1/output", "buffer": "(model)/top@1"}.get(place, "(model)/output.top@1")
    assert result if factor == 1 else result.first.tensor == key
    assert key + ("@after" if place == "buffer" else "") in qparity.open(tmp_path / "b.h5")
    record("c.h5", factor, follow=tmp_path / "a.h5", accept={f"{key}*": "known"}).assert_agree()


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(5, 10)), nn.Parameter(torch.randn(5, 10))

    def forward(self, x):
        return x @ torch.cat([self.a, self.b]).T


def test_a_fused_weight_with_a_flipped_gradient():
    class Fused(nn.Module):
        def forward(self, x):
            return x @ flipped(self.both).T

    reference, candidate = Apart(), Fused()
    candidate.both = nn.Parameter(torch.cat([reference.a, reference.b]).detach())
    result = check(reference, candidate, FLAT, optimizer=None)
    assert "reference's (model)/a is trained and has no counterpart" in why(result)


def test_a_buffer_without_a_counterpart_matters_if_it_changes():
    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(10, 10), nn.BatchNorm1d(10)))
    candidate.register_buffer("mask", torch.ones(3))
    check(reference, candidate, FLAT).assert_agree()
    candidate.register_forward_hook(lambda model, args, y: (model.mask.add_(1), y)[1])
    assert "(model)/mask changes and has no counterpart" in why(check(reference, candidate, FLAT))
    result = check(reference, candidate, FLAT, accept={"*/mask": "only a counter"})
    result.assert_agree()
    assert any("only a counter" in note for note in result.notes)


@pytest.mark.parametrize("shallow", [copy.copy, lambda model: nn.Sequential(*model)])
def test_a_rewrite_of_a_shallow_copy(shallow):
    model = nn.Sequential(nn.Sequential(nn.Linear(10, 10), nn.ReLU()), nn.Tanh())
    candidate = shallow(model)
    candidate[0][1], candidate[1] = nn.GELU(), nn.Tanh()
    assert "copy.deepcopy" in why(check(model, candidate, FLAT))


def test_sharing_that_leaves_something_to_compare():
    model = nn.Sequential(nn.Linear(10, 10).requires_grad_(False), nn.ReLU(), nn.Linear(10, 10))
    check(model, torch.fx.symbolic_trace(model), FLAT).assert_agree()
    check(model, nn.Sequential(*model[:2], copy.deepcopy(model[2])), FLAT).assert_agree()


@pytest.mark.parametrize("autocast", [False, True])
def test_an_observer_that_is_wrong_on_both_sides(autocast, monkeypatch):
    """Its first input sets the range, so the fault cannot show in step 0."""
    real = ao.MovingAverageMinMaxObserver.forward

    def twice(self, x):
        return real(self, real(self, x))

    def run():
        models = twins(lambda: nn.Sequential(stock(), nn.Linear(10, 10)))
        with torch.autocast("cpu", enabled=autocast):
            return check(*models, FLAT[:3])

    run().assert_agree()
    monkeypatch.setattr(ao.MovingAverageMinMaxObserver, "forward", twice)
    assert found(run())[:2] == (1, "0.activation_post_process")


def half_up(self, x, scale):
    return (self.position(x, scale) + 0.5).floor().clamp(-self.levels, self.levels)


def test_probes_under_autocast():
    reference, candidate = twins(lambda: nn.Sequential(QLinear(HomeMade, 10, 10)))
    with torch.autocast("cpu"):
        assert "2 quantizers probed" in str(check(reference, candidate, FLAT))
        override(candidate[0].weight_quant, rounded=half_up)
        assert found(check(reference, candidate, FLAT)) == (0, "0.weight_quant", "tie-rounding")


class OneShape(HomeMade):
    def forward(self, x):
        return super().forward(x.view(8, 10))


class Finite(HomeMade):
    def forward(self, x):
        assert x.isfinite().all()
        return super().forward(x)


class TakesScale(HomeMade):
    def forward(self, x, scale):
        return x + (self.rounded(x, scale) * scale / self.levels - x).detach()


class ManyChannels(Traceable):
    def __init__(self):
        super().__init__()
        self.scale = torch.linspace(1, 2, 200)[:, None]

    def forward(self, x):
        return TakesScale.forward(self, x, self.scale)


class Calls(nn.Module):
    def __init__(self, quantizer):
        super().__init__()
        self.quant = quantizer()

    def forward(self, x):
        return self.quant(x, 1.7) if isinstance(self.quant, TakesScale) else self.quant(x)


@pytest.mark.parametrize("quantizer", [OneShape, Finite, TakesScale, ManyChannels])
def test_a_quantizer_that_refuses_some_inputs_is_still_probed(quantizer):
    data = batches(1, shape=(200, 64)) if quantizer is ManyChannels else FLAT
    reference, candidate = twins(Calls, quantizer)
    result = qparity.check(reference, candidate, data)
    assert result and "2 quantizers probed" in str(result)
    override(candidate.quant, rounded=half_up)
    assert found(qparity.check(reference, candidate, data)) == (0, "quant", "tie-rounding")


@pytest.mark.parametrize("sides", [[0], [1], [0, 1]])
def test_a_quantizer_that_cannot_be_probed(sides):
    def forward(self, x):
        if len(x.unique()) < x.numel():
            raise RuntimeError("values repeat")
        return HomeMade.forward(self, x)

    models = twins(Calls, HomeMade)
    for side in sides:
        override(models[side].quant, forward=forward)
    assert "quant seems to be a quantizer" in why(qparity.check(*models, FLAT))
    qparity.check(*models, FLAT, accept={"quant/probe.output": "picky"}).assert_agree()


def test_modules_that_are_no_quantizers_may_refuse_a_probe():
    def logarithm(x):
        assert (x > 0).all()
        return x.log()

    def make():
        layers = nn.LayerNorm(10), nn.PReLU(10), nn.Linear(10, 10), nn.Sigmoid()
        return nn.Sequential(*layers, Lambda(logarithm))

    check(*twins(make), FLAT).assert_agree()


def test_a_referee_that_fails(monkeypatch):
    def fail(*_):
        raise qparity.Error("no luck")

    monkeypatch.setattr("qparity._native.audit_quantizer", fail)
    assert "no luck" in why(check(*twins(Net, stock), batches(1)))


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda y: (y, (row for row in y)), "an iterator"), (lambda y: {1: y, "1": -y}, "rename")],
)
def test_outputs_that_cannot_be_compared(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qparity.check(*returning(function, function), FLAT)


def follow(folder, models, step, optimizer=lambda params: None):
    for model, name, first in zip(models, "ab", (None, folder / "a"), strict=True):
        own = optimizer(model.parameters())
        with qparity.Recorder(folder / name, model, own, follow=first) as recorder, recorder.step():
            step(model)
    return recorder.result


def test_batches_without_examples(tmp_path):
    models, x = around(torch.relu, torch.tanh), torch.zeros(0, 10)
    assert "empty" in why(qparity.check(*models, [x]))
    assert "empty" in why(follow(tmp_path, models, lambda model: model(x)))
    qparity.check(*around(torch.tanh), [x, FLAT[0][0]]).assert_agree()


def test_gradients_that_are_all_zero():
    result = check(*around(torch.clone, flipped), FLAT, loss=lambda y, target: 0 * y.sum())
    assert "no gradient was compared" in why(result)


def test_a_follower_with_an_optimizer_and_no_gradient(tmp_path, command):
    models = around(torch.clone, flipped)
    result = follow(tmp_path, models, lambda model: model(FLAT[0][0]), torch.optim.SGD)
    assert "no gradient was compared" in why(result)
    assert command("diff", tmp_path / "a", tmp_path / "b")["verdict"] == "inconclusive"
    follow(tmp_path, models, lambda model: model(FLAT[0][0])).assert_agree()


def test_a_gradient_that_is_flipped_after_it_was_accumulated():
    def flip(parameter):
        parameter.grad.neg_()

    reference, candidate = around(torch.clone)
    candidate[0].weight.register_post_accumulate_grad_hook(flip)
    assert check(reference, candidate, FLAT).first.tensor == "0/weight.grad"
    reference[0].weight.register_post_accumulate_grad_hook(flip)
    check(reference, candidate, FLAT).assert_agree()


class Warming(nn.Module):
    def __init__(self, place):
        super().__init__()
        self.place, self.factor = place, 1.0
        self.box, self.nested = Box(0), {"seen": []}
        self.random = torch.Generator()

    def forward(self, x):
        if self.place == "object":
            self.box.value += 1
        elif self.place == "rebound":
            self.box = Box(self.box.value + 1)
        elif self.place == "nested":
            self.nested["seen"].append(1)
        elif self.place == "generator":
            x = x * torch.rand((), generator=self.random)
        else:
            x = x * np.random.rand()
        return x * self.factor * (1 + self.box.value + len(self.nested["seen"]))


@pytest.mark.parametrize("place", ["object", "rebound", "nested", "generator", "numpy"])
def test_state_outside_buffers_does_not_pass_for_noise(place):
    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(10, 10), Warming(place)))
    check(reference, candidate, FLAT).assert_agree()
    candidate[1].factor = 1.01
    assert found(check(reference, candidate, FLAT))[:2] == (0, "1")


def test_state_outside_the_model_does_not_pass_for_noise(tmp_path):
    count = itertools.count(1)
    models = around(lambda y: y * next(count), lambda y: 1.1 * y * next(count))
    result = check(*models, FLAT[:1], optimizer=None)
    assert "candidate has 1.1 where reference has 2" in result.first.explanation
    count = itertools.count(1)
    assert follow(tmp_path, models, lambda model: model(FLAT[0][0])).first.layer == "1"


class Renamed(nn.Sequential):
    pass


@pytest.mark.parametrize(
    "shallow",
    [
        lambda model: Renamed(*model),
        lambda model: nn.Sequential(*map(copy.copy, model)),
        lambda model: nn.Sequential(model[0], copy.deepcopy(model[1])),
        lambda model: nn.Sequential(copy.deepcopy(model[0]), model[1].requires_grad_(False)),
    ],
)
def test_other_shallow_copies(shallow):
    model = nn.Sequential(HomeMade(), nn.Linear(10, 10))
    assert "copy.deepcopy" in why(qparity.check(model, shallow(model), FLAT))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self[0](self[1](self[0](x))),
        lambda self, x: self[1](self[0](X=x)),
    ],
)
def test_a_stock_quantizer_meets_the_referee_however_it_is_called(forward, monkeypatch):
    real = ao.MovingAverageMinMaxObserver.forward
    models = twins(lambda: nn.Sequential(stock(), nn.Linear(10, 10)))
    for model in models:
        override(model, forward=forward)
    result = check(*models, FLAT)
    assert result and "1 audited" in str(result)
    monkeypatch.setattr(ao.MovingAverageMinMaxObserver, "forward", lambda s, x: real(s, real(s, x)))
    assert found(check(*models, FLAT))[1] == "0.activation_post_process"


@pytest.mark.parametrize("form", ["keyword", "pair"])
def test_a_quantizer_is_probed_however_it_is_called(form):
    reference, candidate = twins(lambda: nn.Sequential(HomeMade(), nn.Linear(10, 10)))
    for model in reference, candidate:
        if form == "pair":
            override(model[0], forward=lambda self, x: (HomeMade.forward(self, x), self.levels))
            override(model, forward=lambda self, x: self[1](self[0](x)[0]))
        else:
            override(model, forward=lambda self, x: self[1](self[0](x=x)))
    check(reference, candidate, FLAT).assert_agree()
    override(candidate[0], rounded=half_up)
    assert found(check(reference, candidate, FLAT)) == (0, "0", "tie-rounding")


def test_a_quantizer_that_refuses_infinity_on_one_side():
    class Dynamic(HomeMade):
        def forward(self, x):
            return TakesScale.forward(self, x, x.abs().max())

    def forward(self, x):
        assert x.isfinite().all()
        return Dynamic.forward(self, x)

    reference, candidate = twins(Calls, Dynamic)
    override(candidate.quant, forward=forward)
    assert "quant seems to be a quantizer" in why(qparity.check(reference, candidate, FLAT))
