"""Optimizers of every kind, each beside a fault in it."""

import collections
import functools

import pytest
import torch
from glued import DATA, Glued, glued, in_bfloat16
from models import check, sgd, twins
from torch import nn


def rate(lr):
    return lambda parameters: torch.optim.SGD(parameters, lr)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("optimizer", [sgd, None])
def test_no_gradient_against_zeros(optimizer, swap):
    models = glued(lambda self, h: h, lambda self, h: h + 0 * self.spare)[:: -1 if swap else 1]
    result = check(*models, DATA, optimizer=optimizer)
    assert result.first.tensor == "(model)/spare.grad"
    assert "has no gradient where the other has zeros" in result.first.explanation


def test_an_unused_bfloat16_buffer_widens_nothing():
    models = twins(Glued)
    for model in models:
        model.register_buffer("unused", torch.ones(3, dtype=torch.bfloat16))
    result = check(*models, DATA, optimizer=(rate(0.1), rate(0.100001)))
    assert (result.first.cause, result.first.op) == ("optimizer-setting", "aten.add_")


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("sparse", [(True, True), (False, True)])
def test_sparse_gradients(sparse, optimizer):
    def run(factor):
        models = twins(lambda: nn.Sequential(nn.Embedding(10, 10), nn.Linear(10, 10)))
        for model, each in zip(models, sparse, strict=True):
            model[0].sparse = each
        models[1][0].weight.register_hook(lambda gradient: gradient * factor)
        return check(*models, [(y.flip(0), y) for _, y in DATA], optimizer=optimizer)

    run(1).assert_agree()
    assert run(1.0001).first.tensor == "0/weight.grad"


def test_lbfgs():
    def lbfgs(lr):
        return lambda parameters: torch.optim.LBFGS(parameters, lr, max_iter=3)

    models = glued(lambda self, h: h.tanh(), lambda self, h: 2 * torch.sigmoid(2 * h) - 1)
    check(*models, DATA, optimizer=lbfgs(0.5)).assert_agree()
    assert check(*models, DATA, optimizer=(lbfgs(0.5), lbfgs(0.501))).verdict == "diverge"


def test_a_learning_rate_that_is_a_tensor():
    def adam(lr):
        return lambda parameters: torch.optim.Adam(parameters, torch.tensor(lr))

    in_bfloat16(Glued.glue, Glued.glue, optimizer=adam(0.01)).assert_agree()
    result = in_bfloat16(Glued.glue, Glued.glue, optimizer=(adam(0.01), adam(0.01001)))
    assert result.first.cause == "optimizer-setting"


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("lr", [1e-5, 3.75e-5])
def test_weight_decay_that_moves_a_weight_by_one_rounding(lr, foreach):
    def adamw(decay, foreach):
        return lambda p: torch.optim.AdamW(p, lr, weight_decay=decay, foreach=foreach)

    def run(decay):
        return check(*twins(Glued), DATA, optimizer=(adamw(0.01, False), adamw(decay, foreach)))

    run(0.01).assert_agree()
    assert run(0).first.cause == run(0.02).first.cause == "optimizer-setting"


@pytest.mark.parametrize("place", ["state", "attribute"])
def test_an_optimizer_that_keeps_its_state_in_its_own_way(place):
    class Momentum(torch.optim.Optimizer):
        def __init__(self, parameters, rate):
            super().__init__(parameters, {})
            self.rate = rate
            self.kept = self.state if place == "state" else collections.defaultdict(dict)

        @torch.no_grad()
        def step(self):
            for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                update = self.kept[p].get("pair", (0, None))[0] + p.grad.float()
                p.sub_(0.003 * update)
                self.kept[p]["pair"] = update * self.rate, None

    def run(rate):
        optimizers = tuple(functools.partial(Momentum, rate=each) for each in (0.9, rate))
        return in_bfloat16(Glued.glue, Glued.glue, optimizer=optimizers)

    assert "measured noise" not in str(result := run(0.9)) and result
    assert run(0.8).verdict == "diverge"
