"""Whatever the verdict, check leaves both models bit for bit as they were."""

import array
import collections
import dataclasses
import functools
import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import HomeMade, QLinear, batches, check, fused, sgd, stock, twins
from torch import nn
from torch.ao import quantization as ao
from torch.nn.utils import parametrize
from torchao.quantization.pt2e import allow_exported_model_train_eval

import qparity

FLAT = batches(3, shape=(8, 10))


@dataclasses.dataclass(slots=True)
class Totals:
    calls: int = 0


class History:
    def __init__(self):
        self.peaks = {"all": [], "last": collections.deque(maxlen=2)}
        self.totals = Totals()


class Diary(nn.Module):
    """Keeps state in every place that a home-made module might, and computes nothing from it."""

    def __init__(self):
        super().__init__()
        self.history = History()
        self.counts = np.zeros(2)
        self.loose = torch.tensor([-0.0, float("nan")])
        self.generators = torch.Generator(), np.random.default_rng(0), random.Random(0)
        self.register_buffer("rebound", torch.zeros(()))
        self.register_buffer("wide", torch.ones(1).expand(3), persistent=False)

    def forward(self, x):
        for each in self.history.peaks.values():
            each.append(float(x.detach().max()))
        self.history.totals.calls += 1
        self.counts += 1
        self.loose.abs_()
        self.rebound = self.rebound + 1
        self.latest = x.detach()
        torch.rand(1, generator=self.generators[0])
        self.generators[1].random(), self.generators[2].random()
        return x


def fingerprint(value):
    """Which object everything is, and its bits."""
    if isinstance(value, torch.Tensor):
        bits = value.detach().flatten().clone(memory_format=torch.contiguous_format)
        place = value.untyped_storage()._cdata, value.dtype, value.shape, value.stride()
        autograd = value.requires_grad, value.is_leaf, value._backward_hooks
        inside = bits.view(torch.uint8).tolist(), place, fingerprint([*autograd, value.grad])[1]
    elif isinstance(value, torch.Generator):
        inside = value.get_state().tolist()
    elif isinstance(value, np.random.Generator):
        inside = value.bit_generator.state
    elif isinstance(value, random.Random):
        inside = value.getstate()
    elif isinstance(value, (nn.Module, History)):
        inside = type(value), fingerprint(vars(value))
    elif isinstance(value, dict):
        inside = [(key, fingerprint(each)) for key, each in value.items()]
    elif isinstance(value, (list, tuple, set, collections.deque)):
        inside = [*map(fingerprint, value)]
    else:
        inside = repr(value)
    return id(value), inside


def per_channel():
    observer = ao.MovingAveragePerChannelMinMaxObserver
    return stock(observer=observer, qscheme=torch.per_channel_symmetric)


def random_pair(draw):
    quantizer = draw.choice([HomeMade, stock, fused, per_channel])
    torch.manual_seed(draw.randrange(1000))
    models = []
    for _ in range(2):
        layers = QLinear(quantizer, 10, 10), nn.BatchNorm1d(10), Diary(), nn.Dropout(0.2)
        models.append(model := nn.Sequential(*layers, nn.Linear(10, 10), nn.Linear(10, 10)))
        model[5].weight = model[4].weight
        model[4].bias.requires_grad_(False)
    models[1].load_state_dict(models[0].state_dict())
    if quantizer is HomeMade:
        for model in models[draw.randrange(3) :]:
            model.bfloat16()
    for model in models:
        model.train(draw.random() < 0.5)[1].train(draw.random() < 0.5)
        for parameter in model[0].parameters() if draw.random() < 0.5 else ():
            parameter.grad = torch.randn_like(parameter)
    dtype = models[0][4].weight.dtype
    return models, [(x.to(dtype), target) for x, target in FLAT]


ENDINGS = ["agree", "diverge", "inconclusive", ZeroDivisionError, KeyboardInterrupt]


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_verdict(seed):
    draw, ending = random.Random(seed), ENDINGS[seed % len(ENDINGS)]
    models, data = random_pair(draw)
    optimizer = draw.choice([None, sgd, torch.optim.Adam])
    training = optimizer is not None or draw.random() < 0.5
    bad_step, calls_left = draw.randrange(3), [draw.randrange(6)]
    if ending == "inconclusive":
        data[-1] = data[-1][0], torch.full((8,), -100)  # A mean over no example is NaN.

    def before_step(model, step):
        model.train(training)
        model[5].bias.requires_grad_(step != 1)
        model[4].register_forward_hook(lambda *_: None)
        model[4].weight.register_hook(lambda gradient: gradient)
        if ending == "diverge" and model is models[1] and step == bad_step:
            model[4].register_forward_hook(lambda module, args, output: 2 * output)

    def loss(output, target):
        calls_left[0] -= 1
        if calls_left[0] < 0 and not isinstance(ending, str):
            raise ending
        return F.cross_entropy(output, target)

    before = fingerprint(models)
    options = {"loss": loss, "optimizer": optimizer, "before_step": before_step}
    if isinstance(ending, str):
        result = qparity.check(*models, data, **options)
        assert result.verdict == ending, result
    else:
        with pytest.raises(ending):
            qparity.check(*models, data, **options)
    assert fingerprint(models) == before


def test_surgery_in_before_step_is_undone():
    models = twins(lambda: nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 10)))

    def before_step(model, step):
        if step == 1:
            model[1] = nn.Tanh()
            parametrize.register_parametrization(model[0], "weight", nn.Tanh())
            model.double()

    before = fingerprint(models)
    data = [FLAT[0], (FLAT[1][0].double(), FLAT[1][1])]
    check(*models, data, optimizer=None, before_step=before_step).assert_agree()
    assert fingerprint(models) == before


def test_a_second_interrupt_does_not_stop_the_restoring():
    class Touchy(list):
        interrupts = 0

        def clear(self):
            super().clear()
            if Touchy.interrupts:
                Touchy.interrupts -= 1
                raise KeyboardInterrupt

    models = twins()
    models[0].notes = Touchy(["mine"])

    def data():
        yield from batches(2)
        models[0].notes.append("more")
        Touchy.interrupts = 2
        raise KeyboardInterrupt

    before = fingerprint(models)
    with pytest.raises(KeyboardInterrupt):
        check(*models, data())
    assert Touchy.interrupts == 0
    assert fingerprint(models) == before


def test_autocast_forgets_the_trained_weights():
    models, x = twins(nn.Linear, 10, 10), FLAT[0][0]
    with torch.autocast("cpu"):
        before = models[0](x)
        check(*models, FLAT, optimizer=lambda params: torch.optim.SGD(params, 1.0)).assert_agree()
        assert torch.equal(models[0](x), before)


def test_a_librarys_object_in_a_model_is_left_to_itself():
    models = twins()
    logger = models[0].logger = logging.Logger("mine")
    check(*models, batches(1), before_step=lambda model, step: logger.setLevel(logging.ERROR))
    assert logger.level == logging.ERROR


def test_an_exported_model_gets_its_mode_back():
    reference, candidate = twins(lambda: nn.Sequential(nn.Linear(10, 10), nn.Dropout()))
    exported = torch.export.export(candidate, FLAT[0][:1]).module()
    allow_exported_model_train_eval(exported)
    check(reference, exported, FLAT, before_step=lambda model, step: model.train(step == 0))
    assert (exported(FLAT[0][0]) == 0).any()
    exported.eval()
    assert (exported(FLAT[0][0]) != 0).all()
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_tensors_of_other_kinds_are_put_back():
    def make():
        model = nn.Embedding(10, 10, sparse=True)
        model.register_buffer("table", torch.eye(3).to_sparse())
        with torch.inference_mode():
            model.register_buffer("inferred", torch.ones(3))
        model(torch.tensor([1])).sum().backward()
        return model

    torch.manual_seed(0)
    reference = make()
    torch.manual_seed(0)
    candidate = make()
    gradient, start = reference.weight.grad, reference.weight.detach().clone()

    def data():
        yield from [(target, target) for _, target in FLAT]
        reference.table.mul_(2)
        with torch.inference_mode():
            reference.inferred.add_(1)

    check(reference, candidate, data(), optimizer=torch.optim.SGD).assert_agree()
    assert reference.weight.grad is gradient and torch.equal(reference.weight, start)
    assert torch.equal(reference.table.to_dense(), torch.eye(3))
    assert torch.equal(reference.inferred, torch.ones(3))


def test_other_holders_of_state_are_put_back():
    def count(totals, *_):
        totals.calls += 1

    class Counter(Totals):
        hook = count

    def change(model, *_):
        model.raw.append(1), model.floats.append(1), model.objects[0].append(1)
        model.chain["a"] += 1
        model.prior.loc.add_(1)

    models, counters = twins(nn.Linear, 10, 10), [Counter(), Counter()]
    model = models[0]
    model.raw, model.floats = bytearray(), array.array("f")
    model.objects, model.chain = np.array([[], None], object), collections.ChainMap({"a": 0})
    model.prior = torch.distributions.Normal(0.0, 1.0)
    for hook in counters[0].hook, functools.partial(count, counters[1]), change:
        model.register_forward_hook(hook)
    check(*models, FLAT).assert_agree()
    assert not any([model.raw, model.floats, model.objects[0], model.chain["a"], model.prior.loc])
    assert [each.calls for each in counters] == [0, 0]
